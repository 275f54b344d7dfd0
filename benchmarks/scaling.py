"""Jobs that wait 50 ms, on eight workers beside one. --jobs counts for each worker."""

from benchmarks.contenders import enlist
from benchmarks.harness import Figure, compare
from benchmarks.run import Run

ONE = enlist("1 worker", "order_waiting", "--concurrency 4")
EIGHT = enlist("8 workers", "order_waiting", "--concurrency 4")


def measure(run: Run, jobs: int) -> list[float]:
    workers = 8 if run.contender is EIGHT else 1
    return [run.drain(jobs * workers, workers)]


if __name__ == "__main__":
    contenders, beside = {"one": ONE, "eight": EIGHT}, ("1 worker", ["one"])
    compare(__doc__, contenders, measure, [Figure("jobs/s")], size=("jobs", 1_000), beside=beside)
