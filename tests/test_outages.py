"""Servers that go away, connections that break or go silent, and a broker that pushes back."""

import asyncio
import threading
import time
from contextlib import suppress

import pytest
from yarl import URL

import enlist
from enlist.broker.consumer import Consumer
from enlist.broker.publisher import NEW_QUEUE_SECONDS
from enlist.errors import Unreachable
from enlist.local.rabbitmq import RabbitMQ
from tests.campaign.proxy import Proxy
from tests.mishaps import ask, project_on, restart
from tests.project import eventually

WRITE = """
    retry: {attempts: 1}
    tasks:
      - sql: INSERT INTO ran VALUES (:job_id)
"""
STUMBLE = """
    retry: {attempts: 2, delays: [100ms]}
    tasks:
      - sql: INSERT INTO ran SELECT :job_id WHERE 1 / (:attempt - 1) = 1
"""
COSTS = "SELECT job_id FROM enlist.attempts UNION ALL SELECT job_id FROM enlist.dead_letters"
WAITING = """
    SELECT count(*) FROM pg_stat_activity
    WHERE wait_event = 'advisory' AND datname = current_database()
"""
MOST_CHANNELS = 16
SLOW_PATH = {"ENLIST_FAST_PATH": "false"}


async def furnish(project):
    await project.db.execute("CREATE TABLE ran (id text)")
    project.write("write", WRITE)
    project.write("wait", f"{WRITE.rstrip()}\n      - sql: SELECT pg_advisory_xact_lock_shared(1)")
    return project


def jobs(package, ids):
    return [{"id": f"{n:03}", "package": package} for n in ids]


async def ran(project, expected):
    url = project.env["ENLIST_DATABASE_URL"]
    await eventually(lambda: ask(url, "SELECT id FROM ran ORDER BY 1"), expected)
    assert await ask(url, COSTS) == []


@pytest.fixture
async def shop(project):
    return await furnish(project)


@pytest.fixture
async def proxy(shop):
    async with Proxy(shop.env["ENLIST_DATABASE_URL"]) as made:
        yield made


@pytest.fixture(scope="module")
def rabbitmq(tmp_path_factory):
    broker = RabbitMQ(tmp_path_factory.mktemp("rabbitmq"), {"channel_max": str(MOST_CHANNELS)})
    broker.start()
    yield broker
    broker.crash()


@pytest.fixture
async def own_broker(tmp_path, servers, rabbitmq):
    async with project_on(tmp_path, servers.postgres, rabbitmq) as project:
        yield await furnish(project)


async def ctl(rabbitmq, *arguments):
    return await asyncio.to_thread(rabbitmq.ctl, *arguments)


async def test_twenty_seconds_without_the_database_cost_no_attempt(tmp_path, servers, own_postgres):
    postgres = own_postgres({"fsync": "off"})
    async with (
        project_on(tmp_path, postgres, servers.rabbitmq) as shop,
        Proxy(shop.env["ENLIST_DATABASE_URL"]) as proxy,
    ):
        await furnish(shop)
        await shop.db.execute("SELECT pg_advisory_lock(1)")
        await shop.publish(*jobs("wait", range(5)))
        worker = await shop.worker(env={"ENLIST_DATABASE_URL": proxy.url, **SLOW_PATH})
        await shop.until(WAITING, 5)
        await asyncio.to_thread(postgres.crash)
        since, calls = time.monotonic(), proxy.calls
        await shop.publish(*jobs("write", range(5, 50)))
        await worker.logs("Pausing")
        await asyncio.sleep(20)  # the outage itself
        assert proxy.calls - calls < 20 + 3 * (time.monotonic() - since)
        assert await shop.ready() >= 45 - 16
        await asyncio.to_thread(postgres.start)
        await ran(shop, [f"{n:03}" for n in range(50)])
        assert worker.process.returncode is None
        assert worker.log.count("Pausing") == 1


