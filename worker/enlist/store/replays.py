"""What a replay writes: the letter closed, the receipt pending again, and an outbox row."""

from collections.abc import Sequence
from dataclasses import dataclass

from enlist.job import Job, Message
from enlist.store import checkpoints
from enlist.store.letter_search import Letter
from enlist.store.sessions import Session
from enlist.values import to_json

CLOSE = """
    UPDATE enlist.dead_letters d SET state = 'replayed', closed_at = now(),
           replayed_as = nullif(sent.job_id, d.job_id), edited = sent.edited
    FROM unnest($1::bigint[], $2::text[], $3::bytea[]) AS sent (id, job_id, edited)
    WHERE d.id = sent.id AND d.id = ANY($1)
"""
REOPEN = """
    INSERT INTO enlist.receipts AS r (job_id, state, digest, package)
    SELECT job_id, 'pending', digest, package
    FROM unnest($1::text[], $2::bytea[], $3::text[]) AS sent (job_id, digest, package) ORDER BY 1
    ON CONFLICT (job_id) DO UPDATE
    SET state = 'pending', digest = excluded.digest, package = excluded.package, attempts = 0,
        deaths = 0, started_by = NULL, retry_delay = NULL, changed_at = now()
    WHERE r.state = 'dead' RETURNING job_id
"""
CARRY_OVER = """
    UPDATE enlist.checkpoints SET job_id = moved.new
    FROM unnest($1::text[], $2::text[]) AS moved (old, new) WHERE job_id = moved.old
"""
SEND = """
    INSERT INTO enlist.outbox (message_id, package, exchange, routing_key, body, headers, sender)
    SELECT * FROM unnest($1::text[], $2::text[], $3::text[], $4::text[], $5::bytea[],
                         $6::text[]::jsonb[], $7::text[])
"""


@dataclass(slots=True)
class Replay:
    letter: Letter
    message: Message
    job: Job | None = None  # None for a message that is not in a job's form
    is_edited: bool = False
    sender: str | None = None
    repeats: Sequence[str] = ()  # the committed tasks that will run again


def _outbox_row(replay: Replay) -> tuple[object, ...]:
    message, package = replay.message, replay.job and replay.job.package
    headers = to_json(message.headers).decode() if message.headers else None
    destination = message.exchange, message.routing_key
    return message.id, package, *destination, message.body, headers, replay.sender


async def write(db: Session, replays: list[Replay], *, resume: bool, from_start: bool) -> None:
    """The caller's transaction holds the letters' locks."""
    closed = [
        (r.letter.id, r.job and r.job.id, r.message.body if r.is_edited else None) for r in replays
    ]
    await db.execute(CLOSE, *zip(*closed, strict=True))
    reopened = set()
    if jobs := {r.job.id: (r.job.id, r.job.digest, r.job.package) for r in replays if r.job}:
        reopened = {row[0] for row in await db.fetch(REOPEN, *zip(*jobs.values(), strict=True))}
    resumed = {
        replay.letter.job_id: replay.message.id
        for replay in replays
        if replay.letter.has_checkpoints and replay.message.id in reopened
    }
    if resumed and (resume or from_start):
        await checkpoints.forget(db, list(filter(None, resumed)), only_failures=resume)
        if moved := {old: new for old, new in resumed.items() if old != new}:
            await db.execute(CARRY_OVER, list(moved), list(moved.values()))
    await db.execute(SEND, *zip(*map(_outbox_row, replays), strict=True))
