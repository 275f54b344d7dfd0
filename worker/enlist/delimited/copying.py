"""COPY into a table, without the two ways in which asyncpg's would wait for ever."""

from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

import anyio
import asyncpg

from enlist.delimited.table import Table

T = TypeVar("T")

# Makes the server give up, instead of checking the rows that it has: an open quote in CSV, and
# no row at all in the text and binary formats.
POISON = b'"\\.x\n'


async def copy_in(
    db: asyncpg.Connection, table: Table, data: AsyncIterator[bytes], **options: Any
) -> int:
    """Give the number of rows that `data` held."""
    stopped: list[BaseException] = []

    # An exception must not leave the generator: asyncpg would cancel the COPY and, if the
    # server has refused it already, never see the answer.
    async def blocks() -> AsyncIterator[bytes]:
        try:
            async for block in data:
                yield block
        except (Exception, anyio.get_cancelled_exc_class()) as error:
            stopped.append(error)
            yield POISON

    # Nor does asyncpg notice a lost connection while it waits for room to write.
    def on_lost(_: object) -> None:
        scope.cancel()

    with anyio.CancelScope() as scope:
        db.add_termination_listener(on_lost)
        try:
            tag = await db.copy_to_table(
                table.name, schema_name=table.schema, source=blocks(), **options
            )
            return int(tag.split()[-1])
        finally:
            db.remove_termination_listener(on_lost)
            if stopped:
                raise stopped[0]
    raise asyncpg.ConnectionDoesNotExistError("it closed in the middle of a COPY")


async def in_thread(function: Callable[..., T], *arguments: object, abandon: bool = False) -> T:
    # A limiter of its own, or blocking Python tasks that fill the shared one would stall the data.
    return await anyio.to_thread.run_sync(
        function, *arguments, abandon_on_cancel=abandon, limiter=anyio.CapacityLimiter(1)
    )
