"""Draws a package's outline as a tree, with a run's outcomes if it has them."""

from collections.abc import Iterator
from textwrap import shorten
from typing import Any

import click

from enlist.redaction import printable

_COLOURS = {
    "done": "green",
    "resumed": "cyan",
    "failed": "red",
    "rolled back": "yellow",
    "stopped": "yellow",
}


def _rows(task: dict[str, Any], lead: str, below: str) -> Iterator[tuple[str, dict[str, Any]]]:
    yield lead + printable(task["name"]), task
    children = list(task["tasks"])
    if task["on_error"]:
        children.append({"name": "on_error", "tasks": task["on_error"], "on_error": []})
    for child in children:
        is_last = child is children[-1]
        yield from _rows(
            child, below + ("└─ " if is_last else "├─ "), below + ("   " if is_last else "│  ")
        )


def draw(outline: dict[str, Any]) -> str:
    return "\n".join(_lines(outline))


def _lines(outline: dict[str, Any]) -> Iterator[str]:
    rows = list(_rows(outline, "", ""))
    width = max(len(title) for title, _ in rows)
    for title, task in rows:
        if "kind" not in task:
            yield title
            continue
        cells = [title.ljust(width), click.style(task["kind"].ljust(8), dim=True)]
        if outcome := task.get("outcome"):
            took = _time(task["seconds"]) if task.get("runs") else ""
            cells += [click.style(outcome.ljust(11), fg=_COLOURS.get(outcome)), took.rjust(7)]
        turns = [f"{task['runs']:,} times"] if task.get("runs", 0) > 1 else []
        notes = printable(", ".join([*turns, *task["notes"]]))
        is_start = task["transaction"] == "starts"
        cells.append(click.style(notes, bold=is_start, dim=not is_start))
        if error := task.get("error"):
            brief = shorten(printable(error), 80, placeholder=" ...")
            cells.append(click.style(f"<- {brief}", fg="red"))
        yield "  ".join(cells)


def _time(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:,.1f} s"
