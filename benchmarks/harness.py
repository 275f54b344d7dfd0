"""Options, turns and the table: what every benchmark shares."""

import argparse
import os
import statistics
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import psycopg
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.contenders import PEERS, Contender
from benchmarks.plot import bar_chart
from benchmarks.run import Run, fresh_run
from enlist.errors import EnlistError
from enlist.local.servers import Servers, private_servers


class Figure(NamedTuple):
    heading: str
    format: str = ",.0f"
    # Picks the figure that a ratio is taken to; None for no ratio.
    best: Callable[[list[float]], float] | None = max


def at_least(least: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return number


def new_file(text: str) -> Path:
    """Checked at once, so that a slip of the hand does not cost a whole run."""
    if Path(text).is_dir() or not Path(text).parent.is_dir():
        raise argparse.ArgumentTypeError("must name a file in a folder that exists")
    return Path(text)


def in_turn(names: Sequence[str], turn: int) -> list[str]:
    """Another goes first in each round, since the servers' state favours some places."""
    first = turn % len(names)
    return [*names[first:], *names[:first]]


@contextmanager
def stage() -> Iterator[tuple[Servers, str]]:
    """The servers and a description of them. A failure ends the program with its message."""
    try:
        with private_servers() as servers:
            yield servers, _prepare(servers)
    except EnlistError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)


def compare(
    description: str | None,
    contenders: dict[str, Contender],
    measure: Callable[[Run, int], Sequence[float]],
    figures: Sequence[Figure],
    *,
    size: tuple[str, int],
    beside: tuple[str, Collection[str]] = ("best peer", PEERS),
) -> None:
    """Measure the contenders in turns, and print each figure's median over the rounds."""
    unit, default = size
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(f"--{unit}", type=at_least(10), default=default, help=f"default {default}")
    parser.add_argument("--rounds", type=at_least(1), default=3, help="default 3")
    parser.add_argument("--only", nargs="+", choices=contenders, default=list(contenders))
    parser.add_argument("--plot", type=new_file, metavar="FILE.svg", help="draw the first figure")
    options = parser.parse_args()
    amount = getattr(options, unit)
    results: dict[str, list[Sequence[float]]] = {name: [] for name in options.only}
    with stage() as (servers, setting):
        for turn in range(options.rounds):
            for name in in_turn(list(results), turn):
                with fresh_run(servers, contenders[name]) as run:
                    results[name].append(measure(run, amount))
                shown = map(format, results[name][-1], (figure.format for figure in figures))
                print(f"round {turn + 1}, {name}:", *shown, file=sys.stderr)
    caption = f"{amount:,} {unit}, median of {options.rounds}; {setting}"
    columns = {"": [contenders[name].title for name in results]}
    for index, figure in enumerate(figures):
        values = {name: [each[index] for each in rounds] for name, rounds in results.items()}
        columns |= _columns(figure, values, *beside)
    _print(columns)
    print(caption)
    if options.plot:
        bars = {
            contenders[name].title: statistics.median(each[0] for each in rounds)
            for name, rounds in results.items()
        }
        options.plot.write_text(bar_chart(bars, figures[0].heading, figures[0].format, caption))


def _prepare(servers: Servers) -> str:
    """Make PostgreSQL note the time of each commit, and describe the setting."""
    servers.postgres.stop()
    servers.postgres.settings["track_commit_timestamp"] = "on"
    servers.postgres.start()
    with psycopg.connect(servers.postgres.url) as db:
        postgres = db.info.parameter_status("server_version")
    rabbitmq = servers.rabbitmq.ctl("version").strip()
    return f"{os.cpu_count()} cores, PostgreSQL {postgres}, RabbitMQ {rabbitmq}"


def _columns(
    figure: Figure, values: dict[str, list[float]], label: str, baseline: Collection[str]
) -> dict[str, list[str]]:
    medians = {name: statistics.median(rounds) for name, rounds in values.items()}
    spec = figure.format
    columns = {
        figure.heading: [
            f"{medians[name]:{spec}} ({min(rounds):{spec}} to {max(rounds):{spec}})"
            for name, rounds in values.items()
        ]
    }
    others = [median for name, median in medians.items() if name in baseline]
    if figure.best and others:
        ratios = [f"{median / figure.best(others):.2f}x" for median in medians.values()]
        columns[f"{figure.heading} / {label}"] = ratios
    return columns


def _print(columns: dict[str, list[str]]) -> None:
    table = Table(box=box.MARKDOWN)
    for heading in columns:
        table.add_column(heading, justify="right" if heading else "left")
    for row in zip(*columns.values(), strict=True):
        table.add_row(*row)
    Console(width=200).print(table)
