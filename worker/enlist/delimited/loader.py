"""A load, from the file to the table.

The whole file goes through one COPY. If PostgreSQL refuses a row, that is undone, and the file
goes again a block at a time, halving each refused block until its bad rows stand alone.
"""

import re
import stat
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import anyio
import asyncpg

from enlist.delimited.batches import Batch, Batches, bad_row
from enlist.delimited.copying import copy_in, in_thread
from enlist.delimited.faults import BadRow, FileFault, printable
from enlist.delimited.layout import Layout, find_layout
from enlist.delimited.options import LoadOptions
from enlist.delimited.rejects import Rejects
from enlist.delimited.source import Rows, Source
from enlist.delimited.table import Table, find_table
from enlist.errors import TaskError

Progress = Callable[[int, int | None], None]

# Classes of SQLSTATE. A row is at fault for bad data, a constraint, a size or a trigger's RAISE;
# the task for a wrong name or a missing right. Others, such as a deadlock, pass as they are.
ROW_FAULTS = ("22", "23", "54", "P0")
TASK_FAULTS = (*ROW_FAULTS, "0A", "3F", "42")
UNDO_SECONDS = 5
# On a busy machine, each hand-over to a thread costs more than rewriting a block.
BLOCKS_AT_ONCE = 6


async def load_file(
    db: asyncpg.Connection, path: Path, table: str, options: LoadOptions, progress: Progress
) -> int:
    """Load a file inside `db`'s transaction and give the number of rows. A failure loads none."""
    try:
        async with _savepoint(db, "enlist_load"):
            target = await find_table(db, table)
            size, _ = version = await in_thread(_version, path)
            open_source = partial(Source, path, options.encoding)
            with closing(await in_thread(open_source)) as source:
                layout = await in_thread(lambda: find_layout(source.read(), target, options))
            with tempfile.TemporaryFile() as spool:
                rejects = Rejects(spool, str(path), options)
                load = _Load(db, target, layout, rejects, lambda done: progress(done, size))
                count = await load.run(partial(Batches, open_source, layout))
                await rejects.save(db)
            if await in_thread(_version, path) != version:
                raise FileFault("the file changed during the load. Load it once it is complete.")
            progress(size, size)
            return count
    except (FileFault, asyncpg.PostgresError) as error:
        if not isinstance(error, FileFault) and not _is(error, TASK_FAULTS):
            raise
        raise TaskError(printable(f"{path}: {_reason(error)}", 1400)) from error


@dataclass
class _Load:
    db: asyncpg.Connection
    table: Table
    layout: Layout
    rejects: Rejects
    advance: Callable[[int], None]
    refusal: str = ""

    async def run(self, open_batches: Callable[[], Batches]) -> int:
        try:
            with closing(await in_thread(open_batches)) as batches:
                return await self._copy(self._stream(batches))
        except asyncpg.PostgresError as error:
            if not _blames_row(error):
                raise
            self.refusal = _reason(error)
        self.rejects.clear()
        count = 0
        with closing(await in_thread(open_batches)) as batches:
            while batch := await in_thread(batches.next_batch):
                self.advance(batches.source.position())
                await in_thread(self.rejects.add, batch.bad)
                count += await self._halve(batches, batch, range(len(batch.records)))
        return count

    async def _stream(self, batches: Batches) -> AsyncIterator[bytes]:
        def read() -> list[bytes]:
            blocks = []
            for batch in islice(iter(batches.next_batch, None), BLOCKS_AT_ONCE):
                self.rejects.add(batch.bad)
                blocks.append(_encode(batch.records))
                if not batch.rows:  # a clean block: the server is the slower side, and waits
                    break
            return blocks

        while blocks := await in_thread(read):
            self.advance(batches.source.position())
            yield b"".join(blocks)

    async def _halve(self, batches: Batches, batch: Batch, part: range) -> int:
        async def block() -> AsyncIterator[bytes]:
            yield _encode(batch.records[part.start : part.stop])

        try:
            return await self._copy(block())
        except asyncpg.PostgresError as error:
            if not part or not _blames_row(error):
                raise
            if getattr(error, "constraint_name", None) in self.table.self_references:
                why = "Rows that refer to each other cannot be tried one by one."
                raise FileFault(f"{self.refusal} {why}") from error
            if batch.rows and len(part) == 1:
                self.rejects.add([self._refused(batch.rows, batch.kept[part.start], error)])
                return 0
        if not batch.rows:
            batch = await in_thread(batches.parse_again)
            self.rejects.add(batch.bad)
            part = range(len(batch.records))
        halves = part[: len(part) // 2], part[len(part) // 2 :]
        return sum([await self._halve(batches, batch, half) for half in halves if half])

    async def _copy(self, data: AsyncIterator[bytes]) -> int:
        names = [column.name for column in self.layout.columns.values()]
        async with _savepoint(self.db, "enlist_copy"):
            return await copy_in(
                self.db,
                self.table,
                data,
                columns=names,
                format="csv",
                delimiter=self.layout.copy_delimiter,
                force_null=names,
                encoding="utf8",
            )

    def _refused(self, rows: Rows, row: int, error: asyncpg.PostgresError) -> BadRow:
        cell = re.search(r"^COPY .*?, line \d+, column (.+?): ", _context(error), re.MULTILINE)
        name = (cell and cell[1]) or getattr(error, "column_name", None)
        name = name or self.table.constrained.get(getattr(error, "constraint_name", ""))
        for at, column in self.layout.columns.items():
            if column.name == name:
                return bad_row(rows, row, _reason(error), name, rows.cells_of(row)[at])
        return bad_row(rows, row, _reason(error))


def _encode(records: list[str]) -> bytes:
    return "\n".join([*records, ""]).encode()


def _blames_row(error: asyncpg.PostgresError) -> bool:
    # Some types, such as tsvector, call a bad value a syntax error.
    return _is(error, ROW_FAULTS) or (_is(error, ("42601",)) and bool(_context(error)))


def _is(error: asyncpg.PostgresError, states: tuple[str, ...]) -> bool:
    return str(getattr(error, "sqlstate", "")).startswith(states)


def _context(error: asyncpg.PostgresError) -> str:
    return getattr(error, "context", None) or ""


def _reason(error: Exception) -> str:
    return str(error).replace("\nDETAIL: ", ".")


def _version(path: Path) -> tuple[int, int]:
    try:
        status = path.stat()
    except OSError as error:
        raise FileFault(f"the file cannot be read ({error.strerror}).") from error
    if not stat.S_ISREG(status.st_mode):
        raise FileFault("this is not a regular file.")
    return status.st_size, status.st_mtime_ns


@asynccontextmanager
async def _savepoint(db: asyncpg.Connection, name: str) -> AsyncIterator[None]:
    # asyncpg's own savepoints are not released after a rollback, so thousands would pile up.
    await db.execute(f"SAVEPOINT {name}")
    try:
        yield
    except BaseException:
        # If this fails, so has the connection or the transaction, and the first error says why.
        with anyio.move_on_after(UNDO_SECONDS, shield=True), suppress(Exception):
            await db.execute(f"ROLLBACK TO {name}; RELEASE {name}")
        raise
    await db.execute(f"RELEASE {name}")
