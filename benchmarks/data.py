"""`load` and `copy` through `enlist run`, beside psql on the same rows."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import _print, at_least
from enlist.local.postgres import Postgres

COLUMNS = "id bigint, customer int, name text, amount numeric(12, 2), day date, at timestamp"
FILL = """
    TRUNCATE sales;
    INSERT INTO sales SELECT n, n * 7919 % 100000, 'Customer ' || n * 7919 % 100000,
        n * 104729 % 10000000 / 100.0, at::date, at
    FROM generate_series(1::bigint, {rows}) n,
        LATERAL (SELECT timestamp '2020-01-01' + n * 15485863 % 200000000 * interval '1 s' AS at) t
"""
# As a German spreadsheet saves it: 1.234,50 and 25.03.2026.
REWRITTEN = (
    "SELECT id, customer, name, translate(to_char(amount, 'FM999,990.00'), ',.', '.,') AS amount, "
    "to_char(day, 'DD.MM.YYYY') AS day, to_char(at, 'DD.MM.YYYY HH24:MI:SS') AS at FROM sales"
)
CHECKSUM = "SELECT count(*), sum(hashtext(sales::text)) FROM sales"
PSQL_LOAD = r'psql -X "$ENLIST_DATABASE_URL" -c "\copy sales FROM clean.csv CSV HEADER"'
PSQL_PIPE = (
    'psql -X "$ENLIST_CONNECTION_SOURCE" -c "COPY sales TO STDOUT" | '
    'psql -X "$ENLIST_DATABASE_URL" -c "COPY sales FROM STDIN"'
)
# A title, Enlist's task, and psql's command for the same rows.
CASES = [
    ("load, a clean file", "load: clean.csv", PSQL_LOAD),
    ("load, cells to rewrite", "load: rewritten.csv", PSQL_LOAD),
    ("copy", "copy: TABLE sales, from: source", PSQL_PIPE),
]


class Bench:
    def __init__(self, folder: Path, postgres: Postgres) -> None:
        self.folder, self.home, self.source = folder, postgres.url, postgres.url_for("source")
        self.environment = {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), str(postgres.bin)]),
            "ENLIST_DATABASE_URL": self.home,
            "ENLIST_CONNECTION_SOURCE": self.source,
            "ENLIST_DEFINITIONS": str(folder),
        }
        self.sql(self.home, "CREATE DATABASE source")
        for url in (self.home, self.source):
            self.sql(url, f"CREATE TABLE sales ({COLUMNS}) WITH (autovacuum_enabled = off)")
        self.run("enlist", "migrate")

    def run(self, *command: str) -> tuple[str, float, float]:
        """A command's output, its seconds and its peak memory in MB."""
        started = time.perf_counter()
        with subprocess.Popen(
            command, cwd=self.folder, env=self.environment, stdout=subprocess.PIPE, text=True
        ) as process:
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{command[0]} failed:\n{output}")
        megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
        return output, time.perf_counter() - started, megabytes

    def sql(self, url: str, *statements: str) -> str:
        return self.run("psql", "-XAtq", "-vON_ERROR_STOP=1", url, *(f"-c{s}" for s in statements))[
            0
        ]

    def prepare(self, rows: int) -> None:
        self.sql(
            self.source,
            FILL.format(rows=rows),
            "VACUUM FREEZE sales",
            r"\copy sales TO clean.csv CSV HEADER",
            rf"\copy ({REWRITTEN}) TO rewritten.csv CSV HEADER DELIMITER ';'",
        )
        self.checksum = self.sql(self.source, CHECKSUM)

    def fill(self, *command: str) -> tuple[str, float, float]:
        self.sql(self.home, "TRUNCATE sales", "CHECKPOINT")
        measured = self.run(*command)
        if self.sql(self.home, CHECKSUM) != self.checksum:
            sys.exit(f"{command} left other rows than the source has.")
        return measured

    def measure(self, task: str, psql: str) -> tuple[float, float, float, float]:
        """Seconds for psql, for the job and for the whole command; and the command's memory."""
        (self.folder / "move.yaml").write_text(f"tasks: [{{{task}, table: sales}}]")
        _, beside, _ = self.fill("/bin/sh", "-c", psql)
        output, seconds, megabytes = self.fill("enlist", "run", "move", "--json")
        return beside, json.loads(output)["tree"]["seconds"], seconds, megabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=at_least(1000), nargs="+", default=[10**6, 10**7])
    parser.add_argument("--rounds", type=at_least(1), default=3, help="default 3")
    options, table = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        (work := Path(folder, "work")).mkdir()
        postgres = Postgres(Path(folder, "postgres"))
        postgres.start()
        try:
            bench = Bench(work, postgres)
            for rows in options.rows:
                bench.prepare(rows)
                for title, task, psql in CASES:
                    rounds = [bench.measure(task, psql) for _ in range(options.rounds)]
                    beside, job, command, _ = map(statistics.median, zip(*rounds, strict=True))
                    table.append(
                        {
                            "": title,
                            "rows": f"{rows:,}",
                            "psql, rows/s": f"{rows / beside:,.0f}",
                            "the job, rows/s": f"{rows / job:,.0f}",
                            "the job / psql": f"{beside / job:.2f}x",
                            "with start-up / psql": f"{beside / command:.2f}x",
                            "peak MB": f"{max(each[3] for each in rounds):.0f}",
                        }
                    )
            version = bench.sql(bench.home, "SHOW server_version").strip()
        finally:
            postgres.crash()
    _print({heading: [row[heading] for row in table] for heading in table[0]})
    print(f"Median of {options.rounds}; {os.cpu_count()} cores, PostgreSQL {version}")


if __name__ == "__main__":
    main()
