"""Listing, browsing, exporting and replaying with very many dead letters."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.request import urlopen

import psutil
import psycopg

from benchmarks.harness import at_least
from enlist.job import Job, encode
from enlist.local.servers import private_servers

ENLIST = [sys.executable, "-m", "enlist"]
PACKAGE = """
retry: {attempts: 7, delays: [0s]}
parameters: {order_id: int, sku: int, amount: decimal}
tasks:
  - {name: price, sql: "SELECT :amount * 2"}
  - {name: reserve, sql: "SELECT :sku"}
  - {name: ship, sql: "SELECT :order_id / 0"}
"""
# Copies of one real letter, with its seven attempts, in twenty groups.
MULTIPLY = """
    INSERT INTO enlist.dead_letters (job_id, digest, package, task, reason, error, cause, group_id,
                                     routing_key, body, properties, attempts)
    SELECT j.id, j.digest, package, task, reason, error, cause, 'group' || j.n % 20,
           routing_key, j.body, properties, attempts
    FROM enlist.dead_letters, jobs j ORDER BY j.n;
    INSERT INTO enlist.receipts (job_id, state, digest, package, attempts)
    SELECT id, 'dead', digest, 'order', 7 FROM jobs
"""
PAGES = [
    "/",
    "/dead",
    "/dead?search=order-77",
    "/dead?since=1h&package=order",
    "/dead/letters",
    "/dead/letters?group=group3",
    "/dead/letters?search=absent",
    "/dead/2",
    "/job?id=order-7",
    "/packages?name=order",
]


def command(line: str) -> tuple[float, float]:
    """Its seconds and its peak memory in MiB."""
    started, peak = time.monotonic(), 0
    process = psutil.Popen([*ENLIST, *line.split()], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.01)
    if process.returncode:
        sys.exit(f"enlist {line} failed")
    return time.monotonic() - started, peak / 2**20


def fill(db: psycopg.Connection, count: int) -> None:
    for line in ("migrate", "submit order order_id=0 sku=7 amount=1", "worker --burst"):
        command(line)
    db.execute("CREATE TEMP TABLE jobs (n int, id text, digest bytea, body bytea)")
    with db.cursor().copy("COPY jobs FROM STDIN") as copy:
        for n in range(1, count):
            job = Job(f"order-{n}", "order", {"order_id": n, "sku": 7, "amount": "19.90"})
            copy.write_row((n, job.id, job.digest, encode(job.id, job.package, job.parameters)))
    db.execute(MULTIPLY)
    db.execute("VACUUM ANALYZE")  # as autovacuum would have by the morning


def browse() -> None:
    with subprocess.Popen([*ENLIST, "console", "--http", ":0"], stdout=subprocess.PIPE) as console:
        try:
            url = re.search(r"http\S+", console.stdout.readline().decode())[0]
            for page in PAGES:
                started = time.monotonic()
                urlopen(url + page).read()
                print(f"{page:<45}{time.monotonic() - started:7.2f} s")
        finally:
            console.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--letters", type=at_least(100), default=100_000, help="default 100000")
    count = parser.parse_args().letters
    with (
        private_servers() as servers,
        tempfile.TemporaryDirectory() as folder,
        psycopg.connect(servers.postgres.url, autocommit=True) as db,
    ):
        Path(folder, "order.yaml").write_text(PACKAGE)
        os.environ.update(
            ENLIST_DATABASE_URL=servers.postgres.url,
            ENLIST_BROKER_URL=servers.rabbitmq.url,
            ENLIST_DEFINITIONS=folder,
        )
        fill(db, count)
        browse()
        # One group beside all twenty shows whether memory grows with the number of letters.
        for line, letters in [
            ("dead list", 0),
            ("dead export --group group3", count // 20),
            ("dead export", count),
            ("dead replay --group group3", count // 20),
            ("dead replay --all", count - count // 20),
        ]:
            seconds, memory = command(line)
            rate = f"{letters / seconds:9,.0f} a second" if letters else ""
            print(f"enlist {line:<38}{seconds:7.2f} s{memory:6.0f} MiB{rate}")
        [(sent,)] = db.execute("SELECT count(DISTINCT message_id) FROM enlist.outbox")
        if sent != count:
            sys.exit(f"{count:,} letters were replayed, and {sent:,} jobs are in the outbox")


if __name__ == "__main__":
    main()
