"""How fast one process submits jobs, each confirmed by the broker."""

from benchmarks.contenders import ENLIST, PEERS
from benchmarks.harness import Figure, compare
from benchmarks.run import Run
from benchmarks.workload import warm_up


def require_queued(run: Run, jobs: int) -> None:
    queued, _ = run.queue()
    run.require(queued == jobs, f"{jobs} jobs should be queued, but {queued} are")


def measure(run: Run, jobs: int) -> list[float]:
    began, confirmed = run.submit(jobs)
    require_queued(run, jobs)
    return [(jobs - warm_up(jobs)) / (confirmed - began)]


if __name__ == "__main__":
    compare(__doc__, ENLIST | PEERS, measure, [Figure("jobs/s")], size=("jobs", 20_000))
