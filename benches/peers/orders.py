"""What the peers in Python share: the orders of benches/rig/work.rs, and the saga's steps."""

import asyncio
import itertools
import os
import sys
import time
from collections.abc import Awaitable, Callable

# Each step, and what undoes it.
STEPS = [("hold", "undo_hold"), ("pay", "undo_pay"), ("ship", "undo_ship")]

# Runs a saga under an id, with an input, and gives its result.
RunSaga = Callable[[str, int], Awaitable[int]]

NUMBERS = itertools.count()


async def closed(run: RunSaga, callers: int, millis: int) -> list[float]:
    began = time.monotonic()

    async def caller() -> int:
        count = 0
        while count == 0 or time.monotonic() - began < millis / 1000:
            number = next(NUMBERS)
            result = await run(f"{os.getpid()}-{number}", number)
            if result != number + len(STEPS):
                sys.exit(f"saga {number} gave {result}")
            count += 1
        return count

    counts = await asyncio.gather(*(caller() for _ in range(callers)))
    return [sum(counts), time.monotonic() - began]


async def obey(run: RunSaga) -> None:
    while order := (await asyncio.to_thread(sys.stdin.readline)).split():
        if order[0] == "settle":
            figures = []
        elif order[:2] == ["closed", "sagas"]:
            figures = await closed(run, int(order[3]), int(order[4]))
        else:
            sys.exit(f"there is no order {order}")
        print("=", " ".join(map(str, figures)), flush=True)
