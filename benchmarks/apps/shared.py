"""What the peers share: held connections, prepared statements, and confirms that overlap.

Each driver is imported where it is used, so that no peer's memory counts the other one.
"""

import asyncio
import os
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from decimal import Decimal
from typing import Any

from benchmarks.contenders import CONNECTIONS
from benchmarks.workload import INSERT_LEDGER, INSERT_ORDER, TAKE_STOCK, Row

Submit = Callable[[list[Row]], Awaitable[object]]

BROKER_URL = os.environ["ENLIST_BROKER_URL"]
DATABASE_URL = os.environ["ENLIST_DATABASE_URL"]
PUBLISHING_THREADS = 8
PUBLISHING_TASKS = 256

_thread = threading.local()


def held_cursor() -> Any:
    if not hasattr(_thread, "cursor"):
        import psycopg

        db = psycopg.connect(DATABASE_URL, prepare_threshold=0, cursor_factory=psycopg.RawCursor)
        _thread.cursor = db.cursor()
    return _thread.cursor


def place_order(order_id: int, sku: int, amount: str) -> None:
    cursor = held_cursor()
    cursor.execute(INSERT_ORDER, (order_id, sku, Decimal(amount)))
    cursor.execute(TAKE_STOCK, (sku,))
    cursor.execute(INSERT_LEDGER, (order_id, Decimal(amount)))
    cursor.connection.commit()


class AsyncOrders:
    async def open(self, *_: object) -> None:
        import asyncpg

        async def keep_session(_: object) -> None:
            """By default a pool spends a round trip on resetting each connection it gets back."""

        self.pool = await asyncpg.create_pool(
            DATABASE_URL, min_size=CONNECTIONS, max_size=CONNECTIONS, reset=keep_session
        )

    async def place(self, order_id: int, sku: int, amount: str) -> None:
        async with self.pool.acquire() as db, db.transaction():
            await db.execute(INSERT_ORDER, order_id, sku, Decimal(amount))
            await db.execute(TAKE_STOCK, sku)
            await db.execute(INSERT_LEDGER, order_id, Decimal(amount))


@asynccontextmanager
async def in_threads(send: Callable[[Row], object]) -> AsyncIterator[Submit]:
    """A blocking client waits for each confirm, so only threads let its confirms overlap."""

    async def submit(rows: list[Row]) -> None:
        list(threads.map(send, rows) if len(rows) > 1 else map(send, rows))

    with ThreadPoolExecutor(PUBLISHING_THREADS) as threads:
        yield submit


def in_tasks(send: Callable[[Row], Awaitable[object]]) -> Submit:
    async def submit(rows: list[Row]) -> None:
        async def drain() -> None:
            for row in waiting:
                await send(row)

        waiting = iter(rows)
        await (asyncio.gather(*(drain() for _ in rows[:PUBLISHING_TASKS])) if rows[1:] else drain())

    return submit
