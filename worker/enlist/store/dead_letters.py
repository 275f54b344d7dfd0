"""Making dead letters."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from enlist.job import Unreadable, decode
from enlist.redaction import presentable
from enlist.store.causes import fold
from enlist.store.sessions import Session
from enlist.values import to_json

# Only a job that could still run can die. One found done or cancelled is left alone.
BURY = """
    INSERT INTO enlist.receipts AS r (job_id, state, digest, package) VALUES ($1, 'dead', $2, $3)
    ON CONFLICT (job_id) DO UPDATE SET state = 'dead', started_by = NULL, changed_at = now()
    WHERE r.state = 'pending' AND r.digest = excluded.digest RETURNING true
"""
IS_FILED = """
    SELECT EXISTS (SELECT FROM enlist.dead_letters
                   WHERE job_id = $1 AND state = 'open' AND (digest = $2 OR body = $3))
"""
ADD = """
    WITH history AS (DELETE FROM enlist.attempts WHERE job_id = $1 AND $14 RETURNING *)
    INSERT INTO enlist.dead_letters (job_id, digest, package, task, reason, error, cause, group_id,
                                     exchange, routing_key, body, properties, job, attempts)
    SELECT $1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12::text::jsonb, $13,
           coalesce(jsonb_agg(details ORDER BY number), '[]') FROM history
"""


@dataclass(slots=True)
class DeadLetter:
    reason: str
    error: str
    routing_key: str
    body: bytes
    properties: dict[str, Any] = field(default_factory=dict)
    job_id: str | None = None
    digest: bytes | None = None
    package: str | None = None
    task: str | None = None
    exchange: str = ""
    job: bytes | None = None


async def bury(db: Session, letter: DeadLetter) -> bool:
    """Turn the job's receipt to `dead`. False if it is decided already, or is another job's."""
    return bool(await db.fetchval(BURY, letter.job_id, letter.digest, letter.package))


async def add(db: Session, letter: DeadLetter, *, owns_receipt: bool) -> bool:
    """File the letter. One that owns its job's receipt takes over the job's failed attempts.

    No receipt stops a second copy of any other letter, so that is dropped here, with False.
    """
    job_id = letter.job_id
    if (
        job_id
        and not owns_receipt
        and await db.fetchval(IS_FILED, job_id, letter.digest, letter.body)
    ):
        return False
    error = presentable(letter.error)
    values: list[object] = [job_id]
    with suppress(Unreadable):
        if letter.digest:
            values += decode(letter.job or letter.body, job_id).parameters.values()
    cause = fold(error, values)
    group = hashlib.sha256(to_json([letter.package, letter.task, cause])).hexdigest()[:10]
    await db.execute(
        ADD,
        *(job_id, letter.digest, letter.package, letter.task, letter.reason, error, cause, group),
        *(letter.exchange, letter.routing_key, letter.body, to_json(letter.properties).decode()),
        *(letter.job, owns_receipt),
    )
    return True
