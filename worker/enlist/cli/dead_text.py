"""How dead letters read in a terminal."""

from datetime import datetime
from textwrap import indent
from typing import Any

import click

from enlist.cli.output import cell, print_table, say
from enlist.cli.tree import draw
from enlist.client.replay import Report
from enlist.client.wording import counted, readable_json

BODY_BYTES = 10_000


def print_groups(groups: list[dict[str, Any]], state: str | None) -> None:
    if not groups:
        return say("No dead letters.")
    keys = ["group", "count", "first", "last", "package", "task", "cause"]
    print_table([key.upper() for key in keys], [[group[key] for key in keys] for group in groups])
    largest = groups[0]
    cut = f"; these are the largest {len(groups):,}" if largest["groups"] > len(groups) else ""
    letters = counted(largest["total"], "dead letter")
    say(f"\n{letters} in {counted(largest['groups'], 'group')}{cut}.")
    flags = f"--group {largest['group']}" + f" --state {state}" * (state != "open")
    return say(f"To look into one: enlist dead show {flags} --limit 1", dim=True)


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
            click.echo(indent(draw(attempt["tree"]), "  "))
        say(indent(attempt["error"], "  "), fg="red")
        if detail != (detail := attempt["detail"]) and detail:
            say(indent(detail.rstrip(), "    "))
    say()


def print_report(report: Report) -> None:
    for warning in report.warnings():
        say(cell(warning))
    for one in report.new_ids:
        say(f"Letter {one['letter']} (job {cell(one['id'])}) is now job {one['new_id']}")
    verb = "Would replay" if report.dry_run else "Replayed"
    say(f"{verb} {counted(report.replayed, 'dead letter')}.")
    if report.replayed and not report.dry_run:
        say("A job that fails for good again returns to: enlist dead list", dim=True)
    if report.replayed + report.left < report.wanted:
        say(f"It ended before all {report.wanted:,}. The same command goes on with the rest.")
    for why, first in report.refusals.items():
        example = f"letter {first['letter']}" + f" (job {cell(first['id'])})" * bool(first["id"])
        more = f" and {first['count'] - 1:,} more" * (first["count"] > 1)
        say(f"Left {example}{more}: {cell(why)}", fg="yellow", err=True)
