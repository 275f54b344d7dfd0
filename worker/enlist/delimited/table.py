"""What the catalog says about the target table."""

from dataclasses import dataclass

import asyncpg

from enlist.delimited.columns import Column, Text, Word
from enlist.delimited.dates import Moment
from enlist.delimited.faults import FileFault, quoted
from enlist.delimited.numbers import Number
from enlist.delimited.options import LoadOptions
from enlist.sql import quote_name

FIND_TABLE = """
    SELECT c.oid, n.nspname, c.relname
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.oid = to_regclass($1)
"""
FIND_CONSTRAINTS = """
    SELECT conname, confrelid = conrelid, attname
    FROM pg_constraint LEFT JOIN pg_attribute ON attrelid = conrelid AND conkey = ARRAY[attnum]
    WHERE conrelid = $1
"""
# Domains are followed down to their base type. A trigger may fill a column that the file lacks.
FIND_FIELDS = """
    WITH RECURSIVE field AS (
        SELECT attnum, attname, atttypid AS type, atttypmod AS modifier,
            attnotnull AND NOT atthasdef AND attidentity = '' AND NOT EXISTS (
                SELECT FROM pg_trigger WHERE tgrelid = $1 AND NOT tgisinternal) AS required
        FROM pg_attribute WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped
        UNION ALL
        SELECT attnum, attname, typbasetype, greatest(modifier, typtypmod),
            required AND typdefault IS NULL
        FROM field JOIN pg_type t ON t.oid = type WHERE typtype = 'd'
    )
    SELECT attname, typname, modifier, required
    FROM field JOIN pg_type t ON t.oid = type WHERE typtype <> 'd' ORDER BY attnum
"""
SCALES = {"int2": 0, "int4": 0, "int8": 0, "float4": None, "float8": None, "numeric": None}


@dataclass(frozen=True)
class Field:
    name: str
    type: str
    modifier: int
    required: bool

    def column(self, options: LoadOptions, delimiter: str) -> Column:
        # A type's modifier is -1 if it has none. Lengths and scales are stored plus 4, and a
        # scale is the lowest 11 bits, signed.
        size = self.modifier - 4 if self.modifier >= 0 else None
        if self.type == "money":
            raise FileFault(
                f"column {quoted(self.name)} is of type money, which PostgreSQL reads by its own "
                "locale and rounds. Load into a numeric column."
            )
        if self.type in SCALES:
            scale = SCALES[self.type] if size is None else ((size & 0x7FF) ^ 0x400) - 0x400
            return Number(self.name, options.decimal, scale, delimiter)
        if self.type in ("date", "time", "timetz", "timestamp", "timestamptz"):
            places = self.modifier if self.modifier >= 0 else 6
            return Moment(self.name, options.date_order, self.type, places)
        if self.type in ("bool", "uuid"):
            return Word(self.name)
        return Text(self.name, size if self.type == "varchar" else None)


@dataclass(frozen=True)
class Table:
    schema: str
    name: str
    fields: dict[str, Field]
    self_references: list[str]
    constrained: dict[str, str | None]  # The column of each constraint that has only one.


async def find_table(db: asyncpg.Connection, name: str) -> Table:
    if not (found := await db.fetchrow(FIND_TABLE, name)):
        raise FileFault(f"there is no table {quoted(name)}. Create it first.")
    # Takes the lock that COPY needs. The watchdog sees this wait, and would not see COPY's.
    await db.prepare(f"INSERT INTO {quote_name(found[1])}.{quote_name(found[2])} DEFAULT VALUES")
    fields = {row[0]: Field(*row) for row in await db.fetch(FIND_FIELDS, found[0])}
    constraints = await db.fetch(FIND_CONSTRAINTS, found[0])
    self_references = [row[0] for row in constraints if row[1]]
    return Table(found[1], found[2], fields, self_references, {c[0]: c[2] for c in constraints})
