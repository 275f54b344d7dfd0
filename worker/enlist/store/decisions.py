"""Decisions: a row that commits with home's transaction tells the other databases to commit."""

from typing import Any
from uuid import UUID

import asyncpg

from enlist.store.sessions import Session
from enlist.values import from_json, to_json

PROPOSE = "INSERT INTO enlist.decisions VALUES ($1, 'commit', $2, $3)"
# This waits for a home transaction that is still alive.
ABORT = """
    INSERT INTO enlist.decisions SELECT $1, 'abort'
    WHERE set_config('lock_timeout', '1s', true) IS NOT NULL ON CONFLICT DO NOTHING
"""
# A deletion that a crash undoes is only done again, so it need not wait for the disk.
DELETE = """
    DELETE FROM enlist.decisions
    WHERE id = $1 AND set_config('synchronous_commit', 'off', true) IS NOT NULL
"""
STANDING = """
    SELECT id, outcome, job_id, participants, created_at AS since FROM enlist.decisions
    WHERE created_at <= clock_timestamp() - make_interval(secs => $1)
      AND ($2::text IS NULL OR job_id = $2)
    ORDER BY created_at
"""


async def propose(db: Session, id: UUID, job_id: str, participants: dict[str, str]) -> None:
    await db.execute(PROPOSE, id, job_id, to_json(participants).decode())


async def stand(db: Session, id: UUID) -> tuple[str, dict[str, str]] | None:
    """Decide `abort` unless it is decided. None while home's transaction is still going on."""
    try:
        await db.execute(ABORT, id)
    except asyncpg.LockNotAvailableError:
        return None
    # A separate statement: the insert cannot see a row that committed while it waited.
    row = await db.fetchrow("SELECT outcome, participants FROM enlist.decisions WHERE id = $1", id)
    return (row[0], from_json(row[1])) if row else await stand(db, id)


async def delete(db: Session, id: UUID) -> None:
    await db.execute(DELETE, id)


async def standing(db: Session, age: float, job_id: str | None = None) -> list[dict[str, Any]]:
    rows = await db.fetch(STANDING, age, job_id)
    return [{**row, "participants": from_json(row["participants"])} for row in rows]
