import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import enlist
from benchmarks.apps import shared
from benchmarks.workload import Row


@asynccontextmanager
async def producer() -> AsyncIterator[shared.Submit]:
    package = os.environ["BENCHMARK_PACKAGE"]

    async def submit(rows: list[Row]) -> None:
        await (client.submit_many(package, rows) if rows[1:] else client.submit(package, rows[0]))

    async with enlist.AsyncClient() as client:
        yield submit
