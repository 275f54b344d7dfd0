"""File paths with a job's values in them."""

import re
from collections.abc import Callable
from pathlib import Path

from enlist.errors import TaskError
from enlist.model.templates import render_text
from enlist.tasks._step import Step
from enlist.values import brief

# The type of a `files` loop's items, which the job did not choose and which may lie anywhere.
FOUND_FILE = "sql:pg_catalog.text"


def render_path(template: str, step: Step, quote: Callable[[str], str] = str) -> Path:
    """A job's value can name things inside the folder that the author wrote, and nowhere else."""

    def confined(reference: str, text: str) -> str:
        if reference.startswith("env.") or step.lookup(reference).type == FOUND_FILE:
            return quote(text)
        parts = re.split(r"[/\\]", text)
        if "\0" in text or any(part.strip(".") == "" for part in parts):
            raise TaskError(
                f'{reference} is {brief(text)}, which could lead out of the folder of "{template}". '
                'Give a relative path without "..".'
            )
        return quote(text)

    return Path(render_text(template, step.lookup, confined))
