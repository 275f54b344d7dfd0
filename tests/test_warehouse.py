"""The nightly load: all tables or none, and a restart that redoes only what failed."""

import re
import shlex
import shutil
from decimal import Decimal
from pathlib import Path

import pytest

from tests.file_servers import Site, http_server
from tests.project import REPOSITORY

DOCS = (REPOSITORY / "docs/data-tasks.md").read_text()
TABLES = ("customers", "products", "stores", "sales")
DAY = {"day": "2026-03-25"}


@pytest.fixture
async def site(project, monkeypatch):
    shutil.copytree(REPOSITORY / "definitions/warehouse", project.definitions / "warehouse")
    monkeypatch.chdir(project.folder)
    with http_server(site := Site(project.definitions / "warehouse/exports")) as url:
        monkeypatch.setenv("EXPORTS_URL", url)
        assert not (await project.run("warehouse_setup")).attempt.failure
        yield site


async def counts(project, tables=TABLES):
    return [await project.db.fetchval(f"SELECT count(*) FROM warehouse.{t}") for t in tables]


def outcomes(report):
    def leaves(node):
        if not node["tasks"]:
            yield node["name"], node["outcome"]
        for child in node["tasks"]:
            yield from leaves(child)

    return dict(leaves(report.attempt.tree()))


async def test_the_documented_commands_fill_the_warehouse(project, site):
    commands = re.findall(r"^enlist (run .*)", DOCS, re.MULTILINE)
    outputs = [(await project.enlist(*shlex.split(command))).out for command in commands]
    assert 'Result: {"sales":4}' in outputs[-1]
    assert not (await project.run("warehouse_nightly", DAY)).attempt.failure  # a day may repeat
    assert await counts(project) == [3, 3, 2, 4]
    revenue = await project.column("SELECT revenue FROM warehouse.revenue_by_store ORDER BY 1")
    assert revenue == [Decimal("253.00"), Decimal("4344.50")]
    assert set(await project.column("SELECT value FROM warehouse.sales_rejects")) == {"two"}


async def test_the_documented_tasks_run(project, site, monkeypatch):
    monkeypatch.setenv("EXPORTS_TOKEN", "token")
    project.env["ENLIST_CONNECTION_SHOP"] = project.env["ENLIST_DATABASE_URL"]
    await project.db.execute("""
        CREATE TABLE branches AS SELECT 9 AS id, 'Kiosk' AS name, date '2026-03-25' AS opened_on
    """)
    tasks = "".join(re.findall(r"```yaml\n(.*?)```", DOCS, re.DOTALL))
    project.write("docs", f"parameters: {{day: date}}\ntasks:\n{tasks}")
    assert not (await project.run("docs", DAY)).attempt.failure
    assert await counts(project) == [0, 3, 1, 0]


@pytest.mark.parametrize("failing", ["customers", "sales"])
async def test_when_one_of_four_parallel_loads_fails_all_are_empty(project, site, failing):
    await project.db.execute(f"ALTER TABLE warehouse.{failing} ADD extra int NOT NULL")
    report = await project.run("warehouse_nightly", DAY, id="night")
    assert report.attempt.failure.task == f"star/load/{failing}"
    assert await counts(project) == [0, 0, 0, 0]

    await project.db.execute(f"ALTER TABLE warehouse.{failing} DROP extra")
    assert (await project.run("warehouse_nightly", DAY, id="night")).result == {"sales": 4}
    assert await counts(project) == [3, 3, 2, 4]
    assert len(site.asked) == 4


async def test_a_broken_download_says_how_to_mend_it_and_that_way_works(project, site):
    source = site.folder / DAY["day"] / "products.csv"
    whole = source.read_bytes()
    source.write_bytes(whole + b'"never closed')
    for _ in ("downloaded", "resumed"):
        error = (await project.run("warehouse_nightly", DAY, id="night")).attempt.failure.error
        assert "mend it at its source and delete this copy" in error
    assert "queues no retry" in (await project.enlist("job", "night")).out

    source.write_bytes(whole)
    Path(re.search("this copy, (.*) on ", error)[1]).unlink()
    assert (await project.run("warehouse_nightly", DAY, id="night")).result == {"sales": 4}


async def test_with_a_transaction_for_each_table_a_restart_reloads_only_the_failed_one(project):
    tasks = [
        f"- {{name: {name}, load: {project.folder}/{name}, table: {name}, transaction: required}}"
        for name in "abc"
    ]
    project.write("each", "\n".join(["transaction: not_supported\nparallel: true\ntasks:", *tasks]))
    for name, cell in zip("abc", "1x3", strict=True):
        await project.db.execute(f"CREATE TABLE {name} (v int)")
        (project.folder / name).write_text(f"v\n{cell}\n")
    everything = "TABLE a UNION ALL TABLE b UNION ALL TABLE c"
    assert 'line 2, column "v"' in (await project.run("each", id="1")).attempt.failure.error
    assert await project.column(everything) == [1, 3]

    (project.folder / "b").write_text("v\n2\n")
    report = await project.run("each", id="1")
    assert outcomes(report) == {"a": "resumed", "b": "done", "c": "resumed"}
    assert await project.column(everything) == [1, 2, 3]


async def test_a_restart_repeats_only_the_aggregation_that_failed(project, site):
    sums = ("revenue_by_store", "units_by_product")
    await project.db.execute("ALTER TABLE warehouse.units_by_product ADD extra int NOT NULL")
    report = await project.run("warehouse_nightly", DAY, id="night")
    assert report.attempt.failure.task == "sums/by_product"
    assert await counts(project, sums) == [2, 0]

    await project.db.execute("ALTER TABLE warehouse.units_by_product DROP extra")
    report = await project.run("warehouse_nightly", DAY, id="night")
    assert {k: v for k, v in outcomes(report).items() if v != "resumed"} == {"by_product": "done"}
    assert await counts(project, sums) == [2, 3]
