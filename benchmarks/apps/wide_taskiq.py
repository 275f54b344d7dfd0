from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from taskiq import Context, SimpleRetryMiddleware, TaskiqDepends

from benchmarks.apps import shared, wide
from benchmarks.apps.wide import SCENARIO
from benchmarks.apps.with_taskiq import broker, orders
from benchmarks.scenarios import FAIL
from benchmarks.workload import Row

# Without this it acknowledges a job that has failed.
broker.add_middlewares(SimpleRetryMiddleware(default_retry_label=True))


async def plain(package: str, row: Row) -> None:
    await wide.run(orders.pool, package, dict(row))
    for follow_up in wide.FOLLOW_UPS[package]:
        await job.kiq(follow_up, row)


async def counting(package: str, row: Row, context: Annotated[Context, TaskiqDepends()]) -> None:
    """Apart from `plain`, because injecting the context takes time."""
    await plain(package, row | {"attempt": int(context.message.labels.get("_retries", 0)) + 1})


fails = any(FAIL in tasks for tasks in SCENARIO.packages.values())
job = broker.task(wide.run_blocking if SCENARIO.is_blocking else counting if fails else plain)


@asynccontextmanager
async def producer() -> AsyncIterator[shared.Submit]:
    await broker.startup()
    yield shared.in_tasks(lambda row: job.kiq(SCENARIO.package_for(row), row | SCENARIO.values))
    await broker.shutdown()
