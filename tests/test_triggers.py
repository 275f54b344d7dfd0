"""`schedule`, `exclusive` and `consume`."""

import asyncio
import json
import random
import re
from datetime import date, datetime, timedelta
from decimal import Decimal

import pytest
from pamqp.commands import Basic

import enlist
from enlist.broker.consumer import Consumer
from enlist.model.package import Schedule
from enlist.runtime.schedules import due_ticks, submit_due
from enlist.store.sessions import Databases
from enlist.tasks import load_packages
from tests.project import eventually


def at(text):
    return datetime.fromisoformat(f"2026-{text}Z")


@pytest.mark.parametrize(
    ("cron", "start", "hours", "expected"),
    [
        # Berlin skips 02:00 to 03:00 at 01:00 UTC on 29 March, and repeats it on 25 October.
        ("30 2 * * *", "03-28T00:00", 60, ["03-28T01:30", "03-29T01:00", "03-30T00:30"]),
        ("30 2 * * *", "10-24T00:00", 60, ["10-24T00:30", "10-25T00:30", "10-26T01:30"]),
        ("30 * * * *", "03-29T00:00", 3, ["03-29T00:30", "03-29T01:30", "03-29T02:30"]),
        ("30 * * * *", "10-25T00:00", 3, ["10-25T00:30", "10-25T01:30", "10-25T02:30"]),
    ],
)
def test_ticks_are_right_across_daylight_saving_whenever_workers_look(cron, start, hours, expected):
    schedule, chance = Schedule(cron=cron, timezone="Europe/Berlin"), random.Random(5)
    for longest_pause in (70, 900, 3000):
        now, ticks = at(start), [at(start)]
        while now < at(start) + timedelta(hours=hours):
            now += timedelta(seconds=chance.uniform(1, longest_pause))
            ticks += due_ticks(schedule, ticks[-1], min(now, at(start) + timedelta(hours=hours)))
        assert ticks[1:] == [at(tick) for tick in expected]


def test_of_the_ticks_missed_while_no_worker_ran_only_the_latest_runs():
    last, now = at("01-01T00:00"), at("09-09T09:09:30")
    assert due_ticks(Schedule(cron="0 3 * * *"), last, now) == [at("09-09T03:00")]
    assert due_ticks(Schedule(cron="* * * * *"), last, now) == [at("09-09T09:09")]
    assert due_ticks(Schedule(cron="0 0 1 1 *"), last, now) == []


async def test_a_date_takes_the_ticks_local_day_and_a_type_that_cannot_is_a_mistake(project):
    nightly = """
        schedule: {cron: 30 0 * * *, timezone: Europe/Berlin, with: {day: $scheduled_at}}
        parameters: {day: %s}
        tasks: [{name: a, sql: SELECT 1}]
    """
    project.write("nightly", nightly % "date")
    package = load_packages(project.settings)["nightly"].package
    assert package.scheduled_parameters(at("03-24T23:30")) == {"day": date(2026, 3, 25)}
    project.write("nightly", nightly % "int")
    with pytest.raises(enlist.InputError, match=r"nightly.yaml:1: .*cannot make a job of a tick"):
        load_packages(project.settings)


async def test_check_prints_the_next_tick_in_the_schedules_zone(project):
    schedule = 'schedule: {cron: "30 2 * * SUN", timezone: Asia/Tokyo}'
    project.write("weekly", f"{schedule}\ntasks: [{{sql: SELECT 1}}]")
    said = (await project.enlist("check")).out
    assert re.search(r"in Asia/Tokyo; next on Sunday [\d-]+ at 02:30:00", said), said


async def test_a_new_schedule_waits_and_a_missed_tick_is_submitted_by_one_worker(project):
    project.write("yearly", "schedule: {cron: 0 0 1 1 *}\ntasks: [{name: a, sql: SELECT 1}]")
    package = load_packages(project.settings)["yearly"].package
    ids = "SELECT message_id FROM enlist.outbox"
    async with Databases(project.settings) as databases:
        await asyncio.gather(*(submit_due(databases.home, package, "q") for _ in range(4)))
        assert await project.column(ids) == []
        await project.db.execute("UPDATE enlist.schedules SET last_tick = '2001-01-01'")
        await asyncio.gather(*(submit_due(databases.home, package, "q") for _ in range(4)))
    year = await project.db.fetchval("SELECT extract(year FROM now())")
    assert await project.column(ids) == [f"yearly@{year}-01-01T00:00:00Z"]


async def test_several_workers_run_one_job_for_each_tick(project):
    await project.db.execute("CREATE TABLE ticks (at timestamptz, given timestamptz)")
    project.write(
        "tick",
        """
        schedule: {cron: "* * * * * *", with: {given: $scheduled_at}}
        parameters: {given: timestamp}
        tasks: [{name: note, sql: "INSERT INTO ticks VALUES (:scheduled_at, :given)"}]
        """,
    )
    await asyncio.gather(project.worker(), project.worker())
    first = await project.db.fetchval("SELECT date_trunc('second', now()) + '1s'")
    wanted = [first + timedelta(seconds=n) for n in range(3)]
    query = "SELECT at FROM ticks WHERE at = given AND at = ANY($1) ORDER BY at"
    await eventually(lambda: project.column(query, wanted), wanted)
    assert await project.db.fetchval("SELECT count(*) = count(DISTINCT at) FROM ticks")


