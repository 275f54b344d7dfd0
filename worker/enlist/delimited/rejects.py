"""Bad rows. They wait in a temporary file, because the connection is busy with COPY."""

import csv
import io
from collections.abc import AsyncIterator, Iterable
from typing import BinaryIO

import asyncpg

from enlist.delimited.copying import copy_in, in_thread
from enlist.delimited.faults import BadRow, FileFault
from enlist.delimited.options import LoadOptions
from enlist.delimited.table import find_table

CREATE_REJECTS = """
    CREATE TABLE {} (
        file text NOT NULL,
        line bigint NOT NULL,
        column_name text,
        value text,
        reason text NOT NULL,
        record text NOT NULL,
        rejected_at timestamptz NOT NULL DEFAULT now()
    )
"""
COLUMNS = ["file", *BadRow._fields]


class Rejects:
    def __init__(self, spool: BinaryIO, file: str, options: LoadOptions) -> None:
        self._spool, self._file, self._options = spool, file, options
        self._count = 0

    def add(self, rows: Iterable[BadRow]) -> None:
        for row in rows:
            self._count += 1
            if not self._options.rejects:
                raise FileFault(f'{str(row).rstrip(".")}. Mend the row, or set "rejects".')
            if self._count > (limit := self._options.max_rejects):
                raise FileFault(f'more rows are bad than "max_rejects" allows ({limit}); {row}')
            text = io.StringIO()
            csv.writer(text, quoting=csv.QUOTE_ALL).writerow([self._file, *row])
            self._spool.write(text.getvalue().replace("\0", "\ufffd").encode(errors="replace"))

    def clear(self) -> None:
        self._count = 0
        self._spool.seek(0)
        self._spool.truncate()

    async def save(self, db: asyncpg.Connection) -> None:
        if not (name := self._options.rejects):
            return
        if not await db.fetchval("SELECT to_regclass($1) IS NOT NULL", name):
            await db.execute(CREATE_REJECTS.format(name))
        table = await find_table(db, name)
        if missing := [column for column in COLUMNS if column not in table.fields]:
            raise FileFault(f'the "rejects" table {name} lacks the columns {", ".join(missing)}.')
        nullable = ["column_name", "value"]
        await copy_in(db, table, self._blocks(), columns=COLUMNS, format="csv", force_null=nullable)

    async def _blocks(self) -> AsyncIterator[bytes]:
        self._spool.seek(0)
        while block := await in_thread(self._spool.read, 2**20):
            yield block
