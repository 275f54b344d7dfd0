"""The running scenario, and its tasks as a peer runs them: prepared, in one transaction."""

import os
import re
from collections.abc import Iterator
from decimal import Decimal
from functools import cache
from typing import Any

from benchmarks.apps import shared
from benchmarks.scenarios import CONDITIONS, SCENARIOS
from benchmarks.workload import Row

SCENARIO = SCENARIOS[os.environ["BENCHMARK_SCENARIO"]]
FOLLOW_UPS = {
    name: [task["submit"] for task in tasks if "submit" in task]
    for name, tasks in SCENARIO.packages.items()
}


@cache
def _numbered(sql: str) -> tuple[str, list[str]]:
    names = re.findall(r":(\w+)", sql)
    return re.sub(r":(\w+)", lambda found: f"${names.index(found[1]) + 1}", sql), names


def _statements(package: str, values: Row) -> Iterator[tuple[str, list[Any], list[str]]]:
    """Lazily, so that a condition sees what the caller has added to `values`."""
    values["amount"] = Decimal(values["amount"])
    for task in SCENARIO.packages[package]:
        if "sql" in task and ("when" not in task or CONDITIONS[task["when"]](values)):
            sql, names = _numbered(task["sql"])
            yield sql, [values[name] for name in names], task.get("into", [])


def run_blocking(package: str, values: Row) -> None:
    cursor = shared.held_cursor()
    with cursor.connection.transaction():
        for sql, arguments, into in _statements(package, values):
            cursor.execute(sql, arguments)
            if into:
                values.update(zip(into, cursor.fetchone(), strict=True))


async def run(pool: Any, package: str, values: Row) -> None:
    async with pool.acquire() as db, db.transaction():
        for sql, arguments, into in _statements(package, values):
            if into:
                values.update(zip(into, await db.fetchrow(sql, *arguments), strict=True))
            else:
                await db.execute(sql, *arguments)
