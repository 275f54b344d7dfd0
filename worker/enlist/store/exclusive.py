"""Which job holds each exclusive package. It lets go once it is decided everywhere."""

from enlist.job import Job
from enlist.store.sessions import Session

HOLDER = """
    SELECT job_id FROM enlist.exclusive e JOIN enlist.receipts r USING (job_id)
    WHERE e.package = $1 AND job_id <> $2
      AND (r.state = 'pending' OR EXISTS (SELECT FROM enlist.decisions WHERE job_id = e.job_id))
      AND CASE WHEN while_running THEN NOT pg_try_advisory_xact_lock(enlist.job_lock(job_id))
               ELSE true END
"""
TAKE = """
    INSERT INTO enlist.exclusive VALUES ($1, $2, $3)
    ON CONFLICT (package) DO UPDATE SET job_id = $2, while_running = $3
"""


async def take(db: Session, job: Job, *, while_running: bool) -> str:
    """Returns the id of the job that holds the package now."""
    await db.execute("SELECT pg_advisory_xact_lock(7308899, hashtext($1))", job.package)
    if holder := await db.fetchval(HOLDER, job.package, job.id):
        return str(holder)
    await db.execute(TAKE, job.package, job.id, while_running)
    return job.id
