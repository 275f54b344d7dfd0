"""One job that loops: its time, and its process's peak memory. --turns is the longer loop's."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psycopg

from benchmarks.contenders import Contender
from benchmarks.harness import Figure, compare
from benchmarks.run import Run

# With no transaction around the loop, each turn commits with a checkpoint.
PACKAGE = """
transaction: {option}
parameters: {{turns: int}}
variables: {{turn: {{type: int, default: 0}}}}
tasks:
  - name: loop
    while: ":turn < :turns"
    tasks:
      - name: insert
        sql: INSERT INTO turns VALUES (:turn) RETURNING turn + 1
        into: turn
"""
CONTENDERS = {
    f"{name}-{length}": Contender(
        f"{title}, {length} loop",
        set_up="enlist migrate",
        environment={"OPTION": option, "SHARE": share},
    )
    for name, title, option in (
        ("plain", "One transaction", "required"),
        ("checkpoints", "A checkpoint each turn", "supported"),
    )
    for length, share in (("short", "10"), ("long", "1"))
}


def measure(run: Run, longest: int) -> list[float]:
    keys = run.contender.environment
    turns = longest // int(keys["SHARE"])
    with tempfile.TemporaryDirectory() as folder, psycopg.connect(run.database_url) as db:
        Path(folder, "loop.yaml").write_text(PACKAGE.format(option=keys["OPTION"]))
        db.execute("CREATE TABLE turns (turn bigint)")
        db.commit()
        command = [sys.executable, "-m", "enlist", "run", "loop", f"turns={turns}", "--json"]
        command += ["--definitions", folder, "--database-url", run.database_url]
        with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=folder) as process:
            assert process.stdout
            report = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        [counts] = db.execute("SELECT count(*), count(DISTINCT turn) FROM turns")
    run.require(status == 0 and set(counts) == {turns}, f"{turns} turns left {counts}: {report!r}")
    seconds = json.loads(report)["tree"]["seconds"]
    return [turns, seconds, seconds / turns * 1e6, usage.ru_maxrss / 1024]


if __name__ == "__main__":
    figures = [
        Figure("turns", best=None),
        Figure("seconds", ",.2f", None),
        Figure("µs a turn", best=None),
        Figure("peak MiB", ".1f", None),
    ]
    compare(__doc__, CONTENDERS, measure, figures, size=("turns", 100_000))
