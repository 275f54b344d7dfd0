"""Jobs and messages that go wrong harm no other, and leave a true record."""

import asyncio
import json
import signal

import pika
import pytest

from enlist.job import Job
from enlist.runtime.gates import Throttle
from tests.project import PATIENCE, eventually

WRITE = """
    retry: {attempts: 1}
    tasks:
      - sql: INSERT INTO ran VALUES (:job_id)
"""
RAN = "SELECT id FROM ran ORDER BY 1"
LETTERS = "SELECT job_id || ': ' || reason FROM enlist.dead_letters ORDER BY 1"
WAITING = """
    SELECT count(*) FROM pg_stat_activity
    WHERE wait_event = 'advisory' AND datname = current_database()
"""


@pytest.fixture
async def shop(project):
    await project.db.execute("CREATE TABLE ran (id text)")
    project.write("write", WRITE)
    return project


def then(*tasks):
    return WRITE.rstrip() + "".join(f"\n      - {task}" for task in tasks)


async def test_a_job_that_kills_its_worker_is_the_only_dead_letter(shop):
    shop.write(
        "people.py",
        """
        import asyncio, os, signal, enlist

        @enlist.package(retry={"attempts": "unlimited"})
        async def killer(ctx):
            await asyncio.sleep(0.05)
            os.kill(os.getpid(), signal.SIGKILL)

        @enlist.package(retry={"attempts": 1})
        async def bystander(ctx):
            await ctx.db.execute("INSERT INTO ran VALUES ($1)", ctx.job_id)
            await asyncio.sleep(0.1)
        """,
    )
    jobs = [{"id": n, "package": "killer" if n == 2 else "bystander"} for n in range(10)]
    await shop.publish(*jobs)
    codes = []
    while 0 not in codes and len(codes) < 8:
        codes.append((await shop.enlist("worker", "--burst", "--concurrency", 4, expect=None)).code)
    assert codes == [-signal.SIGKILL] * 5 + [0]
    assert await shop.column(LETTERS) == ["2: killed_worker"]
    assert await shop.column(RAN) == list("013456789")


async def test_sigterm_never_counts_as_a_death(shop):
    shop.write("wait", then("sql: SELECT pg_advisory_xact_lock(1)"))
    await shop.db.execute("SELECT pg_advisory_lock(1)")
    await shop.submit("wait", id="a")
    for _ in range(2):  # only a redelivery has its start recorded
        worker = await shop.worker("--grace", "0s", env={"ENLIST_FAST_PATH": "false"})
        await shop.until(WAITING, 1)
        assert await worker.stop() == 0
        await shop.until(WAITING, 0)
    assert tuple(await shop.db.fetchrow("SELECT deaths, started_by FROM enlist.receipts")) == (
        0,
        None,
    )


async def test_huge_and_invalid_error_texts_are_recorded_like_any_other(shop):
    shop.write(
        "errors.py",
        r"""
        import enlist

        class Mute(Exception):
            def __str__(self):
                raise RuntimeError

        @enlist.package(retry={"attempts": 2, "delays": ["50ms"]})
        async def fail(ctx):
            if ctx.job_id == "server":
                await ctx.db.execute("DO $$BEGIN RAISE '%', repeat('x', 5000000); END$$")
            raise {
                "huge": ValueError("start " + "x" * 5_000_000 + " end"),
                "invalid": ValueError("nul \0 surrogate \udc80 escape \x1b[2J"),
                "mute": Mute(),
            }[ctx.job_id]
        """,
    )
    ids = ["huge", "invalid", "mute", "server"]
    await shop.publish(*({"id": id, "package": "fail"} for id in ids))
    log = (await shop.burst()).err
    assert await shop.column(LETTERS) == [f"{id}: attempts_used_up" for id in ids]
    errors = dict(await shop.db.fetch("SELECT job_id, error FROM enlist.dead_letters"))
    assert errors["huge"].startswith("ValueError: start x")
    assert errors["huge"].endswith("x end")
    assert errors["invalid"] == r"ValueError: nul \x00 surrogate \udc80 escape \x1b[2J"
    assert "Mute" in errors["mute"]
    sizes = await shop.column("SELECT length(attempts::text) FROM enlist.dead_letters")
    assert max(*sizes, len(log)) < 100_000
    assert "\x1b" not in log


