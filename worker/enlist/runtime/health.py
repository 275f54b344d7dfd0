"""A worker's liveness, readiness and Prometheus metrics."""

import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from itertools import accumulate

import anyio
import asyncpg
from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from enlist.errors import EnlistError
from enlist.runtime.http import listening
from enlist.runtime.tally import DURATION_BOUNDS
from enlist.runtime.worker import Worker
from enlist.transactions import recovery

log = logging.getLogger("enlist")

QUERY_SECONDS = 2
DOUBT_SECONDS = 5  # a younger one is most likely just committing

BACKLOG = """
    SELECT (SELECT count(*) FROM enlist.dead_letters WHERE state = 'open'),
           (SELECT greatest(extract(epoch FROM now() - min(due_at)), 0) FROM enlist.outbox)
"""


def _of_worker(worker: Worker) -> Iterator[Metric]:
    tally = worker.tally
    jobs = CounterMetricFamily("enlist_jobs", "Jobs by outcome.", labels=["package", "outcome"])
    # A series that first appears at 1 shows no increase, so an alert would miss that failure.
    for package in worker.runner.catalog:
        for outcome in ("done", "retried", "dead", "duplicate"):
            jobs.add_metric([package, outcome], tally.outcomes[package, outcome])
    # Producers choose the names of unknown packages, and each name would be a series for ever.
    for outcome in ("retried", "dead", "duplicate"):
        known = sum(tally.outcomes[package, outcome] for package in worker.runner.catalog)
        jobs.add_metric(["(unknown)", outcome], tally.total(outcome) - known)
    yield jobs
    durations = HistogramMetricFamily(
        "enlist_job_duration_seconds", "How long done jobs ran.", labels=["package"]
    )
    bounds = [*(str(float(bound)) for bound in DURATION_BOUNDS), "+Inf"]
    for package, counts in tally.buckets.items():
        buckets = list(zip(bounds, accumulate(counts), strict=True))
        durations.add_metric([package], buckets, tally.seconds[package])
    yield durations
    yield GaugeMetricFamily("enlist_jobs_running", "Jobs running now.", worker.running)
    yield GaugeMetricFamily("enlist_ready", "1 while it can take jobs.", worker.is_ready)


async def _of_databases(worker: Worker) -> AsyncIterator[Metric]:
    databases = worker.runner.databases
    async with databases.home.session() as db:
        dead, age = await db.fetchrow(BACKLOG)
    yield GaugeMetricFamily("enlist_dead_letters", "Neither replayed nor discarded.", dead)
    yield GaugeMetricFamily("enlist_outbox_age_seconds", "Of the oldest due row.", float(age))
    doubts = len(await recovery.in_doubt(databases, DOUBT_SECONDS))
    yield GaugeMetricFamily("enlist_transactions_in_doubt", "Over several databases.", doubts)


class _Snapshot(list[Metric]):
    def collect(self) -> list[Metric]:
        return self


@asynccontextmanager
async def serving(worker: Worker, address: str) -> AsyncIterator[None]:
    process = ProcessCollector(registry=CollectorRegistry())

    async def ready(_: web.Request) -> web.Response:
        if worker.is_ready:
            return web.Response(text="ready\n")
        return web.Response(status=503, text="starting, stopping, or waiting for a server\n")

    async def metrics(_: web.Request) -> web.Response:
        found = _Snapshot([*_of_worker(worker), *process.collect()])
        # In an outage these are left out, since a zero would say that all is well.
        with anyio.move_on_after(QUERY_SECONDS), suppress(EnlistError, asyncpg.PostgresError):
            async for metric in _of_databases(worker):
                found.append(metric)
        kind = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=generate_latest(found), headers=kind)

    app = web.Application()
    app.add_routes([web.get("/ready", ready), web.get("/metrics", metrics)])
    async with listening(app, address) as url:
        log.info("Serving /live, /ready and /metrics at %s", url)
        yield
