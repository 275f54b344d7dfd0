"""Writing to the terminal, which nothing in a user's text may steer."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import cache
from typing import Any

import click

from enlist.redaction import printable
from enlist.values import to_json

ShowProgress = Callable[[str, int, int | None], None]  # a bar's title, how far it is, and its end


def say(text: str = "", **style: Any) -> None:
    click.secho(printable(text), **style)


def print_json(value: object) -> None:
    """One line, with every digit."""
    controls = r"[\x7f-\x9f\u2028-\u202e\u2066-\u2069]"
    click.echo(re.sub(controls, lambda m: f"\\u{ord(m[0]):04x}", to_json(value).decode()))


def cell(value: object) -> str:
    """One line, so that a message cannot pass for a row of its own."""
    if isinstance(value, datetime):
        return f"{value.astimezone():%Y-%m-%d %H:%M:%S}"
    text = "-" if value is None else f"{value:,}" if isinstance(value, int) else str(value)
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def print_table(titles: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    lines = [list(titles), *([cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    sides = [">" if any(type(row[n]) is int for row in rows) else "<" for n in range(len(titles))]
    for line in lines:
        cells = (f"{text:{side}{w}}" for text, side, w in zip(line, sides, widths, strict=True))
        say("  ".join(cells).rstrip(), bold=line is lines[0])


@contextmanager
def progress_bars(of_bytes: bool = False) -> Iterator[ShowProgress]:
    """A bar for each title, on a terminal only."""
    if not sys.stderr.isatty():
        yield lambda title, done, total: None
        return
    from rich import progress
    from rich.console import Console

    columns = [progress.TextColumn("{task.description}", markup=False), progress.BarColumn()]
    if of_bytes:
        columns += [progress.DownloadColumn(), progress.TransferSpeedColumn()]
    else:
        columns += [progress.MofNCompleteColumn(), progress.TimeRemainingColumn()]
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bars:
        bar_of = cache(lambda title: bars.add_task(title, total=None))
        yield lambda title, done, total: bars.update(bar_of(title), completed=done, total=total)
