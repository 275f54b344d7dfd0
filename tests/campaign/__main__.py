"""The long form: `uv run python -m tests.campaign --jobs 1000000 --faults 500`."""

import shutil
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import click
import uvloop

from enlist.local.postgres import Postgres
from enlist.local.rabbitmq import RabbitMQ
from tests.campaign.stage import Stage

# Little to replay after a crash, so that the time goes to jobs and not to recovery.
POSTGRES = {"max_wal_size": "128MB"}
RABBITMQ = {"raft.wal_max_size_bytes": str(16 * 2**20)}


@contextmanager
def own_servers(folder, nodes=1):
    """Two PostgreSQL servers, and a list of RabbitMQ nodes."""
    with ExitStack() as stack:
        brokers = [RabbitMQ(folder / "rabbitmq-1", RABBITMQ)]
        for n in range(2, nodes + 1):
            brokers.append(RabbitMQ(folder / f"rabbitmq-{n}", RABBITMQ, join=brokers[0]))
        databases = [Postgres(folder / name, POSTGRES) for name in ("home", "other")]
        for server in (*databases, *brokers):
            stack.callback(server.crash)
        brokers[0].launch()
        for server in (*databases, *brokers):
            server.start()
        yield *databases, brokers


def report(stage, findings, seconds):
    print(f"\n{stage.jobs:,} jobs, follow-ups included, in {seconds:.0f} s. Transfers:")
    for kind, count in stage.submitted.most_common():
        print(f"{count:>10,}  {kind}")
    print(f"\n{stage.inflicted.total()} faults:")
    for name, count in stage.inflicted.most_common():
        print(f"{count:>10,}  {name}")
    print("\nThe surviving worker:\n   until s   median MiB   median connections   most")
    for period in stage.gauge.periods(10):
        print("{:>10.0f} {:>12.1f} {:>20.0f} {:>6}".format(*period))
    print("\nThe audit:")
    for name, cases in findings.items():
        print(f"{len(cases):>10,}  {name}", *cases[:3], sep="  ")


@click.command()
@click.option("--jobs", default=50_000, show_default=True, help="Follow-ups included.")
@click.option("--faults", default=25, show_default=True)
@click.option("--seed", default=1, show_default=True)
@click.option("--cluster", is_flag=True, help="Three RabbitMQ nodes; the queue's leader is killed.")
def main(jobs, faults, seed, cluster):
    """Try to lose or repeat a job. Exits 1, and keeps its folder, if the audit finds anything."""
    folder = Path(tempfile.mkdtemp(prefix="enlist-campaign-"))
    print(f"Servers and logs are in {folder}.", flush=True)

    async def campaign(stage):
        await stage.prepare()
        return await stage.run(seed, jobs, faults)

    with own_servers(folder, 3 if cluster else 1) as servers:
        stage, started = Stage(folder, *servers, partial(print, flush=True)), time.monotonic()
        findings = uvloop.run(campaign(stage))
        report(stage, findings, time.monotonic() - started)
    if any(findings.values()):
        sys.exit(1)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