@pytest.mark.parametrize("kind", ["classic", "quorum"])
async def test_a_queue_with_other_arguments_is_named_and_left_alone(shop, kind):
    channel = await shop.channel()
    await channel.queue_declare(shop.queue, durable=True, arguments={"x-queue-type": kind})
    await channel.basic_publish(b"theirs", routing_key=shop.queue)
    said = (await shop.enlist("worker", expect=2)).err
    assert "inequivalent arg 'x-" in said
    assert "ENLIST_QUEUE" in said
    assert await shop.ready() == 1


async def test_undeliverable_messages_become_dead_letters_while_the_rest_flows(shop):
    shop.write("hurry.py", "from enlist.runtime import relay\nrelay.PUT_OFF_SECONDS = (0.1,) * 5")
    shop.write(
        "announce",
        """
        tasks:
          - publish: {exchange: missing, routing_key: a, body: 1}
          - publish: {exchange: amq.direct, routing_key: unbound, body: 2}
          - {submit: write, id: follow-up}
        """,
    )
    await shop.db.execute("""
        INSERT INTO enlist.outbox (message_id, exchange, routing_key, body, headers) VALUES
            ('a', 'no such *', '', '3', NULL), ('b', '', 'q', '4', jsonb_build_object('n', 1e30)),
            ('c', '', 'q', '5', jsonb_build_object('n', repeat('x', 200000)))
    """)
    await shop.submit("announce")
    await shop.burst()
    assert await shop.column(RAN) == ["follow-up"]
    assert await shop.column("TABLE enlist.outbox") == []
    letters = await shop.db.fetch("SELECT body, reason, error FROM enlist.dead_letters ORDER BY 1")
    assert [tuple(row)[:2] for row in letters] == [
        (b"%d" % n, "undeliverable") for n in range(1, 6)
    ]
    assert "no exchange 'missing'" in letters[0]["error"]
    assert "No queue is bound" in letters[1]["error"]


async def test_what_only_a_new_worker_knows_waits_for_one(shop):
    await shop.submit("newer", id="package")
    await shop.submit("write", {"colour": "red"}, id="parameter")
    # Failures on new workers must not use up the patience that old ones have.
    await shop.submit("newer", id="veteran")
    await shop.db.execute(
        "INSERT INTO enlist.receipts VALUES ('veteran', 'pending', $1, 'newer', 20)",
        Job("veteran", "newer", {}).digest,
    )
    old = await shop.worker()
    await shop.until("SELECT count(DISTINCT job_id) FROM enlist.attempts", 3)
    assert await old.stop() == 0
    assert await shop.column(LETTERS) == []

    shop.write("newer", WRITE)
    shop.write("write", f"    parameters: {{colour: text}}{WRITE}")
    await shop.worker()
    await eventually(lambda: shop.column(RAN), ["package", "parameter", "veteran"])


@pytest.mark.filterwarnings("ignore:BlockingConnection")
async def test_what_cannot_run_is_a_dead_letter_at_once_byte_for_byte(shop):
    shop.write("typed", f"    parameters: {{n: int}}{WRITE}")
    shop.write("refuse", "tasks: [{sql: INSERT INTO ran VALUES (:job_id)}, {reject: no}]")
    bodies = [
        (b"\xff\0 not JSON", "unreadable"),
        (b'{"id": "b", "package": "refuse"}', "rejected"),
        (b'{"id": "c", "package": "typed", "parameters": {"n": "two"}}', "invalid_parameters"),
        (b'{"id": "a", "package": "typed", "parameters": {"n": 2}}', "id_conflict"),
        (b'{"package": "write"}', "no_id"),
    ]
    await shop.run("write", id="a")
    await shop.publish(*(body for body, _ in bodies[:4]))
    # aiormq would give it an id.
    with pika.BlockingConnection(pika.URLParameters(shop.env["ENLIST_BROKER_URL"])) as amqp:
        (channel := amqp.channel()).confirm_delivery()
        channel.basic_publish("", shop.queue, bodies[4][0])
    await shop.burst()
    letters = await shop.db.fetch("SELECT body, reason FROM enlist.dead_letters")
    assert sorted(map(tuple, letters)) == sorted(bodies)
    assert await shop.column(RAN) == ["a"]


