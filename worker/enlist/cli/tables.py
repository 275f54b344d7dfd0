"""Tables and times for the commands that report, and their way into the home database."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from datetime import datetime
from typing import TYPE_CHECKING

from enlist.cli.common import say

if TYPE_CHECKING:
    from enlist.settings import Settings
    from enlist.store.sessions import Databases


@asynccontextmanager
async def connected(settings: "Settings") -> AsyncIterator["Databases"]:
    from enlist.store.schema import require_schema
    from enlist.store.sessions import Databases

    async with Databases(settings) as databases:
        await require_schema(databases.home)
        yield databases


def cell(value: object) -> str:
    """One line, so that a message cannot pass for a row of its own."""
    from enlist.settings import printable

    if isinstance(value, datetime):
        return f"{value.astimezone():%Y-%m-%d %H:%M:%S}"
    text = "-" if value is None else f"{value:,}" if isinstance(value, int) else str(value)
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def print_table(titles: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    lines = [list(titles), *([cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    sides = [">" if any(type(row[n]) is int for row in rows) else "<" for n in range(len(titles))]
    for line in lines:
        cells = (f"{text:{side}{w}}" for text, side, w in zip(line, sides, widths, strict=True))
        say("  ".join(cells).rstrip(), bold=line is lines[0])