async def test_another_databases_outage_holds_up_only_the_jobs_that_need_it(shop, own_postgres):
    other = own_postgres({"fsync": "off"})
    shop.env["ENLIST_CONNECTION_OTHER"] = other.url
    shop.write("both", f"{WRITE.rstrip()}\n      - {{connection: other, sql: SELECT 1}}")
    await asyncio.to_thread(other.crash)
    await shop.publish(*jobs("both", [1, 2, 3]), *jobs("write", [4]))
    await shop.worker("--concurrency", 2)
    await ran(shop, ["004"])
    await asyncio.to_thread(other.start)
    await ran(shop, ["001", "002", "003", "004"])


async def test_a_former_primary_is_an_outage_and_no_fault_of_the_job(shop, own_postgres):
    other = own_postgres({"fsync": "off"})
    await ask(other.url, "CREATE TABLE ran (id text)")
    shop.env["ENLIST_CONNECTION_OTHER"] = other.url
    there = "{connection: other, sql: INSERT INTO ran VALUES (:job_id)}"
    shop.write("both", f"{WRITE.rstrip()}\n      - {there}")
    (other.data / "standby.signal").touch()
    await asyncio.to_thread(other.stop)
    await asyncio.to_thread(other.start)
    with pytest.raises(Unreachable, match="standby"):
        await shop.run("both", id="a")
    await ask(other.url, "SELECT pg_promote()")
    await shop.run("both", id="a")
    await ran(shop, ["a"])


async def test_a_lost_connection_costs_an_attempt_only_after_ten_in_a_row(shop):
    await shop.db.execute("CREATE SEQUENCE lucky; CREATE SEQUENCE unlucky")
    for name, losses in (("lucky", 9), ("unlucky", 1000)):
        end = f"SELECT pg_terminate_backend(pg_backend_pid()) WHERE nextval('{name}') <= {losses}"
        shop.write(name, f"{WRITE.rstrip()}\n      - sql: {end}")
        await shop.submit(name, id=name)
    await shop.burst("--concurrency", 1, env=SLOW_PATH)
    assert await shop.column("TABLE ran") == ["lucky"]
    assert await shop.column(COSTS) == ["unlucky"]
    assert await shop.db.fetchval("SELECT last_value FROM unlucky") == 10


@pytest.mark.parametrize("arrives", [True, False])
async def test_the_receipt_tells_the_outcome_of_a_commit_that_was_cut(shop, proxy, arrives):
    commit = proxy.trap(b"commit; COMMIT;", lets_pass=arrives)
    await shop.submit("write", id="a")
    worker = await shop.start(
        "worker", "--burst", env={"ENLIST_DATABASE_URL": proxy.url, **SLOW_PATH}
    )
    (await commit).cut()
    assert await worker.wait() == 0
    await ran(shop, ["a"])
    assert await shop.ready() == 0


async def test_a_silent_connection_is_ended_on_both_sides_and_a_long_wait_is_not(shop, proxy):
    await shop.db.execute("SELECT pg_advisory_lock(1)")
    await shop.submit("wait", id="patient")
    env = {"ENLIST_DATABASE_URL": proxy.url, "ENLIST_LOCK_TIMEOUT": "5m", **SLOW_PATH}
    worker = await shop.worker(env=env)
    await shop.until(WAITING, 1)
    # The server never hears that the worker has hung up, so the receipt would stay locked.
    proxy.trap(b"commit; COMMIT;", lets_pass=False)
    await shop.submit("write", id="a")
    await ran(shop, ["a"])
    await shop.db.execute("SELECT pg_advisory_unlock(1)")
    await ran(shop, ["a", "patient"])
    assert "job patient" not in worker.log


