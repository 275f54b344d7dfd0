"""Checkpoints: receipts for parts of a job, each under its task's path."""

from collections.abc import Sequence

from enlist.store.sessions import Session


def claim(job_id: str, path: str) -> str:
    """The statement that claims a checkpoint, around two SQL expressions."""
    return (
        f"INSERT INTO enlist.checkpoints VALUES ({job_id}, {path}, 'done') ON CONFLICT DO NOTHING"
    )


SAVE = """
    INSERT INTO enlist.checkpoints VALUES ($1, $2, $3, $4)
    ON CONFLICT (job_id, path) DO UPDATE SET data = excluded.data
    WHERE checkpoints.state = 'done' AND excluded.state = 'done'
"""
# The path's own checkpoint, or else one below it. "0" follows "/", and names may sort between.
FIND = """
    (SELECT state, data FROM enlist.checkpoints WHERE job_id = $1 AND path = $2)
    UNION ALL
    (SELECT 'entered', NULL FROM enlist.checkpoints
     WHERE job_id = $1 AND path > $2 || '/' AND path < $2 || '0' ORDER BY path LIMIT 1)
    LIMIT 1
"""
SUMMARY = """
    SELECT regexp_replace(path, '/#[0-9]*', '', 'g') AS path, state, count(*)
    FROM enlist.checkpoints WHERE job_id = $1 GROUP BY 1, 2 ORDER BY 1, 2
"""
FORGET = """
    DELETE FROM enlist.checkpoints WHERE job_id = ANY($1) AND (state = 'failed' OR NOT $2)
"""


async def find(db: Session, job_id: str, path: str) -> tuple[str, str | None] | None:
    row = await db.fetchrow(FIND, job_id, path)
    return (row[0], row[1]) if row else None


async def save(db: Session, job_id: str, rows: Sequence[tuple[str, str, str | None]]) -> None:
    """Each row is a path, a state and its data."""
    await db.executemany(SAVE, [(job_id, *row) for row in rows])


async def delete(db: Session, job_id: str, path: str) -> None:
    await db.execute("DELETE FROM enlist.checkpoints WHERE job_id = $1 AND path = $2", job_id, path)


async def summary(db: Session, job_id: str) -> list[tuple[str, str, int]]:
    """Path, state and count, with a loop's turns counted under one path."""
    return [tuple(row) for row in await db.fetch(SUMMARY, job_id)]


async def forget(db: Session, job_ids: list[str], *, only_failures: bool) -> None:
    """`--resume` forgets only the failures, to try them again; `--from-start` forgets all."""
    await db.execute(FORGET, job_ids, only_failures)
