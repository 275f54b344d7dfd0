"""Whether delayed jobs or old receipts slow a worker down, or make it grow.

There are 5 delayed jobs or 50 receipts for each of --jobs: by default 100,000 or 1,000,000.
"""

import time

import psutil
import psycopg

from benchmarks.contenders import enlist
from benchmarks.harness import Figure, compare
from benchmarks.run import Run

DELAYED = """
    SELECT count(enlist.submit('order_read_committed', jsonb_build_object('order_id', -n),
                               delay => '1 day'))
    FROM generate_series(1, 5 * %(jobs)s) AS n
"""
RECEIPTS = """
    INSERT INTO enlist.receipts (job_id, state, digest, package, changed_at)
    SELECT id, 'done', uuid_send(id), 'old', now() - %(age)s::interval + n * interval '10 ms'
    FROM (SELECT n, gen_random_uuid() AS id FROM generate_series(1, 50 * %(jobs)s) AS n) AS old
"""
# Pruning counts back from here.
SEEN_EMPTY = "INSERT INTO enlist.queues VALUES ('orders', now())"
OLD = "SELECT count(*) FROM enlist.receipts WHERE package = 'old'"

# Each case's title, and what fills its tables.
CASES = {
    "empty": ("Empty tables", "SELECT", ""),
    "delayed": ("Delayed jobs", DELAYED, ""),
    "receipts": ("Receipts", RECEIPTS, "1 day"),
    "pruning": ("Receipts, while pruning", RECEIPTS, "30 days"),
}
CONTENDERS = {name: enlist(case[0], "order_read_committed") for name, case in CASES.items()}


def measure(run: Run, jobs: int) -> list[float]:
    [name] = [name for name, contender in CONTENDERS.items() if contender is run.contender]
    _, fill, age = CASES[name]
    with psycopg.connect(run.database_url, autocommit=True) as db:
        db.execute(fill, {"jobs": jobs, "age": age})
        for statement in (SEEN_EMPTY, "VACUUM ANALYZE", "CHECKPOINT"):
            db.execute(statement)
        [(before,)] = db.execute(OLD)
        run.submit(jobs)
        with run.workers(1) as [worker]:
            since = time.time()
            run.wait_for(jobs)
            memory = psutil.Process(worker.pid).memory_info().rss
        [(left,)] = db.execute(OLD)
    is_as_meant = 0 < left < before if name == "pruning" else left == before
    run.require(is_as_meant, f"{left:,} of {before:,} old receipts were left at the end")
    return [run.rate(jobs, since), memory / 1e6, before - left]


if __name__ == "__main__":
    figures = [
        Figure("jobs/s"),
        Figure("resident MB", best=min),
        Figure("receipts pruned", best=None),
    ]
    compare(
        __doc__, CONTENDERS, measure, figures, size=("jobs", 20_000), beside=("empty", ["empty"])
    )