async def test_a_commit_is_synchronous_whatever_the_database_or_a_task_says(shop):
    name = await shop.db.fetchval("SELECT current_database()")
    await shop.db.execute(f"""
        ALTER DATABASE {name} SET synchronous_commit = off;
        CREATE TABLE seen (setting text);
        CREATE FUNCTION look() RETURNS trigger LANGUAGE plpgsql AS
        $$BEGIN INSERT INTO seen SELECT current_setting('synchronous_commit'); RETURN NULL; END$$;
        CREATE CONSTRAINT TRIGGER look AFTER INSERT ON ran INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION look()
    """)
    lower = "SELECT set_config('synchronous_commit', 'off', false)"
    shop.write("write", f"{WRITE.rstrip()}\n      - sql: {lower}")
    await shop.run("write")
    await shop.submit("write")
    await shop.burst()
    assert await shop.column("TABLE seen") == ["on", "on"]


@pytest.mark.parametrize("passes_last", [False, True])
async def test_a_submit_cut_off_at_any_step_raises_unreachable(project, passes_last):
    url, steps_left = URL(project.env["ENLIST_BROKER_URL"]), 0

    async def carry(reader, writer, ends):
        nonlocal steps_left
        with suppress(OSError, RuntimeError):  # the other direction has closed both ends
            while (data := await reader.read(2**16)) and (steps_left := steps_left - 1) > 0:
                writer.write(data)
            writer.write(data * passes_last)
        for end in ends:
            end.close()

    async def relay(reader, writer):
        answers, broker = await asyncio.open_connection(url.host, url.port)
        ends = writer, broker
        await asyncio.gather(carry(reader, broker, ends), carry(answers, writer, ends))

    await project.submit("declares the queue")
    async with await asyncio.start_server(relay, url.host, 0) as server:
        near = str(url.with_port(server.sockets[0].getsockname()[1]))
        for steps in range(1, 100):
            steps_left = steps
            async with enlist.AsyncClient(near, queue=project.queue) as client:
                with suppress(Unreachable):
                    await client.submit("write")
                    break
    assert 10 < steps < 99


async def test_a_worker_consumes_again_after_a_crash_and_after_its_queue_is_deleted(
    own_broker, rabbitmq
):
    shop = own_broker
    shop.write("stumble", STUMBLE.replace("100ms", "2s"))

    async def is_copied():
        return await shop.ready(".retry.2s") or await shop.column("TABLE ran")

    # A load balancer accepts connections even while the broker is down, and closes them at once.
    async with Proxy(rabbitmq.url) as balancer:
        env = {"ENLIST_BROKER_URL": balancer.url, "ENLIST_SUBMIT_TIMEOUT": "3s"}
        worker = await shop.worker(env=env)
        await asyncio.sleep(NEW_QUEUE_SECONDS)  # until the job queue is not new
        # The crash comes when the job has just been copied to a retry queue that is.
        await shop.submit("stumble", id="a")
        await worker.logs("retry in 2s")
        await eventually(is_copied)
        await restart(rabbitmq)
        await eventually(lambda: shop.column("TABLE ran"), ["a"])

        await (await shop.channel()).queue_delete(shop.queue)
        await shop.submit("write", id="b")
        await eventually(lambda: shop.column("TABLE ran"), ["a", "b"])
        assert await worker.stop() == 0
    assert "Traceback" not in worker.log


async def test_a_program_ends_though_the_broker_never_answers_its_goodbye(shop):
    await shop.declare()

    async def program():
        async with enlist.AsyncClient(proxy.url, queue=shop.queue) as client:
            await client.submit("write")
            for link in proxy.links:
                link.is_silent = True

    async with Proxy(shop.settings.broker) as proxy:
        thread = threading.Thread(target=asyncio.run, args=[program()], daemon=True)
        thread.start()
        await eventually(thread.is_alive, False)
    assert await shop.ready() == 1


async def test_a_worker_exits_though_a_job_has_left_a_task_that_ignores_cancellation(shop):
    shop.write(
        "stubborn.py",
        """
        import asyncio, contextlib, enlist

        async def for_ever():
            while True:
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.sleep(1)

        @enlist.package
        async def stubborn(ctx):
            asyncio.create_task(for_ever())
            await ctx.db.execute("INSERT INTO ran VALUES ($1)", ctx.job_id)
        """,
    )
    await shop.submit("stubborn", id="a")
    await shop.burst()
    await ran(shop, ["a"])


