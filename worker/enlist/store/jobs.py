"""What is known of one job, and cancelling it.

A job that waits on a queue for its first attempt has left no trace here.
"""

from typing import Any

from enlist.store import checkpoints, receipts
from enlist.store.sessions import Session
from enlist.values import from_json

# pg_locks, because trying the lock would turn away a worker that wants it at that moment.
# A message that could not be read as a job has a dead letter and no receipt.
LOOK = """
    SELECT CASE
        WHEN r.state = 'done' AND EXISTS (SELECT FROM enlist.decisions WHERE job_id = $1)
            THEN 'running'
        WHEN r.state <> 'pending' THEN r.state
        WHEN EXISTS (
            SELECT FROM pg_locks WHERE locktype = 'advisory' AND granted AND objsubid = 1
               AND (classid::bigint << 32 | objid::bigint) = enlist.job_lock($1)
               AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
            ) THEN 'running'
        WHEN r.state = 'pending' OR o.due_at IS NOT NULL THEN 'waiting'
        WHEN d.state <> 'replayed' THEN 'dead'
        END AS state,
        coalesce(r.package, o.package, d.package) AS package, r.result, r.changed_at, o.due_at,
        d.id AS dead_letter, d.task, d.reason, d.error
    FROM (SELECT) AS job
    LEFT JOIN enlist.receipts r ON r.job_id = $1
    LEFT JOIN (
        SELECT package, due_at FROM enlist.outbox WHERE message_id = $1 AND package IS NOT NULL
        ORDER BY due_at LIMIT 1) o ON true
    LEFT JOIN LATERAL (
        SELECT id, state, package, task, reason, error FROM enlist.dead_letters
        WHERE job_id = $1 AND (r.state IS NULL OR r.state = 'dead' AND digest = r.digest)
        ORDER BY id DESC LIMIT 1) d ON true
"""
ATTEMPTS = """
    SELECT coalesce(jsonb_agg(details ORDER BY letter, number), '[]') FROM (
        SELECT id AS letter, number, details FROM enlist.dead_letters,
               jsonb_array_elements(attempts) WITH ORDINALITY AS a (details, number)
        WHERE job_id = $1
        UNION ALL SELECT NULL, number, details FROM enlist.attempts WHERE job_id = $1) AS history
"""
# A job that was edited for its replay has another digest, and is still the same job.
WAS_EDITED = """
    SELECT EXISTS (SELECT FROM enlist.dead_letters WHERE job_id = $1 AND digest = $2
                      AND edited IS NOT NULL AND replayed_as IS NULL)
"""
IS_ANOTHERS = f"SELECT digest <> $2 AND NOT ({WAS_EDITED}) FROM enlist.receipts WHERE job_id = $1"
CANCEL = """
    WITH unsent AS (
        DELETE FROM enlist.outbox WHERE id IN (
            SELECT id FROM enlist.outbox WHERE message_id = $1 AND package IS NOT NULL
            FOR UPDATE SKIP LOCKED))
    INSERT INTO enlist.receipts AS r (job_id, state, package) VALUES ($1, 'cancelled', $2)
    ON CONFLICT (job_id) DO UPDATE
    SET state = 'cancelled', digest = NULL, started_by = NULL, changed_at = now()
    WHERE r.state = 'pending'
"""


async def look(db: Session, job_id: str) -> dict[str, Any] | None:
    """`state` is waiting, running, done, dead or cancelled. Each other key is None unless it holds.

    A job is done only when all its databases have committed.
    """
    row = await db.fetchrow(LOOK, job_id)
    state = row["state"]
    if state is None:
        return None
    found = {"id": job_id, **row}
    found["result"] = from_json(row["result"] or "null") if state == "done" else None
    found["due_at"] = row["due_at"] if state == "waiting" else None
    if state != "dead":
        found.update(dict.fromkeys(("dead_letter", "task", "reason", "error")))
    return found


async def describe(db: Session, job_id: str) -> dict[str, Any] | None:
    """As `look`, with the failed `attempts`, oldest first, and the `checkpoints`."""
    if found := await look(db, job_id):
        found["attempts"] = from_json(await db.fetchval(ATTEMPTS, job_id))
        found["checkpoints"] = [
            {"path": path, "state": state, "count": count}
            for path, state, count in await checkpoints.summary(db, job_id)
        ]
    return found


async def was_edited(db: Session, job_id: str, digest: bytes) -> bool:
    """Whether the job with this digest died, and an edited one has taken its place."""
    return bool(await db.fetchval(WAS_EDITED, job_id, digest))


async def is_anothers(db: Session, job_id: str, digest: bytes) -> bool:
    """Whether the id's receipt belongs to other work than that with this digest."""
    return bool(await db.fetchval(IS_ANOTHERS, job_id, digest))


async def cancel(db: Session, job_id: str) -> str:
    """Returns the job's state afterwards. `db` is in a transaction at read committed."""
    is_idle = await receipts.try_lock(db, job_id)
    receipt = await receipts.find(db, job_id)
    found = await look(db, job_id)
    if found and receipt and receipt.state != "pending":
        return str(found["state"])
    if not is_idle:
        return "running"
    await db.execute(CANCEL, job_id, found and found["package"])
    return "cancelled"
