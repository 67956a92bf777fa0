"""DBOS's side: an application and its callers, each on a thread."""

import asyncio
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import psycopg
from dbos import DBOS, SetWorkflowID
from orders import STEPS, obey

URL = f"postgresql://bench@127.0.0.1:{sys.argv[1]}/postgres"

# More than any row has.
CALLERS_MAX = 128


def step(name: str) -> Callable[[int], int]:
    @DBOS.step(name=name)
    def run(number: int) -> int:
        return number + 1

    return run


ACTIVITIES = {name: step(name) for pair in STEPS for name in pair}


@DBOS.workflow()
def saga(number: int) -> int:
    compensations = []
    try:
        for action, compensation in STEPS:
            compensations.append(compensation)
            number = ACTIVITIES[action](number)
    except Exception:
        for compensation in reversed(compensations):
            ACTIVITIES[compensation](number)
        raise
    return number


def run_saga(name: str, number: int) -> int:
    with SetWorkflowID(name):
        return saga(number)


def await_server() -> None:
    while True:
        try:
            psycopg.connect(URL).close()
            return
        except psycopg.OperationalError:
            time.sleep(0.1)


await_server()
DBOS(
    config={
        "name": "sagas",
        "system_database_url": URL,
        "executor_id": str(os.getpid()),
        "log_level": "ERROR",
    }
)
DBOS.launch()
threads = ThreadPoolExecutor(CALLERS_MAX)
asyncio.run(obey(lambda name, number: asyncio.wrap_future(threads.submit(run_saga, name, number))))
