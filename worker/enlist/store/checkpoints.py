"""Checkpoints: receipts for parts of a job, each under its task's path."""

from collections.abc import Sequence

from enlist.store.sessions import Session


def claim(job_id: str, path: str) -> str:
    """The statement that claims a checkpoint, around two SQL expressions."""
    return (
        f"INSERT INTO enlist.checkpoints VALUES ({job_id}, {path}, 'done') ON CONFLICT DO NOTHING"
    )


SAVE = """
    INSERT INTO enlist.checkpoints AS c
    SELECT $1, * FROM unnest($2::text[], $3::text[], $4::text[])
    ON CONFLICT (job_id, path)
    DO UPDATE SET data = CASE c.state WHEN 'done' THEN excluded.data ELSE c.data END
    WHERE c.state = excluded.state AND (c.state <> 'list' OR c.data = excluded.data)
"""
# The path's own checkpoint, or else one below it. "0" follows "/", and names may sort between.
FIND = """
    (SELECT state, data, EXISTS (SELECT FROM enlist.decisions WHERE job_id = $1)
     FROM enlist.checkpoints WHERE job_id = $1 AND path = $2)
    UNION ALL
    (SELECT 'entered', NULL, false FROM enlist.checkpoints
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


async def find(db: Session, job_id: str, path: str) -> tuple[str, str | None, bool] | None:
    """Its state, its data, and whether another database has yet to follow a commit of the job."""
    row = await db.fetchrow(FIND, job_id, path)
    return (row[0], row[1], row[2]) if row else None


async def save(db: Session, job_id: str, rows: Sequence[tuple[str, str, str | None]]) -> bool:
    """Each row is a path, a state and its data. False if another run has saved otherwise."""
    tag = await db.execute(SAVE, job_id, *zip(*rows, strict=True))
    return bool(tag == f"INSERT 0 {len(rows)}")


async def delete(db: Session, job_id: str, path: str) -> None:
    await db.execute("DELETE FROM enlist.checkpoints WHERE job_id = $1 AND path = $2", job_id, path)


async def summary(db: Session, job_id: str) -> list[tuple[str, str, int]]:
    """Path, state and count, with a loop's turns counted under one path."""
    return [tuple(row) for row in await db.fetch(SUMMARY, job_id)]


async def forget(db: Session, job_ids: list[str], *, only_failures: bool) -> None:
    """`--resume` forgets only the failures, to try them again; `--from-start` forgets all."""
    await db.execute(FORGET, job_ids, only_failures)