async def test_an_idle_consumer_outlives_its_queue_and_never_runs_out_of_channels(
    own_broker, monkeypatch
):
    shop, heard = own_broker, []
    queues = [shop.queue + "x" * n for n in range(MOST_CHANNELS // 2 - 1)]
    consumer = Consumer(shop.settings.broker, queues, [], 1, heard.append)

    async def steer():
        if not consumer.is_connected:
            await consumer.connect()
        await consumer.widen(1)
        return len(heard)

    try:
        await steer()
        monkeypatch.setattr("enlist.broker.link.SILENT_SECONDS", 0)
        for _ in range(3):
            await consumer.widen(1)
            assert consumer.is_connected
        await (await shop.channel()).queue_delete(shop.queue)
        await shop.submit("write")
        await eventually(steer, 1)
    finally:
        await consumer.close()


async def test_a_message_in_the_dead_queue_survives_consumers_that_die(shop):
    await shop.declare()
    dead = f"{shop.queue}.dead"
    await (await shop.channel()).basic_publish(b"precious", routing_key=dead)
    for _ in range(25):  # RabbitMQ's own limit is 20
        channel = await shop.channel()
        assert (await channel.basic_get(dead)).body == b"precious"
        await channel.close()
        await eventually(lambda: shop.ready(".dead"), 1, timeout=10)


async def test_a_job_that_outlasts_heartbeats_and_the_consumer_timeout_runs_once(
    own_broker, rabbitmq
):
    shop = own_broker
    shop.write(
        "blocking.py",
        """
        import os, time, enlist

        @enlist.package(retry={"attempts": 1})
        def blocking(ctx):
            with open("starts", "a") as starts:
                starts.write("x")
            time.sleep(4)  # four heartbeats
            while not os.path.exists("go"):
                time.sleep(0.05)
            ctx.db.execute("INSERT INTO ran VALUES ($1)", ctx.job_id)
        """,
    )
    await ctl(rabbitmq, "eval", "application:set_env(rabbit, channel_tick_interval, 500).")
    await ctl(rabbitmq, "set_policy", "impatient", f"^{shop.queue}$", '{"consumer-timeout": 1000}')
    await shop.submit("blocking", id="a")
    worker = await shop.worker(env={"ENLIST_BROKER_URL": f"{rabbitmq.url}?heartbeat=1"})
    await worker.logs("Consuming again")
    (shop.folder / "go").touch()
    await ran(shop, ["a"])
    assert await worker.stop() == 0
    await shop.burst()
    await ran(shop, ["a"])
    assert (shop.folder / "starts").read_text() == "x"


async def test_under_a_memory_alarm_a_submit_raises_and_workers_go_on_draining(
    own_broker, rabbitmq
):
    shop = own_broker
    shop.write("stumble", STUMBLE)
    # More failing jobs than slots: their retries cannot be published, and must not fill them.
    await shop.publish(*jobs("stumble", range(4)), *jobs("write", range(4, 20)))
    await ctl(rabbitmq, "set_vm_memory_high_watermark", "0.0001")
    try:
        async with enlist.AsyncClient(rabbitmq.url, queue=shop.queue, timeout=1) as client:
            with pytest.raises(Unreachable, match="memory"):
                await client.submit("write", id="004")
        await shop.worker("--concurrency", 2, env={"ENLIST_SUBMIT_TIMEOUT": "1s"})
        await shop.until("SELECT count(*) FROM ran", 16)
    finally:
        await ctl(rabbitmq, "set_vm_memory_high_watermark", "0.6")
    expected = [f"{n:03}" for n in range(20)]
    await eventually(lambda: shop.column("SELECT id FROM ran ORDER BY 1"), expected)
