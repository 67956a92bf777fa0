"""Temporal's side: a worker and its callers. It takes the orders that benches/rig/work.rs lists."""

import asyncio
import itertools
import sys
import time
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.exceptions import ActivityError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

QUEUE = "sagas"
TIMEOUT = timedelta(minutes=1)

# Each step, and what undoes it.
STEPS = [("reserve", "release"), ("charge", "refund"), ("fulfil", "cancel_fulfilment")]


def step(name):
    @activity.defn(name=name)
    async def run(number: int) -> int:
        return number + 1

    return run


@workflow.defn
class Saga:
    @workflow.run
    async def run(self, number: int) -> int:
        compensations = []
        try:
            for action, compensation in STEPS:
                compensations.append(compensation)
                number = await workflow.execute_activity(action, number, start_to_close_timeout=TIMEOUT)
        except ActivityError:
            for compensation in reversed(compensations):
                await workflow.execute_activity(compensation, number, start_to_close_timeout=TIMEOUT)
            raise
        return number


async def connect(port):
    while True:
        try:
            client = await Client.connect(f"127.0.0.1:{port}")
            await client.count_workflows()
            return client
        except Exception:
            await asyncio.sleep(0.1)


async def closed(client, numbers, callers, millis):
    began = time.monotonic()

    async def caller():
        for count in itertools.count(1):
            number = next(numbers)
            result = await client.execute_workflow(
                Saga.run, number, id=str(number), task_queue=QUEUE, request_eager_start=True
            )
            if result != number + 3:
                sys.exit(f"saga {number} gave {result}")
            if time.monotonic() - began >= millis / 1000:
                return count

    counts = await asyncio.gather(*(caller() for _ in range(callers)))
    return sum(counts), time.monotonic() - began


async def main():
    client, numbers = await connect(sys.argv[1]), itertools.count()
    worker = Worker(
        client,
        task_queue=QUEUE,
        workflows=[Saga],
        activities=[step(name) for pair in STEPS for name in pair],
        workflow_runner=UnsandboxedWorkflowRunner(),
    )
    async with worker:
        while order := (await asyncio.to_thread(sys.stdin.readline)).split():
            if order[0] == "settle":
                figures = ()
            elif order[:2] == ["closed", "sagas"]:
                figures = await closed(client, numbers, int(order[3]), int(order[4]))
            else:
                sys.exit(f"there is no order {order}")
            print("=", " ".join(map(str, figures)), flush=True)


asyncio.run(main())
