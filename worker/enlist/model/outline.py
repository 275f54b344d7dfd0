"""A plan as plain data, for drawing as a tree, with or without a run's outcomes."""

from textwrap import shorten
from typing import Any

from enlist.model.plan import Node, Role
from enlist.settings import HOME
from enlist.values import duration

_FLAGS = ("parallel", "disabled", "continue_on_error", "fail_package")


def outline(node: Node) -> dict[str, Any]:
    """`notes` says in words where the task stands; `path` matches a run's outcomes."""
    task = node.task
    return {
        "name": task.name,
        "path": node.path[1:],
        "kind": task.kind or "package",
        "transaction": str(node.role),
        "isolation": node.level if node.role is Role.STARTS else None,
        "checkpoint": node.has_checkpoint and bool(node.path),
        "notes": _notes(node),
        "tasks": [outline(child) for child in node.children],
        "on_error": [outline(handler) for handler in node.handlers],
    }


def _notes(node: Node) -> list[str]:
    task = node.task
    place = {
        Role.STARTS: f"starts a transaction ({node.level})",
        Role.JOINS: "joins",
        Role.OUTSIDE: "outside the transaction" if node.is_enclosed else "no transaction",
    }
    edges = [
        edge.source if edge.constraint == "success" else f"{edge.source} ({edge.constraint})"
        for edge in node.edges
        if edge.constraint != "follows"
    ]
    notes = [
        place[node.role],
        node.has_checkpoint and node.path and "checkpoint",
        node.is_leaf and node.connection != HOME and f"on {node.connection}",
        edges and f"after {(' or ' if task.join == 'any' else ' and ').join(edges)}",
        task.when and f"when {shorten(task.when, 60, placeholder=' ...')}",
        task.timeout and f"timeout {duration(task.timeout)}",
        task.is_autocommit and "autocommit",
        *(getattr(task, key, False) and key for key in _FLAGS),
    ]
    return [note for note in notes if note and isinstance(note, str)]
