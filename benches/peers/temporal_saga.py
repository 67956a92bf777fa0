"""Temporal's side: a worker and its callers."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from datetime import timedelta

from orders import STEPS, obey
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.exceptions import ActivityError
from temporalio.service import RPCError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

QUEUE = "sagas"
TIMEOUT = timedelta(minutes=1)


def step(name: str) -> Callable[[int], Awaitable[int]]:
    @activity.defn(name=name)
    async def run(number: int) -> int:
        return number + 1

    return run


async def execute(name: str, number: int) -> int:
    return int(await workflow.execute_activity(name, number, start_to_close_timeout=TIMEOUT))


@workflow.defn
class Saga:
    @workflow.run
    async def run(self, number: int) -> int:
        compensations = []
        try:
            for action, compensation in STEPS:
                compensations.append(compensation)
                number = await execute(action, number)
        except ActivityError:
            for compensation in reversed(compensations):
                await execute(compensation, number)
            raise
        return number


async def connect(port: str) -> Client:
    while True:
        try:
            client = await Client.connect(f"127.0.0.1:{port}")
            await client.count_workflows()
            return client
        except (RuntimeError, RPCError):
            await asyncio.sleep(0.1)


async def main() -> None:
    client = await connect(sys.argv[1])

    async def run(name: str, number: int) -> int:
        return await client.execute_workflow(
            Saga.run, number, id=name, task_queue=QUEUE, request_eager_start=True
        )

    worker = Worker(
        client,
        task_queue=QUEUE,
        workflows=[Saga],
        activities=[step(name) for pair in STEPS for name in pair],
        workflow_runner=UnsandboxedWorkflowRunner(),
    )
    async with worker:
        await obey(run)


asyncio.run(main())
