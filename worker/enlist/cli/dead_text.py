"""How dead letters read in a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from textwrap import indent
from typing import TYPE_CHECKING, Any

import click

from enlist.cli.common import say
from enlist.cli.tables import cell, counted, print_table

if TYPE_CHECKING:
    from enlist.client.replay import Report

BODY_BYTES = 10_000


def print_groups(groups: list[dict[str, Any]]) -> None:
    if not groups:
        return say("No dead letters.")
    keys = ["group", "count", "first", "last", "package", "task", "cause"]
    print_table([key.upper() for key in keys], [[group[key] for key in keys] for group in groups])
    largest = groups[0]
    cut = f"; these are the largest {len(groups):,}" if largest["groups"] > len(groups) else ""
    letters = counted(largest["total"], "dead letter")
    say(f"\n{letters} in {counted(largest['groups'], 'group')}{cut}.")
    return say(f"To look into one: enlist dead show --group {largest['group']}", dim=True)


def print_letters(letters: list[dict[str, Any]], total: int) -> None:
    if not letters:
        return say("No dead letters.")
    rows = [
        (str(one["letter"]), one["id"], one["created_at"], one["package"], one["error"][:200])
        for one in letters
    ]
    print_table(["LETTER", "JOB", "MADE", "PACKAGE", "ERROR"], rows)
    cut = f"; these are the latest {len(letters):,}" if total > len(letters) else ""
    return say(f"\n{counted(total, 'dead letter')}{cut}.")


def _section(title: str, text: str) -> None:
    say(f"\n{title}", bold=True)
    say(indent(text.rstrip(), "  "))


def print_letter(letter: dict[str, Any], body: bytes) -> None:
    from enlist.cli.tree import tree_lines
    from enlist.client.letters import readable_json

    say(f"Dead letter {letter['letter']} ({letter['state']})", bold=True)
    facts = {"job": letter["id"], "made": letter["created_at"], "closed": letter["closed_at"]}
    keys = "package", "task", "reason", "group", "exchange"
    facts |= {key: letter[key] for key in keys}
    facts["key" if letter["exchange"] else "queue"] = letter["routing_key"]
    facts["new id"] = letter["replayed_as"]
    for name, value in facts.items():
        if value:
            say(f"  {name:<9}{cell(value)}")
    _section("Error", letter["error"])
    if letter["parameters"] is not None:
        _section("Parameters", readable_json(letter["parameters"]))
    else:
        cut = f", of which the first {BODY_BYTES:,}" * (len(body) > BODY_BYTES)
        text = body[:BODY_BYTES].decode(errors="backslashreplace")
        _section(f"Body ({counted(len(body), 'byte')}{cut})", text)
        _section("Properties", readable_json(letter["properties"]))
    if letter["edited"]:
        _section("Replayed as", letter["edited"])
    if letter["kind"] == "job" and letter["state"] != "replayed":
        lines = [
            cell(found["path"][1:])
            + f" ({found['count']:,} times)" * (found["count"] > 1)
            + " failed, and tasks ran on after it" * (found["state"] == "failed")
            for found in letter["checkpoints"]
        ]
        _section("Already committed", "\n".join(lines) or "Nothing that a replay would skip.")
    detail = None
    for attempt in letter["attempts"]:
        when = cell(datetime.fromisoformat(attempt["at"]))
        say(f"\nAttempt {attempt['attempt']}, {when}, on {cell(attempt['worker'])}", bold=True)
        if attempt["tree"]:
            click.echo(indent("\n".join(tree_lines(attempt["tree"])), "  "))
        say(indent(attempt["error"], "  "), fg="red")
        if detail != (detail := attempt["detail"]) and detail:
            say(indent(detail.rstrip(), "    "))
    say()


def print_report(report: "Report", is_dry: bool) -> None:
    for path, count in report.repeats.items():
        verb = "Would repeat" if is_dry else "Repeating"
        say(f'{verb} "{cell(path)}", which had committed, for {counted(count, "job")}.')
    for one in report.new_ids:
        say(f"Letter {one['letter']} (job {cell(one['id'])}) is now job {one['new_id']}")
    verb = "Would replay" if is_dry else "Replayed"
    say(f"{verb} {counted(report.replayed, 'dead letter')}.")
    if report.standing_failures:
        say(
            f"In {counted(report.standing_failures, 'job')}, tasks ran on after a failure, so that "
            "failure stands. Only --resume or --from-start tries it again."
        )
    for why, first in report.refusals.items():
        example = f"letter {first['letter']}" + f" (job {cell(first['id'])})" * bool(first["id"])
        more = f" and {first['count'] - 1:,} more" * (first["count"] > 1)
        say(f"Left {example}{more}: {cell(why)}", fg="yellow", err=True)


@contextmanager
def progress() -> Iterator[Callable[[int, int], None]]:
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bars:
        bar = bars.add_task("Replaying", total=None)
        yield lambda done, total: bars.update(bar, completed=done, total=total)
