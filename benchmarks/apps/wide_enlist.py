from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import psycopg

import enlist
from benchmarks.apps import shared
from benchmarks.apps.wide import SCENARIO
from benchmarks.workload import Row


@asynccontextmanager
async def asynchronous() -> AsyncIterator[shared.Submit]:
    """Row by row, so that a mix of packages is interleaved on the queue."""

    async def send(row: Row) -> None:
        package = "order_blocking" if SCENARIO.is_blocking else SCENARIO.package_for(row)
        await client.submit(package, row | SCENARIO.values)

    async with enlist.AsyncClient() as client:
        yield shared.in_tasks(send)


@asynccontextmanager
async def blocking() -> AsyncIterator[shared.Submit]:
    async def submit(rows: list[Row]) -> None:
        client.submit_many("order", rows) if rows[1:] else client.submit("order", rows[0])

    with enlist.Client() as client:
        yield submit


@asynccontextmanager
async def transactional() -> AsyncIterator[shared.Submit]:
    async def submit(rows: list[Row]) -> None:
        for row in rows:
            client.submit("order", row, connection=db)
            db.commit()

    with enlist.Client() as client, psycopg.connect(shared.DATABASE_URL) as db:
        yield submit


CLIENTS = {"async": asynchronous, "blocking": blocking, "transactional": transactional}
producer = CLIENTS[SCENARIO.client]
