"""Receipts: the row that lets a job take effect once, and the failed attempts before it."""

from dataclasses import dataclass
from typing import Any
from uuid import UUID

from enlist.job import Job
from enlist.store.sessions import UNLOCK, Session
from enlist.values import to_json

KEPT_ATTEMPTS = 1000


def claim_new(job_id: str, digest: str, package: str) -> str:
    """The statement that claims a job never seen before, around three SQL expressions.

    It also frees the last job's advisory locks, at less cost than a statement for that alone.
    """
    return f"""
        INSERT INTO enlist.receipts (job_id, state, digest, package)
        SELECT {job_id}, 'done', {digest}, {package}
        WHERE {UNLOCK} IS NOT NULL AND pg_try_advisory_xact_lock(enlist.job_lock({job_id}))
        ON CONFLICT DO NOTHING"""


def store_result(job_id: str, result: str) -> str:
    # An UPDATE would read the table, and unrelated serializable jobs would then conflict.
    return f"""
        INSERT INTO enlist.receipts (job_id, state, result) VALUES ({job_id}, 'done', {result})
        ON CONFLICT (job_id) DO UPDATE SET result = excluded.result"""


CLAIM_PENDING = """
    INSERT INTO enlist.receipts AS r (job_id, state, digest, package) VALUES ($1, 'done', $2, $3)
    ON CONFLICT (job_id) DO UPDATE SET state = 'done', started_by = NULL, changed_at = now()
    WHERE r.state = 'pending' AND r.digest = excluded.digest
"""
STORE_RESULT = store_result("$1", "$2::text::jsonb")

# A start recorded by another worker, and never ended, is a death.
OPEN = """
    INSERT INTO enlist.receipts AS r (job_id, state, digest, package)
    VALUES ($1, 'pending', $2, $3)
    ON CONFLICT (job_id) DO UPDATE SET deaths = r.deaths + 1, started_by = NULL
    WHERE r.state = 'pending' AND r.started_by <> $4
"""
# A copy is early only by a margin, since the broker times the delay by its own clock.
FIND = """
    SELECT state, digest, attempts, deaths,
           CASE WHEN now() < changed_at + make_interval(secs => 0.9 * retry_delay)
                THEN retry_delay END,
           EXISTS (SELECT FROM enlist.checkpoints WHERE job_id = $1),
           EXISTS (SELECT FROM enlist.decisions WHERE job_id = $1)
    FROM enlist.receipts WHERE job_id = $1
"""
MARK_START = "UPDATE enlist.receipts SET started_by = $2 WHERE job_id = $1 AND state = 'pending'"
RECORD_ATTEMPT = f"""
    WITH receipt AS (
        INSERT INTO enlist.receipts AS r (job_id, state, digest, package, attempts)
        VALUES ($1, 'pending', $2, $3, 1)
        ON CONFLICT (job_id) DO UPDATE
        SET attempts = r.attempts + 1, deaths = 0, started_by = NULL, retry_delay = NULL,
            changed_at = now()
        WHERE r.state = 'pending' AND r.digest = excluded.digest
        RETURNING attempts
    ), forgotten AS (
        DELETE FROM enlist.attempts
        WHERE job_id = $1 AND number = (SELECT attempts FROM receipt) - {KEPT_ATTEMPTS})
    INSERT INTO enlist.attempts
    SELECT $1, attempts, $4::text::jsonb || jsonb_build_object('attempt', attempts, 'at', now())
    FROM receipt
    ON CONFLICT (job_id, number) DO UPDATE SET details = excluded.details RETURNING number
"""
COUNT_ATTEMPTS = (
    "SELECT count(*) FROM enlist.attempts WHERE job_id = $1 AND details->>'reason' = $2"
)
ADOPT = (
    "UPDATE enlist.receipts SET digest = $2, package = $3 WHERE job_id = $1 AND state = 'pending'"
)
TRY_LOCK = "SELECT pg_try_advisory_xact_lock(enlist.job_lock($1))"


@dataclass(slots=True)
class Receipt:
    state: str
    digest: bytes | None
    attempts: int
    deaths: int
    unspent_delay: float | None  # the delay before its next attempt, while that has not passed
    has_checkpoints: bool
    has_decision: bool

    def is_for(self, job: Job) -> bool:
        return self.digest is None or self.digest == job.digest


async def find(db: Session, job_id: str) -> Receipt | None:
    row = await db.fetchrow(FIND, job_id)
    return Receipt(*row) if row else None


async def open_receipt(db: Session, job: Job, worker: UUID) -> Receipt:
    """The job's receipt, made `pending` if it had none. The caller holds the job's lock."""
    while True:
        await db.execute(OPEN, job.id, job.digest, job.package, worker)
        if receipt := await find(db, job.id):  # an old one may have been pruned just now
            return receipt


async def claim_pending(db: Session, job: Job) -> bool:
    return bool(await db.execute(CLAIM_PENDING, job.id, job.digest, job.package) == "INSERT 0 1")


async def save_result(db: Session, job_id: str, result: str) -> None:
    await db.execute(STORE_RESULT, job_id, result)


async def mark_start(db: Session, job_id: str, worker: UUID | None) -> None:
    await db.execute(MARK_START, job_id, worker)


async def record_attempt(db: Session, job: Job, details: dict[str, Any]) -> int | None:
    """Count a failed attempt. Returns its number, or None if the job is no longer pending."""
    number: int | None = await db.fetchval(
        RECORD_ATTEMPT, job.id, job.digest, job.package, to_json(details).decode()
    )
    return number


async def note_delay(db: Session, job_id: str, delay: float) -> None:
    await db.execute("UPDATE enlist.receipts SET retry_delay = $2 WHERE job_id = $1", job_id, delay)


async def count_attempts(db: Session, job_id: str, reason: str) -> int:
    return int(await db.fetchval(COUNT_ATTEMPTS, job_id, reason))


async def try_lock(db: Session, job_id: str) -> bool:
    """Take the job's lock until the transaction ends. False means that it is running."""
    return bool(await db.fetchval(TRY_LOCK, job_id))


async def package_of(db: Session, job_id: str) -> str | None:
    package: str | None = await db.fetchval(
        "SELECT package FROM enlist.receipts WHERE job_id = $1", job_id
    )
    return package


async def adopt(db: Session, job: Job) -> None:
    """Give a pending receipt to this job, whose parameters have been mended."""
    await db.execute(ADOPT, job.id, job.digest, job.package)


async def result_of(db: Session, job_id: str) -> str | None:
    result: str | None = await db.fetchval(
        "SELECT result FROM enlist.receipts WHERE job_id = $1", job_id
    )
    return result
