"""Counts for the status command and the console."""

from typing import Any

from enlist.store.sessions import Session
from enlist.store.upkeep import GONE_AFTER_SECONDS

# RabbitMQ cannot list the retry queues over AMQP, so retries are counted from their receipts.
# What `enlist run` leaves pending waits for a person, not in a queue.
QUEUES = """
    SELECT name, sum(retrying)::bigint FROM (
        SELECT name, 0 AS retrying FROM enlist.queues
        UNION ALL SELECT queue, 0 FROM enlist.routes
        UNION ALL SELECT $1, 0
        UNION ALL SELECT coalesce(queue, $1), count(*)
        FROM enlist.receipts r LEFT JOIN enlist.routes USING (package)
        JOIN enlist.attempts a ON a.job_id = r.job_id AND a.number = r.attempts
        WHERE state = 'pending' AND attempts > 0 AND details ->> 'worker' <> 'enlist run' GROUP BY 1
    ) known GROUP BY 1 ORDER BY 1
"""
WORKERS = f"""
    SELECT name, queues, running, concurrency, started_at, seen_at FROM enlist.workers
    WHERE seen_at > now() - interval '{GONE_AFTER_SECONDS} seconds' ORDER BY name
"""
OUTBOX = """
    SELECT count(*) FILTER (WHERE due_at <= now()) AS due,
           count(*) FILTER (WHERE due_at > now()) AS delayed,
           min(due_at) FILTER (WHERE due_at <= now()) AS oldest_due_at
    FROM enlist.outbox
"""
OPEN_LETTERS = "SELECT count(*) FROM enlist.dead_letters WHERE state = 'open'"
ACTIVITY = """
    SELECT start, coalesce(sum(done), 0)::bigint AS done, coalesce(sum(failed), 0)::bigint AS failed
    FROM make_interval(mins => $1) AS step, date_bin(step, now(), 'epoch') AS last,
         generate_series(last - step * ($2::int - 1), last, step) AS start
    LEFT JOIN enlist.activity ON minute >= start AND minute < start + make_interval(mins => $1)
    GROUP BY 1 ORDER BY 1
"""


async def counts(db: Session, default_queue: str) -> dict[str, Any]:
    return {
        "queues": [
            {"name": name, "ready": None, "retrying": retrying, "consumers": None}
            for name, retrying in await db.fetch(QUEUES, default_queue)
        ],
        "workers": [dict(row) for row in await db.fetch(WORKERS)],
        "outbox": dict(await db.fetchrow(OUTBOX)),
        "dead_letters": await db.fetchval(OPEN_LETTERS),
    }


async def activity(db: Session, minutes: int, steps: int) -> list[dict[str, Any]]:
    """Jobs done and attempts failed in each of the last steps of so many minutes."""
    return [dict(row) for row in await db.fetch(ACTIVITY, minutes, steps)]
