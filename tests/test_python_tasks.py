"""Python tasks and `@enlist.package`, written as users write them."""

import textwrap
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import pytest

import enlist

PRELUDE = """
import asyncio, contextlib, functools, io, sys, threading, time
from datetime import date, datetime
from decimal import Decimal
from uuid import UUID
import asyncpg
import enlist
"""


@pytest.fixture
async def shop(project):
    await project.db.execute("CREATE TABLE seen (n int UNIQUE)")
    return project


def define(shop, source, is_async=True):
    """Without `is_async`, the same source as a plain `def` would have it."""
    source = textwrap.dedent(source)
    if not is_async:
        source = source.replace("async ", "").replace("await ", "")
    shop.write("jobs.py", PRELUDE + source)


def run(shop, package="job", parameters=None, **options):
    return enlist.run_async(package, parameters, settings=shop.settings, **options)


async def seen(shop):
    return await shop.column("SELECT n FROM seen ORDER BY n")


both_forms = pytest.mark.parametrize("is_async", [True, False], ids=["async def", "def"])


@both_forms
async def test_a_task_has_savepoints_cursors_statements_and_copy(shop, is_async):
    source = """
        @enlist.package
        async def job(ctx: enlist.Context):
            db = ctx.db
            await db.executemany("INSERT INTO seen VALUES ($1)", args=((n,) for n in (1, 2)))
            async with db.transaction():
                await db.execute("INSERT INTO seen VALUES (3)")
                with contextlib.suppress(asyncpg.UniqueViolationError):
                    async with db.transaction():
                        await ctx.submit("undone")
                        await db.execute("INSERT INTO seen VALUES (99), (1)")
            copied = await db.copy_records_to_table(table_name="seen", records=iter([(4,), (5,)]))
            await db.copy_to_table("seen", source=io.BytesIO(b"6\\n"))
            statement = await db.prepare("SELECT n FROM seen WHERE n > $1 ORDER BY n")
            cursor = await db.cursor("SELECT n FROM seen ORDER BY n")
            await cursor.forward(2)
            output = io.BytesIO()
            await db.copy_from_query("SELECT max(n) FROM seen", output=output)
            return {
                "copied": copied,
                "third": await cursor.fetchrow(),
                "all": [row["n"] async for row in db.cursor("TABLE seen ORDER BY n", prefetch=4)],
                "prepared": [await statement.fetchval(4), [n async for n, in statement.cursor(5)]],
                "many": await db.fetchmany("SELECT $1::int AS n", [(7,), (8,)]),
                "out": output.getvalue().decode(),
            }
    """
    define(shop, source, is_async)
    ran = await run(shop)
    assert ran.result == {
        "copied": "COPY 2",
        "third": {"n": 3},
        "all": [1, 2, 3, 4, 5, 6],
        "prepared": [5, [6]],
        "many": [{"n": 7}, {"n": 8}],
        "out": "6\n",
    }
    assert (await seen(shop), ran.messages) == ([1, 2, 3, 4, 5, 6], [])


@both_forms
async def test_messages_and_other_databases_share_the_tasks_fate(shop, new_database, is_async):
    shop.env["ENLIST_CONNECTION_OTHER"] = await new_database()
    source = """
        @enlist.package
        async def job(ctx, divisor: int):
            other = await ctx.connection("other")
            await other.execute("CREATE TABLE made_once ()")
            await ctx.submit("next", {"amount": Decimal("19.90")}, id="next-1", delay="1h")
            await ctx.publish("events", "order.placed", {"n": 1})
            return 1 // divisor
    """
    define(shop, source, is_async)
    failed = await run(shop, parameters={"divisor": 0}, check=False)
    assert (failed.error.split(":")[0], failed.messages) == ("ZeroDivisionError", [])
    job, event = (await run(shop, parameters={"divisor": 1})).messages
    assert (job.id, job.package, job.parameters) == ("next-1", "next", {"amount": Decimal("19.90")})
    assert (event.exchange, event.routing_key, event.body) == ("events", "order.placed", {"n": 1})
    with pytest.raises(enlist.JobFailed, match='"made_once" already exists'):
        await run(shop, parameters={"divisor": 1})


