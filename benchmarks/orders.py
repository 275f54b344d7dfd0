"""How fast two worker processes clear a backlog of order jobs."""

from pathlib import Path

from yarl import URL

from benchmarks.contenders import ENLIST, ENLIST_VARIANTS, PEERS, Contender
from benchmarks.harness import Figure, compare
from benchmarks.run import Run
from benchmarks.workload import SKUS

PGBENCH = Contender("pgbench (the ceiling)")
CLIENTS = 10


def ceiling(run: Run, jobs: int) -> float:
    url, each = URL(run.database_url), jobs // CLIENTS
    run.execute(
        str(run.servers.postgres.bin / "pgbench"),
        *f"--no-vacuum --protocol=prepared --client={CLIENTS} --transactions={each}".split(),
        *f"--jobs=2 -D turn=0 -D clients={CLIENTS} -D skus={SKUS}".split(),
        f"--file={Path(__file__).with_suffix('.pgbench')}",
        str(url.with_password(None)),
        PGPASSWORD=url.password or "",
    )
    return run.rate(each * CLIENTS)


def measure(run: Run, jobs: int) -> list[float]:
    return [ceiling(run, jobs) if run.contender is PGBENCH else run.drain(jobs, workers=2)]


if __name__ == "__main__":
    contenders = ENLIST | ENLIST_VARIANTS | PEERS | {"pgbench": PGBENCH}
    compare(__doc__, contenders, measure, [Figure("jobs/s")], size=("jobs", 20_000))
