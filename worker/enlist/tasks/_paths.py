"""Paths with a job's values in them."""

import re
from collections.abc import Callable
from pathlib import Path
from weakref import WeakKeyDictionary

from enlist.errors import TaskError
from enlist.model.templates import render_text
from enlist.tasks._step import Step
from enlist.values import brief

# The type of a `files` loop's items, which the job did not choose and which may lie anywhere.
FOUND_FILE = "sql:pg_catalog.text"

_downloads: WeakKeyDictionary[object, set[Path]] = WeakKeyDictionary()  # by attempt


def confined(reference: str, text: str) -> str:
    """A job's value can name things inside the folder that the author wrote, and nowhere else."""
    if "\0" in text or any(part.strip(".") == "" for part in re.split(r"[/\\]", text)):
        raise TaskError(
            f"{reference} is {brief(text)}, which could lead out of the folder that the task "
            'names. Give a relative path without "..".'
        )
    return text


def render_path(template: str, step: Step, quote: Callable[[str], str] = str) -> Path:
    def escape(reference: str, text: str) -> str:
        is_trusted = reference.startswith("env.") or step.lookup(reference).type == FOUND_FILE
        return quote(text if is_trusted else confined(reference, text))

    return Path(render_text(template, step.lookup, escape))


def note_download(step: Step, path: Path) -> None:
    _downloads.setdefault(step.run, set()).add(path.absolute())


def is_downloaded(step: Step, path: Path) -> bool:
    return path.absolute() in _downloads.get(step.run, ())
