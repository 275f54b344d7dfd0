"""Every feature on two workers, beside Dramatiq and Taskiq where they can do the same.

A scenario runs a fixed share of --jobs. `backlog` runs 100 times as many, by default 500,000,
and only when --only names it.
"""

import argparse
import itertools
import json
import math
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import psycopg
from yarl import URL

from benchmarks import publishing
from benchmarks.contenders import CONNECTIONS, PEERS, enlist
from benchmarks.harness import Figure, _print, at_least, in_turn, stage
from benchmarks.run import NAME, ROOT, Run, TooShort, fresh_run
from benchmarks.scenarios import PARAMETERS, SCENARIOS, SCHEMA, Scenario
from benchmarks.workload import warm_up
from enlist.local.process import Process, free_port, is_listening
from enlist.local.servers import Servers

WORKERS = 2
FEWEST_JOBS = 30
CONTENDERS = {
    "enlist": enlist("Enlist", "order"),
    "dramatiq": PEERS["dramatiq"],
    "taskiq": replace(
        PEERS["taskiq"], worker=f"{PEERS['taskiq'].worker} --max-threadpool-threads {CONNECTIONS}"
    ),
}
JOBS, SUBMITS, MEMORY = Figure("jobs/s"), Figure("submits/s"), Figure("peak MB", best=min)


def rate(run: Run, jobs: int) -> dict[Figure, float]:
    return {JOBS: run.drain(jobs, WORKERS)}


def memory(run: Run, jobs: int) -> dict[Figure, float]:
    return rate(run, jobs) | {MEMORY: run.peak_memory / 1e6}


def together(run: Run, jobs: int) -> dict[Figure, float]:
    return {SUBMITS: publishing.measure(run, jobs)[0]}


def _one_by_one(run: Run, jobs: int) -> dict[Figure, float]:
    times = run.submit(jobs, rate=sys.maxsize)[warm_up(jobs) :]
    return {SUBMITS: (len(times) - 1) / (times[-1] - times[0])}


def singly(run: Run, jobs: int) -> dict[Figure, float]:
    figures = _one_by_one(run, jobs)
    publishing.require_queued(run, jobs)
    return figures


def outbox(run: Run, jobs: int) -> dict[Figure, float]:
    figures = _one_by_one(run, jobs)
    publishing.require_queued(run, 0)  # only a worker relays them
    return figures | {JOBS: run.clear(jobs, WORKERS)}


def commands(run: Run, _: int) -> dict[Figure, float]:
    figures, said = {}, ""
    for command in ("run order_250 order_id=1 sku=1 amount=19.90", "check"):
        began = time.perf_counter()
        said = run.execute("enlist", *command.split())
        figures[Figure(f"enlist {command.split()[0]}, s", ".2f", min)] = time.perf_counter() - began
    run.require("500 packages, no mistakes" in said, f"check ended with: {said[-200:]}")
    run.commit_times(1)
    return figures


MEASURES = {each.__name__: each for each in (rate, memory, together, singly, outbox, commands)}


@contextmanager
def surroundings(servers: Servers, scenario: Scenario) -> Iterator[dict[str, str]]:
    """What the scenario needs beside the two servers, as the variables that point to it."""
    variables, postgres = dict(scenario.environment), servers.postgres
    with ExitStack() as stack:
        if not scenario.is_blocking:  # that package is with the other Python ones
            variables["ENLIST_DEFINITIONS"] = folder = stack.enter_context(TemporaryDirectory())
            parameters = PARAMETERS | ({"note": "text"} if "note" in scenario.values else {})
            for name, tasks in scenario.packages.items():
                package = {"isolation": scenario.isolation, "parameters": parameters}
                Path(folder, f"{name}.yaml").write_text(json.dumps(package | {"tasks": tasks}))
        if scenario.is_distant:
            port = free_port()
            command = [sys.executable, "-m", "benchmarks.distance", str(port), str(postgres.port)]
            proxy = Process(command, None, cwd=ROOT)
            stack.callback(proxy.end)
            proxy.wait_until(lambda: is_listening(port))
            variables["ENLIST_DATABASE_URL"] = str(URL(postgres.url_for(NAME)).with_port(port))
        if scenario.has_second_database:
            admin = stack.enter_context(psycopg.connect(postgres.url, autocommit=True))
            admin.execute("CREATE DATABASE fulfilment")
            stack.callback(admin.execute, "DROP DATABASE fulfilment WITH (FORCE)")
            variables["ENLIST_CONNECTION_FULFILMENT"] = postgres.url_for("fulfilment")
        yield variables


