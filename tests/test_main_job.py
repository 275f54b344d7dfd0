"""A job's writes, its messages and its leaving the queue happen together, once, or not at all."""

import asyncio
import base64
import json
import random
import signal
from decimal import Decimal

import pytest

from tests.mishaps import HALT, halted
from tests.project import eventually

TABLES = """
    CREATE TABLE orders (id bigint);
    CREATE TABLE invoices (id bigint);
    CREATE TABLE switch (divisor int);
    INSERT INTO switch VALUES (0);
"""
INVOICE = """
    parameters: {id: int}
    tasks:
      - {name: write, sql: "INSERT INTO invoices VALUES (:id)"}
"""
ORDER = """
    retry: {retry}
    parameters: {{id: int}}
    tasks:
      - {{name: record, sql: "INSERT INTO orders VALUES (:id)"}}
      - {{name: follow, submit: invoice, with: {{id: $id}}}}
      - {{name: divide, sql: SELECT 1 / divisor FROM switch}}
"""


@pytest.fixture
async def shop(project):
    await project.db.execute(TABLES)
    project.write("invoice", INVOICE)
    project.write("order", ORDER.format(retry="{attempts: 3, delays: [0s, 100ms]}"))
    return project


async def mend(shop):
    await shop.db.execute("UPDATE switch SET divisor = 1")


async def test_a_failing_job_leaves_nothing_stays_queued_and_runs_once_when_mended(shop):
    shop.write("order", ORDER.format(retry="{attempts: unlimited, delays: [20ms]}"))
    await shop.submit("order", {"id": 1})
    worker = await shop.worker()
    await shop.until("SELECT attempts >= 25 FROM enlist.receipts")
    assert await worker.stop() == 0
    assert "package=order task=divide" in worker.log
    assert "division by zero" in worker.log

    await eventually(shop.ready, 1)
    for table in ("orders", "invoices", "enlist.outbox", "enlist.dead_letters"):
        assert await shop.db.fetchval(f"SELECT count(*) FROM {table}") == 0

    before = await shop.db.fetchval("SELECT attempts FROM enlist.receipts")
    await shop.worker()
    await shop.until(f"SELECT attempts > {before} FROM enlist.receipts")
    await mend(shop)
    await shop.until("SELECT count(*) FROM invoices", 1)
    assert await shop.column("SELECT id FROM orders") == [1]


async def test_jobs_sent_twice_take_effect_once_while_workers_are_killed(shop):
    await mend(shop)
    shop.write(
        "order", "isolation: read_committed\n" + ORDER.format(retry="{}").replace("\n    ", "\n")
    )
    jobs = [{"id": f"order-{n}", "package": "order", "parameters": {"id": n}} for n in range(5000)]
    chance = random.Random(2)
    await shop.publish(*chance.sample(jobs * 2, 10_000))
    workers = [await shop.worker(), await shop.worker()]
    for kills in range(1, 7):
        await shop.until(f"SELECT count(*) >= {kills * 500 + chance.randrange(400)} FROM orders")
        await workers.pop(chance.randrange(2)).kill()
        workers.append(await shop.start("worker"))
    await shop.until("SELECT count(*) >= 5000 FROM invoices", timeout=120)
    for worker in workers:
        await worker.stop()
    await shop.burst()

    for table in ("orders", "invoices"):
        assert await shop.column(f"SELECT id FROM {table} ORDER BY id") == list(range(5000))
    assert await shop.db.fetchval("SELECT count(*) FROM enlist.dead_letters") == 0
    assert await shop.ready() == 0


async def test_a_worker_killed_between_commit_and_acknowledgement_changes_nothing(shop):
    await mend(shop)
    shop.write(
        "die.py",
        """
        import os, signal
        from enlist.broker.link import Delivery

        if "DIE" in os.environ:
            Delivery.acknowledge = lambda self: os.kill(os.getpid(), signal.SIGKILL)
        """,
    )
    await shop.submit("order", {"id": 1})
    doomed = await shop.start("worker", env={"DIE": "1"})
    assert await doomed.wait() == -signal.SIGKILL
    assert await shop.column("SELECT id FROM orders") == [1]
    await eventually(shop.ready, 1)

    await shop.burst()
    assert await shop.column("SELECT id FROM orders") == [1]
    assert await shop.column("SELECT id FROM invoices") == [1]
    assert await shop.ready() == 0


async def test_used_up_attempts_make_a_dead_letter_that_runs_once_when_replayed(shop):
    body = b'{"package": "order",  "id": 7, "parameters": {"id": 1}}'
    await shop.publish(body)
    await shop.burst()
    letter = (await shop.enlist("dead", "export")).json
    assert (letter["id"], letter["reason"]) == ("7", "attempts_used_up")
    assert [attempt["error"] for attempt in letter["attempts"]] == ["division by zero"] * 3
    assert base64.b64decode(letter["body_base64"]) == body

    await mend(shop)
    await shop.enlist("dead", "replay", "7")
    await shop.publish(body)
    await shop.burst()
    assert await shop.column("SELECT id FROM orders") == [1]
    assert await shop.column("SELECT id FROM invoices") == [1]
    assert (await shop.enlist("dead", "export")).out == ""