async def test_annotations_are_the_parameters(shop):
    source = """
        @enlist.package(isolation="read_committed")
        def job(ctx, a: Decimal, b: date, c: datetime, d: UUID, e: list[int], f: dict,
                g: str | None, h: float = 0.5, *, i: bool = True):
            level = ctx.db.fetchval("SHOW transaction_isolation")
            return [repr((a, b, c, d, e, f, g, h, i)), level]
    """
    define(shop, source)
    typed = Decimal("1.10"), date(2026, 3, 1), datetime(2026, 3, 1, tzinfo=UTC), UUID(int=1)
    given = dict(zip("abcdefg", [*map(str, typed), ["1"], {"k": []}, None], strict=True))
    expected = repr((*typed, [1], {"k": []}, None, 0.5, True))
    assert (await run(shop, parameters=given)).result == [expected, "read committed"]


async def test_into_and_returns_take_values_tuples_dicts_and_rows(shop):
    source = """
        def threaded(function):
            @functools.wraps(function)
            async def wrapper(*args, **options):
                return await asyncio.to_thread(function, *args, **options)
            return wrapper

        @threaded
        def one(ctx, price: Decimal): return price * 2
        async def pair(ctx): return 1, "two"
        async def row(ctx): return await ctx.db.fetchrow("SELECT 4 AS e, 3 AS d")

        @enlist.package(returns=["low", "high"])
        def named(ctx): return {"high": 2, "low": 1}
    """
    define(shop, source)
    shop.write(
        "job",
        """
        tasks:
          - {name: one, python: "jobs:one", with: {price: 19.90}, into: [a]}
          - {name: pair, python: "jobs:pair", into: [b, c]}
          - {name: row, python: "jobs:row", into: [d, e]}
          - {name: sum, set: {total: ":a + :b + :d"}}
        returns: [c, e, total]
        """,
    )
    assert (await run(shop)).result == {"c": "two", "e": 4, "total": Decimal("43.80")}
    assert (await run(shop, "named")).result == {"low": 1, "high": 2}
    with pytest.raises(enlist.JobFailed, match='"into" needs a tuple or a dict of b, c, not 7'):
        await run(shop, stubs={"pair": 7})


SWALLOWED = "with contextlib.suppress(Exception): "
MISDEEDS = [
    (SWALLOWED + 'await db.execute("COMMIT")', "may not use COMMIT"),
    ('await db.execute("SELECT 1; /* x */ end; BEGIN")', "may not use END"),
    ('await db.fetch("ROLLBACK AND CHAIN")', "may not use ROLLBACK"),
    ("await db.prepare(\"PREPARE TRANSACTION 'mine'\")", "may not use PREPARE"),
    ('await db.executemany("COMMIT", [()])', "may not use COMMIT"),
    ('await db.cursor("COMMIT")', "may not use COMMIT"),
    ('await db.execute("DO $$ BEGIN COMMIT; END $$")', "invalid transaction termination"),
    ("await db.commit()", "Enlist owns the connection"),
    ("await db.close()", "Enlist owns the connection"),
    (SWALLOWED + 'await db.execute("SELECT 1 / 0")', "division by zero. A task caught"),
    (SWALLOWED + 'await db.copy_records_to_table("seen", records=[(1,)])', "duplicate key"),
    (SWALLOWED + 'await db.execute("SELECT pg_sleep(60)", timeout=0.5)', "abort"),
    ("sys.exit(0)", "SystemExit"),
    ("raise KeyboardInterrupt", "KeyboardInterrupt"),
    ("raise asyncio.CancelledError", "CancelledError"),
    ("return (n for n in range(3))", "generator, which never ran"),
    ("return object()", "cannot be written as JSON"),
]


@both_forms
async def test_a_task_that_commits_or_swallows_an_error_commits_nothing(shop, is_async):
    source = "".join(
        f"@enlist.package\nasync def job{n}(ctx):\n    db = ctx.db\n"
        f"    await db.execute('INSERT INTO seen VALUES (1)')\n"
        f"    await ctx.submit('x')\n    {line}\n"
        for n, (line, _) in enumerate(MISDEEDS)
    )
    define(shop, source, is_async)
    for n, (line, complaint) in enumerate(MISDEEDS):
        ran = await run(shop, f"job{n}", check=False)
        assert complaint in (ran.error or ""), line
        assert (await seen(shop), ran.messages) == ([], []), line


