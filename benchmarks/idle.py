"""What a worker costs while it waits, after it has run some jobs."""

import time

from benchmarks.contenders import ENLIST, PEERS
from benchmarks.harness import Figure, compare
from benchmarks.run import Run

JOBS = 200


def measure(run: Run, seconds: int) -> list[float]:
    with run.workers(1):
        run.submit(JOBS)
        run.wait_for(JOBS)
        family = run.processes
        before = sum(sum(each.cpu_times()[:2]) for each in family)
        time.sleep(seconds)
        used = sum(sum(each.cpu_times()[:2]) for each in family) - before
        # The largest process only: a peer's supervisor could serve many workers.
        memory = max(each.memory_info().rss for each in family)
    run.commit_times(JOBS)
    return [memory / 1e6, 100 * used / seconds]


if __name__ == "__main__":
    figures = [Figure("resident MB", best=None), Figure("% of a core", ".2f", best=None)]
    compare(__doc__, ENLIST | PEERS, measure, figures, size=("seconds", 20))
