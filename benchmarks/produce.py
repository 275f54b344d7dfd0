"""A contender's producer, in a process of its own: `produce APP COUNT [RATE]`.

Prints a JSON list of times. With a rate they are when each job's submit began; without,
when the jobs after the warm-up began to be submitted, and when the last was confirmed.
"""

import asyncio
import importlib
import json
import sys
import time

import uvloop

from benchmarks import workload


async def produce(app: str, count: int, rate: int = 0) -> list[float]:
    rows, times = workload.orders(count), list[float]()
    async with importlib.import_module(app).producer() as submit:
        if rate:
            began = time.monotonic()
            for number, row in enumerate(rows):
                await asyncio.sleep(began + number / rate - time.monotonic())
                times.append(time.time())
                await submit([row])
        else:
            first = workload.warm_up(count)
            for part in (rows[:first], rows[first:]):
                await submit(part)
                times.append(time.time())
    return times


if __name__ == "__main__":
    print(json.dumps(uvloop.run(produce(sys.argv[1], *map(int, sys.argv[2:])))))