async def test_a_timeout_costs_an_attempt_and_a_delay_goes_through_a_retry_queue(shop):
    shop.write(
        "slow",
        """
        retry: {attempts: 3, delays: [0s, 1h]}
        timeout: 200ms
        tasks: [{sql: INSERT INTO ran VALUES (:job_id)}, {sql: SELECT pg_sleep(60)}]
        """,
    )
    await shop.submit("slow")
    await shop.burst()
    assert (await shop.ready(), await shop.ready(".retry.1h")) == (0, 1)
    errors = await shop.column("SELECT details->>'error' FROM enlist.attempts")
    assert ["timed out after 200ms" in error for error in errors] == [True, True]
    assert await shop.column(RAN) == []


async def test_duplicates_of_a_failing_job_wait_out_its_delay_and_use_up_no_attempt(shop):
    shop.write("fails", "retry: {attempts: 2, delays: [1h]}\ntasks: [{sql: SELECT 1 / 0}]")
    await shop.worker(env={"ENLIST_FAST_PATH": "false"})
    # So many that some copies meet, each taking itself for the first attempt.
    ids = ["a", *map(str, range(99))]
    await shop.publish(*[{"id": id, "package": "fails"} for id in ids for _ in range(3)])
    await eventually(lambda: shop.ready(".retry.1h"), 300)
    assert await shop.column("SELECT DISTINCT attempts FROM enlist.receipts") == [1]
    await shop.db.execute("UPDATE enlist.receipts SET changed_at = changed_at - interval '1h'")
    await shop.submit("fails", id="a")
    await eventually(lambda: shop.column(LETTERS), ["a: attempts_used_up"])


async def test_a_throttled_package_recovers_though_none_of_its_jobs_ends(monkeypatch):
    monkeypatch.setattr("enlist.runtime.gates.CALM_SECONDS", 0.01)
    throttle = Throttle(8)
    throttle.back_off()
    assert throttle.limit == 4
    await asyncio.wait_for(asyncio.gather(*(throttle.enter(1) for _ in range(8))), PATIENCE)
    assert throttle.limit == 8


@pytest.mark.parametrize("state", ["serialization_failure", "deadlock_detected"])
async def test_a_conflict_costs_an_attempt_only_after_ten_in_a_row(shop, state, monkeypatch):
    monkeypatch.setattr("random.uniform", lambda *_: 0)
    await shop.db.execute(f"""
        CREATE SEQUENCE tries;
        CREATE FUNCTION conflict() RETURNS void LANGUAGE plpgsql AS
        $$BEGIN IF nextval('tries') < 20 THEN RAISE {state}; END IF; END$$
    """)
    shop.write("clash", then("sql: SELECT conflict()"))
    assert (await shop.run("clash", id="a")).attempt.failure
    assert await shop.db.fetchval("SELECT last_value FROM tries") == 10
    assert not (await shop.run("clash", id="a")).attempt.failure
    assert await shop.column(RAN) == ["a"]


