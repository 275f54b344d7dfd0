"""Draws a package's outline as a tree, with a run's outcomes if it has them."""

from collections.abc import Iterator
from typing import Any

import click

from enlist.settings import printable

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


def tree_lines(outline: dict[str, Any]) -> Iterator[str]:
    rows = list(_rows(outline, "", ""))
    width = max(len(title) for title, _ in rows)
    for title, task in rows:
        line = f"{title:<{width}}  " + click.style(f"{task.get('kind', ''):<8}", dim=True)
        if outcome := task.get("outcome"):
            took = f"{task['seconds'] * 1000:,.0f} ms" if task.get("runs") else ""
            line += "  " + click.style(f"{outcome:<11}", fg=_COLOURS.get(outcome)) + f"{took:>10}"
        turns = [f"{task['runs']:,} times"] if task.get("runs", 0) > 1 else []
        notes = printable(", ".join([*turns, *task.get("notes", ())]))
        is_start = task.get("transaction") == "starts"
        yield f"{line}  {click.style(notes, bold=is_start, dim=not is_start)}" if notes else title