async def test_a_plain_def_may_feed_copy_from_a_generator_that_queries(shop):
    source = """
        @enlist.package
        def job(ctx):
            cursor = ctx.db.cursor("SELECT generate_series(1, 10001)", prefetch=999)
            rows = ((row[0],) for row in cursor)
            return ctx.db.copy_records_to_table("seen", records=rows)
    """
    define(shop, source)
    assert (await run(shop)).result == "COPY 10001"


async def test_a_failure_shows_the_users_own_traceback(shop):
    define(shop, "@enlist.package\ndef job(ctx):\n    return {}['sku']")
    with pytest.raises(enlist.JobFailed, match="KeyError: 'sku'") as raised:
        await run(shop)
    assert "return {}['sku']" in raised.value.__notes__[0]
    assert "in_thread" not in raised.value.__notes__[0]


async def test_reject_retry_and_the_idempotency_key_on_a_worker(shop):
    source = """
        keys = []

        @enlist.package(retry={"attempts": 3, "delays": ["1h"]})
        def flaky(ctx):
            keys.append(ctx.idempotency_key)
            ctx.db.execute("INSERT INTO seen VALUES ($1)", ctx.attempt + 10 * int(ctx.job_id))
            if ctx.attempt < 3:
                raise enlist.Retry(after="100ms")
            return keys[-3:]

        @enlist.package
        async def refused(ctx):
            await ctx.db.execute("INSERT INTO seen VALUES (0)")
            raise enlist.Reject("no such customer")
    """
    define(shop, source)
    await shop.worker()
    async with enlist.AsyncClient(settings=shop.settings) as client:
        first, second = [await (await client.submit("flaky", id=n)).result(60) for n in (1, 2)]
        refused = await client.submit("refused")
        with pytest.raises(enlist.JobFailed, match="no such customer"):
            await refused.result(60)
        found = await refused.status()
    assert (len({*first}), len({*second}), len({*first, *second})) == (1, 1, 2)
    assert (found["reason"], len(found["attempts"])) == ("rejected", 1)
    assert await seen(shop) == [13, 23]


async def test_misbehaving_code_harms_no_other_job(shop):
    source = """
        culprit = enlist.package(retry={"attempts": 1})
        slow = enlist.package(timeout="500ms", retry={"attempts": 1})
        go, outcomes, kept = threading.Event(), [], []

        @enlist.package
        async def changes_the_session(ctx):
            await ctx.db.execute('''
                CREATE TEMP TABLE seen (n int); SET search_path = nowhere; SET timezone = 'Japan';
                SELECT pg_advisory_lock(5); DEALLOCATE ALL; SET ROLE pg_monitor''')
            kept.append(ctx.db)

        @culprit
        def exits(ctx):
            sys.exit(3)

        @culprit
        async def exits_in_a_subtask(ctx):
            async def helper():
                sys.exit(3)
            async with asyncio.TaskGroup() as group:
                group.create_task(asyncio.wait_for(helper(), 60))

        @slow
        async def never_returns(ctx):
            while not go.is_set():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.sleep(0.05)

        @slow
        def outlives_its_timeout(ctx):
            ctx.db.execute("INSERT INTO seen VALUES (-1)")
            open("outliving", "w").close()
            go.wait()
            try:
                outcomes.append(ctx.db.execute("INSERT INTO seen VALUES (-2)"))
            except enlist.EnlistError as error:
                outcomes.append(str(error))

        @culprit
        async def leaves_a_query_running(ctx):
            kept.append(asyncio.create_task(ctx.db.execute("SELECT pg_sleep(60)")))
            await asyncio.sleep(0.05)

        @culprit
        def calls_back_on_the_loop(ctx):
            ctx.db.fetchmany("SELECT $1::int", ((ctx.db.fetchval("SELECT 1"),) for _ in "x"))

        @enlist.package
        async def innocent(ctx):
            await ctx.db.execute("INSERT INTO seen VALUES (1)")
            go.set()
            while not outcomes:
                await asyncio.sleep(0.01)
            try:
                await kept[0].execute("INSERT INTO seen VALUES (-3)")
            except enlist.EnlistError as error:
                outcomes.append(str(error))
            state = "SELECT current_user, current_setting('timezone'), pg_try_advisory_lock(5)"
            return [ctx.attempt, *await ctx.db.fetchrow(state), *outcomes]
    """
    define(shop, source)
    worker = await shop.worker("--concurrency", "1")
    complaints = {
        "exits": "SystemExit",
        "exits_in_a_subtask": "SystemExit",
        "never_returns": "timed out",
        "leaves_a_query_running": "still running",
        "calls_back_on_the_loop": "callback",
    }
    async with enlist.AsyncClient(settings=shop.settings) as client:
        await (await client.submit("changes_the_session")).result(60)
        for package, complaint in complaints.items():
            with pytest.raises(enlist.JobFailed, match=complaint):
                await (await client.submit(package)).result(60)
        while not (shop.folder / "outliving").exists():  # a busy machine may time out sooner
            with pytest.raises(enlist.JobFailed, match="timed out"):
                await (await client.submit("outlives_its_timeout")).result(60)
        result = await (await client.submit("innocent")).result(60)
    ended = "The task has ended, so its context no longer works."
    assert result == [1, "postgres", "UTC", True, ended, ended]
    assert await seen(shop) == [1]
    assert await worker.stop() == 0


