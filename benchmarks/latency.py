"""The time from the call that submits a job to its commit, at 100 jobs a second."""

import statistics

from benchmarks.contenders import ENLIST, PEERS
from benchmarks.harness import Figure, compare
from benchmarks.run import Run
from benchmarks.workload import warm_up


def measure(run: Run, jobs: int) -> list[float]:
    with run.workers(2):
        submitted = run.submit(jobs, rate=100)
        run.wait_for(jobs)
    pairs = zip(submitted, run.commit_times(jobs), strict=True)
    delays = [1000 * (committed - began) for began, committed in pairs][warm_up(jobs) :]
    return [statistics.median(delays), statistics.quantiles(delays, n=100, method="inclusive")[-1]]


if __name__ == "__main__":
    figures = [Figure("median ms", ".2f", min), Figure("p99 ms", ".2f", min)]
    compare(__doc__, ENLIST | PEERS, measure, figures, size=("jobs", 2_000))