async def test_an_exclusive_package_is_held_across_retries_until_its_job_ends(project):
    await project.db.execute("CREATE TABLE spans (id text, span tstzrange)")
    project.write(
        "alone",
        """
        exclusive: true
        isolation: read_committed
        retry: {delays: [1h]}
        parameters: {divisor: int}
        tasks:
          - {name: work, sql: "SELECT pg_sleep(0.05), 1 / :divisor"}
          - name: note
            sql: INSERT INTO spans VALUES (:job_id, tstzrange(now(), clock_timestamp()))
        """,
    )
    await asyncio.gather(project.worker(), project.worker())
    async with enlist.AsyncClient(settings=project.settings) as client:
        holder = await client.submit("alone", {"divisor": 0})
        await eventually(lambda: project.ready(".retry.1h"), 1)
        others = await client.submit_many("alone", [{"divisor": 1}] * 3)
        await eventually(lambda: project.ready(".retry.1s"))
        assert await project.column("SELECT id FROM spans") == []
        await eventually(holder.cancel, "cancelled")
        for job in others:
            await job.result(60)
            assert (await job.status())["attempts"] == []
    overlaps = "SELECT a.id FROM spans a JOIN spans b ON a.id < b.id AND a.span && b.span"
    assert await project.column(overlaps) == []


async def test_another_systems_messages_are_mapped_retried_and_run_once(project):
    foreign = f"{project.queue}.payments"
    await project.db.execute("CREATE TABLE paid (id text, amount numeric, tenant text, note text)")
    project.write(
        "payment",
        f"""
        consume:
          queue: {foreign}
          id: payment-${{body.payment.id}}
          with: {{amount: $body.payment.amount, tenant: $headers.tenant, note: $body.note}}
        retry: {{delays: [50ms]}}
        parameters: {{amount: decimal, tenant: text, note: {{type: text, default: none}}}}
        tasks:
          - {{name: note, sql: "INSERT INTO paid VALUES (:job_id, :amount, :tenant, :note)"}}
          - {{name: fail at first, sql: "SELECT 1 / (:attempt - 1)", when: ":note = 'flaky'"}}
        """,
    )
    channel = await project.channel()
    await channel.queue_declare(foreign, durable=True)  # the other system's own, a classic queue
    first = b'{"payment": {"id": 1, "amount": 12345678901234567890.10}, "other": 1}'
    flaky = json.dumps({"payment": {"id": 2, "amount": "5"}, "note": "flaky"}).encode()
    hopeless = [b"<xml/>", b'{"payment": {"amount": 1}}', b'{"payment": {"id": 3, "amount": "x"}}']
    for body in (first, *hopeless, first, flaky):
        found = Basic.Properties(headers={"tenant": "010"})
        await channel.basic_publish(body, routing_key=foreign, properties=found)
    await project.burst()

    assert list(map(tuple, await project.db.fetch("SELECT * FROM paid ORDER BY id"))) == [
        ("payment-1", Decimal("12345678901234567890.10"), "010", "none"),
        ("payment-2", 5, "010", "flaky"),
    ]
    assert sorted(await project.column("SELECT body FROM enlist.dead_letters")) == sorted(hopeless)


async def test_an_idle_worker_does_not_make_an_auto_delete_queue_vanish(project, monkeypatch):
    monkeypatch.setattr("enlist.broker.link.SILENT_SECONDS", 0)
    channel, queue, heard = await project.channel(), project.queue, []
    await channel.queue_declare(queue, durable=True, auto_delete=True)
    await channel.queue_bind(queue, "amq.topic", queue)
    consumer = Consumer(project.settings.broker, [], [queue], 1, heard.append)
    try:
        await consumer.connect()
        await consumer.widen(1)  # which replaces each silent channel
        await channel.basic_publish(b"after", exchange="amq.topic", routing_key=queue)
        await eventually(lambda: [delivery.body for delivery in heard], [b"after"], timeout=10)
    finally:
        await consumer.close()


async def test_another_systems_message_is_held_while_enlists_own_tables_fail(project):
    queue = f"{project.queue}.theirs"
    channel = await project.channel()
    arguments = {"x-queue-type": "quorum", "x-delivery-limit": 0}
    await channel.queue_declare(queue, durable=True, arguments=arguments)
    project.write("hear", f"consume: {{queue: {queue}}}\ntasks: [{{reject: unwanted}}]")
    worker = await project.worker()
    await project.db.execute("ALTER TABLE enlist.dead_letters RENAME TO mislaid")
    await channel.basic_publish(b"{}", routing_key=queue)
    await eventually(lambda: worker.log.count("stays queued") > 1)
    await project.db.execute("ALTER TABLE enlist.mislaid RENAME TO dead_letters")
    await project.until("SELECT count(*) FROM enlist.dead_letters", 1)