async def test_a_savepoint_never_undoes_the_work_of_a_branch_beside_it(shop):
    source = """
        @enlist.package
        async def job(ctx, takes_turns: bool):
            turn = asyncio.Lock() if takes_turns else contextlib.nullcontext()

            async def pay(n):
                with contextlib.suppress(Exception):
                    async with turn, ctx.db.transaction():
                        insert = "INSERT INTO seen VALUES ($1)"
                        await asyncio.gather(*(ctx.db.execute(insert, m) for m in (n, -n)))
                        assert n != 3

            await asyncio.gather(*map(pay, (1, 2, 3)))
    """
    define(shop, source)
    with pytest.raises(enlist.JobFailed, match="beside an open"):
        await run(shop, parameters={"takes_turns": False})
    assert await seen(shop) == []
    await run(shop, parameters={"takes_turns": True})
    assert await seen(shop) == [-2, -1, 1, 2]


async def test_a_resumed_job_sees_the_same_python_values_as_its_first_attempt(shop):
    source = """
        from datetime import timedelta
        from zoneinfo import ZoneInfo

        def make(ctx):
            at = datetime(2027, 2, 1, tzinfo=ZoneInfo("Europe/Berlin"))
            bill = {"amount": Decimal(100), "due": at.date(), "ratio": 0.5, "id": UUID(int=1)}
            return at, [bill, {"odd": ("list", {1: timedelta(1)}), "naive": datetime(2027, 1, 1)}]

        async def look(ctx, at, bills):
            await ctx.db.execute("INSERT INTO views VALUES ($1)", repr([at.date(), bills]))
            if ctx.attempt == 1:
                raise ValueError(repr([at.date(), bills]))
    """
    define(shop, source)
    await shop.db.execute("CREATE TABLE views (seen text)")
    package = """
        transaction: supported
        tasks:
          - {name: make, python: "jobs:make", into: [at, bills]}
          - {name: look, python: "jobs:look", with: {at: $at, bills: $bills}}
    """
    shop.write("job", package)
    first = await run(shop, id="bills", check=False)
    assert (await run(shop, id="bills")).tasks["make"] == "resumed"
    [resumed] = await shop.column("TABLE views")
    assert first.error == f"ValueError: {resumed}"
    assert resumed.startswith("[datetime.date(2027, 2, 1), [{'amount': Decimal('100'), 'due': date")


async def test_a_result_that_json_cannot_hold_fails_and_is_not_stored_as_null(shop):
    define(shop, '@enlist.package\ndef job(ctx):\n    return {"ratio": float("inf")}')
    with pytest.raises(enlist.JobFailed, match="JSON has no inf"):
        await run(shop)


@pytest.mark.parametrize("swallowed", ["Exception", ""])
async def test_an_outage_stands_whatever_the_task_makes_of_it(shop, swallowed):
    source = f"""
        @enlist.package
        async def job(ctx):
            await ctx.db.execute("INSERT INTO seen VALUES (1)")
            with contextlib.suppress({swallowed}):
                await asyncio.gather(ctx.connection("away"), ctx.db.execute("SELECT pg_sleep(9)"))
    """
    define(shop, source)
    shop.env["ENLIST_CONNECTION_AWAY"] = shop.env["ENLIST_DATABASE_URL"] + "_absent"
    with pytest.raises(enlist.Unreachable, match="away"):
        await shop.run("job")
    assert await seen(shop) == []