def measure(servers: Servers, name: str, who: str, size: int) -> dict[Figure, float]:
    scenario, contender = SCENARIOS[name], CONTENDERS[who]
    jobs = max(FEWEST_JOBS, round(size * scenario.share))
    figures = None
    with surroundings(servers, scenario) as variables:
        contender = replace(
            contender,
            title=f"{name}, {who}",
            app=f"benchmarks.apps.wide_{who}",
            environment=contender.environment | variables | {"BENCHMARK_SCENARIO": name},
        )
        with fresh_run(servers, contender) as run, suppress(TooShort):
            url = variables.get("ENLIST_CONNECTION_FULFILMENT", run.database_url)
            with psycopg.connect(url, autocommit=True) as db:
                db.execute(SCHEMA)
                figures = MEASURES[scenario.measure](run, jobs)
                [(holds,)] = db.execute(scenario.check.format(jobs=jobs))
            run.require(holds, f"after {jobs} jobs this is false: {scenario.check}")
    if figures is None:
        print(f"{name}, {who}: {jobs} jobs were too few to time; doubling them", file=sys.stderr)
    return figures or measure(servers, name, who, 2 * size)


def table(results: dict[tuple[str, Figure], dict[str, list[float]]]) -> dict[str, list[str]]:
    columns = defaultdict(list)
    for (name, figure), rounds in results.items():
        medians = {who: statistics.median(values) for who, values in rounds.items()}
        columns[""].append(f"{SCENARIOS[name].title}: {figure.heading}")
        for who, contender in CONTENDERS.items():
            columns[contender.title].append(
                format(medians[who], figure.format) if who in medians else ""
            )
        ours, ratio, beside = medians.pop("enlist", math.nan), "", SCENARIOS[name].beside
        if other := results.get((beside, figure)):
            ratio = f"{ours / statistics.median(other['enlist']):.2f}x {beside}"
        elif medians and figure.best:
            ratio = f"{ours / figure.best(list(medians.values())):.2f}x"
        columns["Enlist / best peer"].append(ratio)
    return columns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=at_least(100), default=5_000, help="default 5000")
    parser.add_argument("--rounds", type=at_least(1), default=1, help="default 1")
    usual = [name for name, scenario in SCENARIOS.items() if scenario.is_default]
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=usual)
    parser.add_argument("--no-peers", action="store_true", help="measure Enlist alone")
    options = parser.parse_args()
    results: dict[tuple[str, Figure], dict[str, list[float]]] = {}
    with stage() as (servers, setting):
        try:
            for turn, name in itertools.product(range(options.rounds), options.only):
                peers = () if options.no_peers else SCENARIOS[name].peers
                for who in in_turn(("enlist", *peers), turn):
                    for figure, value in measure(servers, name, who, options.jobs).items():
                        results.setdefault((name, figure), {}).setdefault(who, []).append(value)
                        shown = f"{value:{figure.format}} {figure.heading}"
                        print(f"{name}, {who}: {shown}", file=sys.stderr)
        finally:  # a late failure must not cost the figures before it
            _print(table(results))
    print(f"--jobs {options.jobs}, median of {options.rounds}; {setting}")


if __name__ == "__main__":
    main()
