"""The rows that workers keep about themselves and their queues, and pruning."""

from dataclasses import astuple, dataclass
from uuid import UUID

from enlist.store.sessions import Session

PRUNE_ROWS = 2000
GONE_AFTER_SECONDS = 30

BEAT = """
    INSERT INTO enlist.workers VALUES ($1, $2, $3, $4, $5, $6)
    ON CONFLICT (id) DO UPDATE SET running = $5, procedures = $6, seen_at = now()
"""
ADD_ACTIVITY = """
    INSERT INTO enlist.activity AS a VALUES (date_trunc('minute', now()), $1, $2)
    ON CONFLICT (minute) DO UPDATE SET done = a.done + $1, failed = a.failed + $2
"""
ADD_QUEUES = "INSERT INTO enlist.queues SELECT unnest($1::text[]) ORDER BY 1 ON CONFLICT DO NOTHING"
SEEN_EMPTY = "UPDATE enlist.queues SET seen_empty_at = now() WHERE name = ANY($1)"

# A copy of a job may wait in a queue since before that was last seen empty, in the outbox, or,
# if the job ever failed, in a retry queue for up to a day.
PRUNE = f"""
    WITH horizon AS MATERIALIZED (
        SELECT min(seen_empty_at) - make_interval(secs => $1) AS at FROM enlist.queues
    ), pruned AS (
        DELETE FROM enlist.receipts WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM enlist.receipts r
            WHERE state IN ('done', 'cancelled') AND changed_at < (SELECT at FROM horizon)
              AND (attempts = 0 OR changed_at < (SELECT at FROM horizon) - interval '1 day')
              AND NOT EXISTS (SELECT FROM enlist.outbox WHERE message_id = r.job_id OFFSET 0)
              AND NOT EXISTS (SELECT FROM enlist.decisions WHERE job_id = r.job_id)
            ORDER BY changed_at LIMIT {PRUNE_ROWS} FOR UPDATE SKIP LOCKED))
        RETURNING job_id
    ), checkpoints AS (
        DELETE FROM enlist.checkpoints WHERE job_id = ANY (ARRAY(SELECT job_id FROM pruned))
    ), attempts AS (
        DELETE FROM enlist.attempts WHERE job_id = ANY (ARRAY(SELECT job_id FROM pruned)))
    SELECT count(*) FROM pruned
"""
TIDY = """
    DELETE FROM enlist.workers WHERE seen_at < now() - interval '1 hour';
    DELETE FROM enlist.activity WHERE minute < now() - interval '7 days'
"""
UNUSED_PROCEDURES = """
    SELECT oid::regprocedure::text FROM pg_proc
    WHERE pronamespace = 'enlist'::regnamespace AND starts_with(proname, 'batch_')
      AND pg_has_role(proowner, 'USAGE')
      AND NOT EXISTS (SELECT FROM enlist.workers WHERE proname = ANY(procedures))
"""


@dataclass
class Heartbeat:
    id: UUID
    name: str
    queues: list[str]
    concurrency: int
    running: int
    procedures: list[str]


async def beat(db: Session, heartbeat: Heartbeat, done: int, failed: int) -> None:
    await db.execute(BEAT, *astuple(heartbeat))
    if done or failed:
        await db.execute(ADD_ACTIVITY, done, failed)


async def leave(db: Session, worker: UUID) -> None:
    await db.execute("DELETE FROM enlist.workers WHERE id = $1", worker)


async def known_queues(db: Session, own: list[str]) -> list[str]:
    """Every queue that this home's workers have consumed, `own` included."""
    await db.execute(ADD_QUEUES, own)
    return [row[0] for row in await db.fetch("SELECT name FROM enlist.queues ORDER BY name")]


async def record_queues(db: Session, empty: list[str], deleted: list[str]) -> None:
    await db.execute(SEEN_EMPTY, empty)
    await db.execute("DELETE FROM enlist.queues WHERE name = ANY($1)", deleted)


async def prune(db: Session, keep_seconds: float) -> bool:
    """Delete a batch of old receipts. True if more may be left."""
    return bool(await db.fetchval(PRUNE, keep_seconds) == PRUNE_ROWS)


async def tidy(db: Session) -> None:
    await db.execute(TIDY)
    for (procedure,) in await db.fetch(UNUSED_PROCEDURES):
        await db.execute(f"DROP PROCEDURE IF EXISTS {procedure}")
