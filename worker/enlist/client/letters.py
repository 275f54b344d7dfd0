"""Reading, discarding and restoring dead letters, for the commands and the console alike."""

import base64
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from typing import Any

import msgspec

from enlist import job as wire
from enlist.errors import InputError
from enlist.store import checkpoints, letter_search
from enlist.store.letter_search import Letter, Selection
from enlist.store.sessions import Database
from enlist.values import brief, from_json, seconds

BATCH_ROWS = 500


class Kind(StrEnum):
    JOB = "job"
    UNREADABLE = "unreadable"  # it came to a job queue, and is no job
    FOREIGN = "foreign"  # another system's message, which its package could not map
    PUBLISHED = "published"  # a `publish` task's message, which the broker refused


def kind_of(letter: Letter) -> Kind:
    if letter.digest:
        return Kind.JOB
    if letter.reason == "undeliverable" and not letter.job_id:
        return Kind.PUBLISHED
    # An unreadable message knows its package from its own body, or else from the queue's consumer.
    with suppress(ValueError):
        document = wire.read_body(letter.body)
        if type(document) is dict and document.get("package") == letter.package:
            return Kind.UNREADABLE
    return Kind.FOREIGN if letter.package and letter.reason != "undeliverable" else Kind.UNREADABLE


def job_of(letter: Letter) -> wire.Job | None:
    with suppress(wire.Unreadable):  # a mapping may have made a job that is past the limits
        return wire.decode(letter.job or letter.body, letter.job_id) if letter.digest else None
    return None


def read_since(text: str) -> datetime:
    """A time ago, or a moment, which is local unless it has an offset."""
    with suppress(ValueError, OverflowError):
        return datetime.now(UTC) - timedelta(seconds=seconds(text))
    try:
        return datetime.fromisoformat(text).astimezone()
    except (ValueError, OverflowError):
        raise InputError(
            f"--since is {brief(text)}. Give a time ago such as 2h or 7d, or a moment such as "
            "2026-03-25 or 2026-03-25T14:30."
        ) from None


async def stream(home: Database, selection: Selection) -> AsyncIterator[Letter]:
    """The oldest first, in flat memory and with no transaction held open."""
    while True:
        async with home.session() as db:
            letters = await letter_search.batch(db, selection, BATCH_ROWS)
        if not letters:
            return
        for letter in letters:
            yield letter
        selection = replace(selection, after=letters[-1].id)


def exported(letter: Letter) -> dict[str, Any]:
    return {
        "id": letter.job_id,
        "letter": letter.id,
        "state": letter.state,
        "group": letter.group,
        "package": letter.package,
        "task": letter.task,
        "reason": letter.reason,
        "error": letter.error,
        "created_at": letter.created_at,
        "exchange": letter.exchange,
        "routing_key": letter.routing_key,
        "attempts": msgspec.Raw(letter.attempts),
        "body_base64": base64.b64encode(letter.body).decode(),
        "properties": msgspec.Raw(letter.properties),
    }


async def describe(home: Database, letter: Letter) -> dict[str, Any]:
    """As `exported`, with its parameters and the work that its job has committed."""
    kind, committed = kind_of(letter), []
    if letter.has_checkpoints and letter.job_id:
        async with home.session() as db:
            committed = await checkpoints.summary(db, letter.job_id)
    job = job_of(letter)
    return exported(letter) | {
        "kind": kind,
        "closed_at": letter.closed_at,
        "replayed_as": letter.replayed_as,
        "edited": letter.edited and letter.edited.decode(errors="backslashreplace"),
        "parameters": job and job.parameters,
        "attempts": from_json(letter.attempts),
        "properties": from_json(letter.properties),
        "checkpoints": [
            {"path": path, "state": state, "count": count}
            for path, state, count in committed
            if state in ("done", "failed")
        ],
    }


async def discard(
    home: Database, selection: Selection, dry_run: bool = False
) -> tuple[int, datetime]:
    """The receipts stay dead, so that a late copy of a discarded job does not run."""
    async with home.session() as db:
        return await letter_search.move(db, replace(selection, state="open"), "discarded", dry_run)


async def restore(home: Database, selection: Selection, dry_run: bool = False) -> int:
    discarded = replace(selection, state="discarded")
    async with home.session() as db:
        count, _ = await letter_search.move(db, discarded, "open", dry_run)
    return count
