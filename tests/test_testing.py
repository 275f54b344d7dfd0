"""`enlist.run`, the pytest fixture, and the examples in the docs that teach them."""

import re
import sys
from decimal import Decimal
from pathlib import Path
from unittest.mock import AsyncMock

import pytest

import enlist
from tests.manual import blocks, succeeds
from tests.project import eventually

ORDER = """
    parameters: {n: int}
    tasks:
      - {name: price, python: "pricing:look_up", with: {n: $n}, into: [price]}
      - name: books
        tasks:
          - {name: rate, sql: SELECT rate FROM missing, into: [rate]}
          - {name: write, sql: "INSERT INTO seen VALUES (:price * :rate)"}
      - {name: again, submit: order, with: {n: 0}}
      - {name: by sql, sql: "SELECT enlist.submit('other', id => 'by-sql')"}
      - {name: never, when: "false", reject: no}
    returns: [price]
"""


@pytest.fixture
async def shop(project):
    await project.db.execute("CREATE TABLE seen (n int)")
    project.write("order", ORDER)
    project.write("pricing.py", "def look_up(ctx, n):\n    raise OSError('no network')")
    return project


async def test_a_run_gives_result_outcomes_and_messages_that_no_worker_can_see(shop):
    look_up = AsyncMock(return_value=3)
    stubs = {"pricing:look_up": look_up, "books/rate": 2}
    ran = enlist.run("order", {"n": 1}, stubs=stubs, settings=shop.settings)
    assert (ran.result, look_up.await_args.kwargs) == ({"price": 3}, {"n": 1})
    assert (ran.tasks["books/write"], ran.tasks["never"]) == ("done", "skipped")
    assert [(m.package, m.parameters) for m in ran.messages] == [("order", {"n": 0}), ("other", {})]
    assert await shop.column("SELECT n FROM seen") == [6]
    assert await shop.db.fetchval("SELECT pg_relation_size('enlist.outbox')") == 0
    assert await shop.column("SELECT 1 FROM enlist.rehearsed") == []


async def test_a_stub_may_be_an_exception_class_and_the_failure_has_a_short_traceback(shop):
    with pytest.raises(enlist.JobFailed, match="ConnectionResetError") as raised:
        enlist.run("order", {"n": 1}, stubs={"price": ConnectionResetError}, settings=shop.settings)
    assert "TypeError" not in str(raised.value)
    assert [entry.path for entry in raised.traceback.filter(raised)] == [Path(__file__)]


async def test_a_stub_may_fail_or_replace_a_container_and_a_wrong_name_is_refused(shop):
    def run(**stubs):
        options = {"stubs": stubs, "check": False, "settings": shop.settings}
        return enlist.run_async("order", {"n": 1}, **options)

    ran = await run(price=lambda ctx, n: n, books=enlist.Reject("closed"))
    assert (ran.error, ran.failed_task, ran.tasks["price"]) == ("closed", "books", "rolled back")
    assert (await run()).error == "OSError: no network"
    with pytest.raises(enlist.InputError, match='Did you mean "price"'):
        await run(prise=1)


def examples(project, page):
    """Writes the blocks that name their file on their first line, and returns the others."""
    others = []
    for language, code in blocks(page):
        if named := re.match(r"# (\S+)\n", code):
            (project.folder / named[1]).write_text(code)
        else:
            others.append((language, code))
    return others


async def test_the_examples_of_submitting_run(project):
    others = examples(project, "python.md")
    await project.worker()
    runners = {
        "sql": project.db.execute,
        "python": lambda code: succeeds(project, sys.executable, "-c", code),
        "sh": lambda code: succeeds(project, "sh", "-ec", code),
        "json": lambda code: project.publish(code.encode()),
    }
    for language, code in others:
        await runners[language](code)
    balances = [Decimal("26.90"), Decimal("32.90"), 10]
    await eventually(lambda: project.column("SELECT balance FROM accounts ORDER BY id"), balances)


UNCHANGED = """
import sys

def test_nothing_heavy_is_imported_before_the_fixture_is_used():
    assert "enlist.pytest_plugin" in sys.modules and "asyncpg" not in sys.modules
"""
COPIES = """
import pytest

@pytest.mark.parametrize("turn", range(2))
def test_each_test_has_its_own_copy(enlist_test, turn):
    enlist_test.execute("CREATE TABLE far (n int)", connection="depot")
    assert enlist_test.run("both").result == {"rows": 1}
    assert enlist_test.fetch("TABLE far", connection="depot") == [(1,)]
"""


async def test_the_fixture_runs_the_docs_tests_on_a_private_server(project):
    examples(project, "python.md")
    (project.folder / "test_a_first.py").write_text(UNCHANGED)
    assert "3 passed" in await succeeds(project, sys.executable, "-m", "pytest", "-q")
    assert await project.db.fetchval("SELECT to_regclass('accounts')") is None


async def test_the_fixture_copies_a_test_database_for_each_test(project):
    await project.db.execute("CREATE TABLE near (n int)")
    await project.db.close()
    project.write(
        "both",
        """
        tasks:
          - {name: near, sql: INSERT INTO near VALUES (1)}
          - {name: far, connection: depot, sql: INSERT INTO far VALUES (1)}
          - {name: count, sql: SELECT count(*) FROM near, into: [rows]}
        returns: [rows]
        """,
    )
    (project.folder / "test_copies.py").write_text(COPIES)
    given = {"ENLIST_TEST_DATABASE_URL": project.env["ENLIST_DATABASE_URL"]}
    assert "2 passed" in await succeeds(project, sys.executable, "-m", "pytest", "-q", **given)


async def test_the_examples_of_triggers_run(project):
    assert examples(project, "triggers.md") == []
    await project.db.execute(
        "CREATE TABLE payments (at timestamptz, amount numeric, tenant text, is_closed bool)"
    )
    worker = await project.worker()
    body = b'{"payment": {"id": 1, "amount": 19.90}}'
    await (await project.channel()).basic_publish(body, routing_key="payments.received")
    await project.until("SELECT amount || ' ' || tenant FROM payments", "19.90 main")
    await worker.stop()

    await project.db.execute("UPDATE payments SET at = '2001-01-01'")
    await project.db.execute("UPDATE enlist.schedules SET last_tick = '2001-01-01'")
    await project.worker()
    await project.until("SELECT is_closed FROM payments")