async def test_a_job_that_another_copy_finished_leaves_no_dead_letter(shop):
    shop.write("order", ORDER.format(retry="{attempts: 2, delays: [2s]}"))
    await shop.submit("order", {"id": 1}, id="a")
    worker = await shop.worker()
    await worker.logs("retry in 2s")
    await worker.stop()
    await mend(shop)
    assert not (await shop.run("order", {"id": 1}, id="a")).attempt.failure

    await shop.db.execute("UPDATE switch SET divisor = 0")
    await eventually(shop.ready, 1)
    await shop.burst()
    assert await shop.column("SELECT id FROM orders") == [1]
    assert await shop.db.fetchval("SELECT count(*) FROM enlist.dead_letters") == 0


async def test_a_busy_worker_leaves_slow_jobs_to_the_others(project):
    await project.db.execute("CREATE TABLE ran (worker int)")
    project.write(
        "slow.py",
        """
        import asyncio, os, enlist

        @enlist.package
        async def quick(ctx):
            pass

        @enlist.package
        async def slow(ctx):
            open(f"started-{os.getpid()}-{ctx.job_id}", "w").close()
            while not os.path.exists("go"):
                await asyncio.sleep(0.05)
            await ctx.db.execute("INSERT INTO ran VALUES ($1)", os.getpid())
        """,
    )
    # Quick jobs first, so that the first worker has widened its window when the slow ones come.
    quick = [{"id": f"q{n}", "package": "quick"} for n in range(1000)]
    await project.publish(*quick, *({"id": n, "package": "slow"} for n in range(8)))
    await project.worker("--concurrency", 2)
    await eventually(lambda: len(list(project.folder.glob("started-*"))), 2)
    await asyncio.gather(*(project.worker("--concurrency", 2) for _ in range(3)))
    await eventually(lambda: len(list(project.folder.glob("started-*"))), 8)
    (project.folder / "go").touch()
    await project.until("SELECT count(*) FROM ran", 8)
    assert await project.column("SELECT count(*) FROM ran GROUP BY worker") == [2, 2, 2, 2]


async def test_sigterm_finishes_what_it_can_and_returns_the_rest_at_no_cost(project):
    await project.db.execute("CREATE TABLE ran (name text)")
    project.write(
        "wait",
        """
        retry: {attempts: 1}
        parameters: {lock: int}
        tasks:
          - sql: INSERT INTO ran VALUES (:job_id)
          - python: waiting:wait
            with: {lock: $lock}
        """,
    )
    project.write(
        "waiting.py",
        """
        async def wait(ctx, lock):
            await ctx.db.execute("SELECT pg_advisory_xact_lock($1)", lock)
        """,
    )
    await project.db.execute("SELECT pg_advisory_lock(1), pg_advisory_lock(2)")
    await project.submit("wait", {"lock": 1}, id="finishes")
    await project.submit("wait", {"lock": 2}, id="too-slow")
    await project.submit("wait", {"lock": 3}, id="not-taken")
    worker = await project.worker("--concurrency", 2, "--grace", "3s")
    await project.until(
        "SELECT count(*) FROM pg_stat_activity "
        "WHERE wait_event = 'advisory' AND datname = current_database()",
        2,
    )
    worker.process.terminate()
    await worker.logs("Stopping")
    await project.db.execute("SELECT pg_advisory_unlock(1)")
    assert await worker.wait() == 0
    assert await project.column("SELECT name FROM ran") == ["finishes"]

    await project.db.execute("SELECT pg_advisory_unlock(2)")
    await project.burst()
    assert await project.column("SELECT name FROM ran ORDER BY 1") == [
        "finishes",
        "not-taken",
        "too-slow",
    ]


async def test_failures_are_logged_as_json_when_asked(shop):
    await shop.submit("order", {"id": 1}, id="a")
    lines = [json.loads(line) for line in (await shop.burst("--json")).err.splitlines()]
    failures = [
        (e["job_id"], e["package"], e["task"], e["attempt"], e["error"])
        for e in lines
        if "job_id" in e
    ]
    assert failures == [("a", "order", "divide", n, "division by zero") for n in (1, 2, 3)]