async def test_a_copy_that_tires_of_waiting_is_postponed_at_no_cost(shop):
    shop.write("wait", then("sql: SELECT pg_advisory_xact_lock(1)"))
    await shop.db.execute("SELECT pg_advisory_lock(1)")
    await shop.publish(*[{"id": "a", "package": "wait"}] * 2)
    await shop.worker()
    await eventually(lambda: shop.ready(".retry.1s"), 1)
    assert await shop.db.fetchval(WAITING) == 1
    await shop.db.execute("SELECT pg_advisory_unlock(1)")
    await eventually(lambda: shop.column(RAN), ["a"])
    assert await shop.column("TABLE enlist.attempts") == []


async def test_no_failure_edge_follows_a_task_that_another_run_has_committed(shop):
    shop.write(
        "ship",
        """
        transaction: supported
        tasks:
          - name: ship
            checkpoint: false
            sql: SELECT pg_advisory_xact_lock(1), 1 / (SELECT count(*) FROM ran)
          - {name: refund, after: {ship: failure}, sql: "INSERT INTO ran VALUES ('refund')"}
        """,
    )
    await shop.db.execute("SELECT pg_advisory_lock(1)")
    run = asyncio.create_task(shop.run("ship", id="a"))
    await shop.until(WAITING, 1)
    # As a worker would that has lost the job's lock, and has not noticed yet.
    await shop.db.execute("INSERT INTO enlist.checkpoints VALUES ('a', '/ship', 'done')")
    await shop.db.execute("SELECT pg_advisory_unlock(1)")
    assert not (await run).attempt.failure
    assert await shop.column(RAN) == []


MESS = [
    "SELECT set_config('TimeZone', 'Asia/Tokyo', false), pg_advisory_lock(7), nextval('counter')",
    "SET search_path = pg_catalog, public",
    "CREATE TEMPORARY TABLE scratch (n int)",
    "LISTEN news",
    "DECLARE held CURSOR WITH HOLD FOR SELECT 1",
    "SET SESSION CHARACTERISTICS AS TRANSACTION READ ONLY",
]
LOOK = """
    INSERT INTO seen SELECT pg_backend_pid(), concat_ws(' ',
        current_setting('TimeZone'), current_setting('search_path'), current_user,
        to_regclass('scratch'), (SELECT count(*) FROM pg_listening_channels()),
        (SELECT count(*) FROM pg_cursors WHERE is_holdable),
        (SELECT count(*) FROM pg_prepared_statements WHERE name = 'mine'),
        (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND objid = 7
         AND database = (SELECT oid FROM pg_database WHERE datname = current_database())))
"""


async def test_session_state_never_reaches_the_next_job(shop):
    await shop.db.execute("CREATE TABLE seen (pid int, state text); CREATE SEQUENCE counter")
    hidden = "DO $$BEGIN EXECUTE 'DEALLOCATE ALL'; END$$"
    role = "SET ROLE pg_read_all_data"
    packages = {
        "batched": {"tasks": [{"sql": MESS[0]}]},
        "commits": {"tasks": [{"sql": text} for text in [*MESS, role]]},
        "fails": {"tasks": [{"sql": text} for text in [*MESS, role, "SELECT 1 / 0"]]},
        "alone": {
            "transaction": "supported",
            "tasks": [{"sql": ";".join(MESS), "autocommit": True}],
        },
        "prepares": {"tasks": [{"sql": "PREPARE mine AS SELECT 1"}]},
        "forgets": {"tasks": [{"sql": hidden}]},
    }
    for name, package in (packages | {"look": {"tasks": [{"sql": LOOK}]}}).items():
        shop.write(name, json.dumps(package | {"retry": {"attempts": 1}}))
    await shop.worker("--concurrency", 1)
    order = ["look", *(name for mess in packages for name in (mess, "look"))]
    for n, name in enumerate(order, 1):
        await shop.submit(name, id=f"{name}-{n}")
        await shop.until("SELECT count(*) FROM enlist.receipts WHERE state <> 'pending'", n)
    assert await shop.column(LETTERS) == ["fails-6: attempts_used_up"]
    assert (
        await shop.column("SELECT state FROM seen") == ['UTC "$user", public postgres 0 0 0 0'] * 7
    )