async def test_a_published_message_leaves_only_with_the_commit(shop):
    channel = await shop.channel()
    events = (await channel.queue_declare(exclusive=True)).queue
    shop.write(
        "announce",
        f"""
        retry: {{attempts: 1}}
        parameters: {{amount: decimal, divisor: int}}
        tasks:
          - publish:
              routing_key: {events}
              body: {{amount: $amount, code: 010, note: "paid ${{amount}}"}}
          - sql: SELECT 1 / :divisor
        """,
    )
    await shop.submit("announce", {"amount": "1.00", "divisor": 0})
    await shop.submit("announce", {"amount": "19.90", "divisor": 1})
    await shop.burst()
    message = await channel.basic_get(events, no_ack=True)
    assert json.loads(message.body, parse_float=Decimal) == {
        "amount": Decimal("19.90"),
        "code": "010",
        "note": "paid 19.90",
    }
    assert (await channel.queue_declare(events, passive=True)).message_count == 0


async def test_old_receipts_are_pruned_but_not_those_that_are_still_needed(project):
    project.write("noop", "tasks: [{sql: SELECT 1}]")
    await project.db.execute(
        """
        INSERT INTO enlist.receipts (job_id, state, changed_at)
        SELECT id, state, now() - age::interval FROM (VALUES
            ('old', 'done', '8 days'), ('young', 'done', '6 days'), ('dead', 'dead', '8 days'),
            ('pending', 'pending', '8 days'), ('delayed', 'cancelled', '8 days')
        ) v (id, state, age);
        INSERT INTO enlist.checkpoints VALUES ('old', '/a', 'done');
        SELECT enlist.submit('noop', id => 'delayed', delay => '1 day');
        """
    )
    await project.worker()
    await project.until("SELECT count(*) FROM enlist.checkpoints", 0)
    kept = await project.column("SELECT job_id FROM enlist.receipts ORDER BY 1")
    assert kept == ["dead", "delayed", "pending", "young"]


async def test_a_backlog_on_any_queue_keeps_receipts_from_being_pruned(project):
    project.write("noop", "tasks: [{sql: SELECT 1}]")
    await project.submit("noop", id="old")
    await project.db.execute(
        "INSERT INTO enlist.receipts (job_id, state, changed_at) "
        "VALUES ('old', 'done', now() - interval '8 days')"
    )
    await project.db.execute(
        "INSERT INTO enlist.queues VALUES ($1, now() - interval '9 days')", project.queue
    )
    await project.worker(
        env={"ENLIST_QUEUE": f"{project.queue}.other", "ENLIST_KEEP_RECEIPTS": "1s"}
    )
    for _ in range(2):  # two rounds of pruning have begun, so one has ended
        seen = await project.until(
            "SELECT max(seen_empty_at) FROM enlist.queues "
            "WHERE seen_empty_at > now() - interval '1 day'"
        )
        await project.until(f"SELECT max(seen_empty_at) > '{seen}' FROM enlist.queues")
    assert await project.column("SELECT job_id FROM enlist.receipts") == ["old"]


async def test_slow_jobs_on_one_row_take_turns_instead_of_using_up_their_attempts(project):
    await project.db.execute("CREATE TABLE counter AS SELECT 0 AS n")
    tasks = "[{sql: UPDATE counter SET n = n + 1}, {sql: SELECT pg_sleep(0.35)}]"
    project.write("bump", f"retry: {{attempts: 1}}\ntasks: {tasks}")
    await project.publish(*({"id": n, "package": "bump"} for n in range(16)))
    await project.burst()
    assert await project.column("SELECT n FROM counter") == [16]


async def test_jobs_that_follow_each_other_on_one_connection_stay_apart(project):
    """Each commit also begins the next job, which may be a copy, or follow one that failed."""
    await project.db.execute("""
        CREATE TABLE seen (n int, state text);
        CREATE TABLE taken (n int UNIQUE DEFERRABLE INITIALLY DEFERRED);
        INSERT INTO taken SELECT generate_series(0, 400, 7)
    """)
    package = """
        retry: {attempts: 1}
        parameters: {n: int}
        tasks:
          - sql: |
              INSERT INTO seen SELECT :n, concat_ws(' ', current_setting('work_mem'),
                  current_setting('transaction_isolation'),
                  current_setting('transaction_read_only'))
          - sql: INSERT INTO taken VALUES (:n)
          - sql: SET work_mem = '5MB'; SET default_transaction_read_only = on
          - sql: SELECT 1 / (:n % 11)
    """
    project.write("step", package)
    project.write("halt.py", HALT)
    numbers = [n for n in range(400) for _ in range(1 + (n % 5 == 0))]
    await project.publish(*({"id": n, "package": "step", "parameters": {"n": n}} for n in numbers))
    chained = {"HALT_AFTER": "COMMIT; BEGIN ISOLATION LEVEL"}
    await (await halted(await project.start("worker", "--concurrency", 1, env=chained))).kill()
    await project.burst("--concurrency", 1)
    fine = [n for n in range(400) if n % 7 and n % 11]
    assert await project.column("SELECT n FROM seen ORDER BY n") == fine
    assert await project.column("SELECT DISTINCT state FROM seen") == ["4MB serializable off"]
    dead = await project.column("SELECT job_id::int FROM enlist.dead_letters ORDER BY 1")
    assert dead == sorted(set(range(400)) - set(fine))
