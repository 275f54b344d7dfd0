"""Submitting from Python, and asking after the job."""

import asyncio
import json
import subprocess
import sys
import textwrap
import threading
import uuid
from dataclasses import replace
from decimal import Decimal
from queue import SimpleQueue

import pytest
from anyio import to_thread

import enlist
from enlist.broker.publisher import Publisher
from enlist.client.batches import BATCH_JOBS
from enlist.client.lines import read_lines
from enlist.job import MAX_BODY_BYTES, Message
from enlist.settings import Settings
from enlist.tasks import load_packages
from tests.project import PATIENCE, eventually

RECORD = """
    isolation: read_committed
    parameters: {n: int, amount: {type: decimal, default: 0}}
    tasks:
      - name: write
        sql: INSERT INTO seen VALUES (:n) RETURNING :amount * 2
        into: [double]
    returns: [double]
"""


@pytest.fixture
async def shop(project):
    await project.db.execute("CREATE TABLE seen (n bigint)")
    project.write("record", RECORD)
    return project


@pytest.fixture
async def client(shop):
    async with enlist.AsyncClient(settings=shop.settings) as made:
        yield made


async def test_both_clients_give_a_jobs_exact_result(shop, client):
    await shop.worker()
    job = await client.submit("record", {"n": 1, "amount": Decimal("19.90")}, id=1042)
    assert job.id == "1042"
    assert str((await job.result(60))["double"]) == "39.80"

    def blocking():
        with enlist.Client(settings=shop.settings) as client:
            job = client.submit("record", {"n": 2, "amount": 0.1}, delay="10ms")
            return job.result("1m"), job.status()["state"], job.cancel()

    assert await to_thread.run_sync(blocking) == ({"double": Decimal("0.2")}, "done", "done")


async def test_a_plain_submit_needs_no_database_and_is_stored_when_it_returns(shop):
    async with enlist.AsyncClient(settings=replace(shop.settings, database_url=None)) as client:
        job = await client.submit("record", {"n": 1})
        await client.submit("record", {"n": 2}, queue=f"{shop.queue}.other", id=uuid.uuid4())
        with pytest.raises(enlist.InputError, match="No database is set"):
            await job.result()
    await eventually(shop.ready, 1)
    await eventually(lambda: shop.ready(".other"), 1)


async def test_many_rows_take_ids_from_a_pattern_or_a_function_and_run_once(shop, client):
    count = 2 * BATCH_JOBS + 1
    jobs = await client.submit_many("record", ({"n": n} for n in range(count)), id="row-{n}")
    assert [job.id for job in jobs] == [f"row-{n}" for n in range(count)]
    threads = set()

    def rows():
        for n in range(count + 5):
            threads.add(threading.current_thread())
            yield {"n": n}

    def again():
        with enlist.Client(settings=shop.settings) as client:
            client.submit_many("record", rows(), id=lambda row: f"row-{row['n']}")
        return threading.current_thread()

    assert {await to_thread.run_sync(again)} == threads
    await client.submit_many("record", await shop.db.fetch("SELECT -1 AS n UNION SELECT -2"))
    await shop.burst()
    assert await shop.column("SELECT n FROM seen ORDER BY n") == list(range(-2, count + 5))


async def test_what_a_worker_would_refuse_is_refused_before_any_server_is_asked(tmp_path):
    deep = {}
    for _ in range(63):
        deep = {"a": deep}
    cases = [
        ({"parameters": {"a": "x" * MAX_BODY_BYTES}}, "the limit is 8,388,608"),
        ({"parameters": deep}, "more than 64 levels"),
        ({"parameters": {"a": [float("nan")]}}, "JSON has no nan"),
        ({"parameters": {"a": {float("inf")}}}, "JSON has no inf"),
        ({"parameters": {"a": tmp_path}}, "cannot be written as JSON"),
        ({"parameters": {"a": "\ud800"}}, "surrogate"),
        ({"parameters": [1]}, "must be a dict"),
        ({"id": "é" * 128}, "1 to 255 bytes"),
        ({"id": ""}, "1 to 255 bytes"),
        ({"id": True}, "the id True must be"),
        ({"id": tmp_path}, "must be an integer"),
        ({"delay": "soon"}, "The delay must be a duration"),
        ({"delay": -1}, "The delay must be a duration"),
        ({"queue": "bestellungen-ü"}, "ASCII"),
    ]
    client = enlist.AsyncClient(settings=Settings())
    for options, complaint in cases:
        with pytest.raises(enlist.InputError, match=complaint):
            await client.submit("record", **options)
    with pytest.raises(enlist.InputError, match="Each job needs its own id"):
        await client.submit_many("record", [{"n": 1}], id="one")
    with pytest.raises(enlist.InputError, match='needs a value for "n"'):
        await client.submit_many("record", [{"n": None}], id="row-{n}")


async def test_a_server_that_hangs_up_raises_without_showing_the_password():
    async with await asyncio.start_server(lambda _, out: out.close(), "127.0.0.1", 0) as server:
        where = f"user:marked-password@127.0.0.1:{server.sockets[0].getsockname()[1]}"
        async with enlist.AsyncClient(f"amqp://{where}", f"postgresql://{where}/db") as client:
            for delay, name in ((None, "RabbitMQ"), ("1m", "PostgreSQL")):
                with pytest.raises(enlist.Unreachable, match=name) as raised:
                    await client.submit("record", delay=delay)
                assert "marked-password" not in str(raised.value)


async def test_a_job_that_the_broker_does_not_store_raises(shop, client):
    channel = await shop.channel()
    await channel.queue_declare(shop.queue, durable=True)
    with pytest.raises(enlist.InputError, match="not as the quorum queue"):
        await client.submit("record", {"n": 1})
    await channel.queue_delete(shop.queue)
    await client.submit("record", {"n": 2})
    await channel.queue_delete(shop.queue)
    await client.submit("record", {"n": 3})
    await eventually(shop.ready, 1)


async def test_messages_with_one_id_each_learn_their_own_fate(shop):
    await shop.declare()
    routes = [shop.queue, "nowhere", "nowhere", shop.queue] * 50
    publisher = Publisher(shop.settings.broker, 60)
    try:
        fates = await publisher.publish([Message(route, b"{}", "same") for route in routes])
    finally:
        await publisher.close()
    assert [fate is None for fate in fates] == [route == shop.queue for route in routes]
    assert await shop.ready() == 100


async def test_a_blocking_client_serves_threads_and_forks_and_need_not_be_closed(shop):
    program = """if True:
        import concurrent.futures, enlist, os, sys
        client = enlist.Client()
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda n: client.submit("record", {"n": n}), range(8)))
        child = os.fork()
        client.submit("record", {"n": 8})
        if child:
            assert os.waitpid(child, 0)[1] == 0
            client.submit("record", {"n": 9})
        assert "asyncpg" not in sys.modules and "pydantic" not in sys.modules
    """
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", program]
    ended = await to_thread.run_sync(
        lambda: subprocess.run(command, env=shop.env, capture_output=True, text=True, timeout=60)
    )
    assert (ended.returncode, ended.stderr) == (0, "")
    await eventually(shop.ready, 11)


@pytest.fixture
def stuck(monkeypatch):
    """Calls that never end by themselves, and an event each for their beginning and their end."""
    began, ended = threading.Event(), threading.Event()

    async def never(*_, **__):
        began.set()
        try:
            await asyncio.Event().wait()
        finally:
            ended.set()

    monkeypatch.setattr("enlist.client.asynchronous.AsyncJob.result", never)
    monkeypatch.setattr("enlist.client.asynchronous.AsyncClient._store", never)
    return began, ended


@pytest.mark.parametrize("handler_closes", [False, True])
def test_ctrl_c_ends_a_blocking_call(stuck, monkeypatch, handler_closes):
    (began, ended), client = stuck, enlist.Client(settings=Settings())

    class Interrupted(SimpleQueue):
        def get(self):
            assert began.wait(PATIENCE)
            if handler_closes:
                client.close()
            raise KeyboardInterrupt

    monkeypatch.setattr("enlist.crossing.SimpleQueue", Interrupted)
    with client:
        with pytest.raises(KeyboardInterrupt):
            client.job("a").result()
        assert ended.wait(PATIENCE)


def test_closing_a_client_ends_another_threads_call(stuck):
    (began, _), client = stuck, enlist.Client(settings=Settings())
    threading.Thread(target=lambda: began.wait(PATIENCE) and client.close()).start()
    with pytest.raises(enlist.Unreachable, match="closed during the call"):
        client.job("a").result()


def test_rows_that_raise_leave_no_batch_under_way(stuck):
    began, ended = stuck

    def rows():
        yield from [{}] * BATCH_JOBS
        assert began.wait(PATIENCE)
        raise LookupError

    with enlist.Client(settings=Settings()) as client:
        with pytest.raises(LookupError):
            client.submit_many("record", rows())
        assert ended.wait(PATIENCE)


async def test_a_delayed_job_waits_in_the_database_and_a_cancelled_one_never_runs(shop, client):
    late = await client.submit("record", {"n": 1}, id="late", delay="400d")
    queued = await client.submit("record", {"n": 2})
    soon = await client.submit("record", {"n": 3}, delay="300ms")
    due = (await soon.status())["due_at"]
    found = await late.status()
    assert (found["state"], found["package"]) == ("waiting", "record")
    assert (found["due_at"] - due).days in (399, 400)
    assert await queued.status() is None
    with pytest.raises(TimeoutError, match="has not finished"):
        await late.result(timeout=0.01)

    assert [await job.cancel() for job in (late, queued, late)] == ["cancelled"] * 3
    await client.submit("record", {"n": 4}, id="late")
    await shop.worker()
    await soon.result(60)
    assert (await soon.status())["changed_at"] >= due
    await eventually(shop.ready, 0)
    assert await shop.column("SELECT n FROM seen") == [3]
    await shop.until("SELECT count(*) FROM enlist.outbox", 0)
    with pytest.raises(enlist.JobFailed, match="was cancelled"):
        await late.result()


async def test_status_cancel_and_result_follow_a_job_through_its_states(shop, client):
    shop.write("gated", "tasks: [{name: wait, sql: SELECT pg_advisory_xact_lock(1)}]")
    divide = "tasks: [{name: divide, sql: SELECT 1 / 0}]"
    shop.write("doomed", f"retry: {{attempts: 2}}\n{divide}")
    shop.write("patient", f"retry: {{delays: [1h]}}\n{divide}")
    await shop.db.execute("SELECT pg_advisory_lock(1)")
    await shop.worker()

    gated = await client.submit("gated", id="gated")
    await eventually(lambda: state_of(gated), "running")
    await shop.db.execute("SELECT pg_advisory_unlock(1)")
    assert await gated.result(60) is None

    other = await client.submit("record", {"n": 1}, id="gated")
    with pytest.raises(enlist.JobFailed, match="already belongs to a job"):
        await other.result(60)

    doomed = await client.submit("doomed")
    with pytest.raises(enlist.JobFailed, match=r'failed in "divide" .* division by zero'):
        await doomed.result(60)
    assert [attempt["attempt"] for attempt in (await doomed.status())["attempts"]] == [1, 2]
    assert await doomed.cancel() == "dead"
    with pytest.raises(enlist.JobFailed, match="must be a number"):
        await (await client.submit("record", {"n": "many"})).result(60)

    patient = await client.submit("patient")
    await eventually(lambda: shop.ready(".retry.1h"), 1)
    assert await state_of(patient) == "waiting"
    assert await patient.cancel() == "cancelled"


async def state_of(job):
    return (await job.status() or {}).get("state")


async def test_a_running_job_cannot_be_cancelled(shop, client):
    shop.write("gated", "tasks: [{name: wait, sql: SELECT pg_advisory_xact_lock(1)}]")
    await shop.db.execute("SELECT pg_advisory_lock(1)")
    running = asyncio.create_task(shop.run("gated", id="gated"))
    await eventually(lambda: state_of(client.job("gated")), "running")
    assert await client.job("gated").cancel() == "running"
    await shop.db.execute("SELECT pg_advisory_unlock(1)")
    assert not (await running).attempt.failure


async def test_a_job_has_no_result_until_its_other_databases_have_committed(shop, client):
    await shop.run("record", {"n": 1, "amount": 2}, id="both")
    await shop.db.execute(
        "INSERT INTO enlist.decisions VALUES (gen_random_uuid(), 'commit', 'both')"
    )
    found = await client.job("both").status()
    assert (found["state"], found["result"]) == ("running", None)
    await shop.db.execute("DELETE FROM enlist.decisions")
    assert await client.job("both").result(60) == {"double": 4}


async def test_a_database_without_the_schema_names_the_cure(shop, client):
    await shop.db.execute("DROP SCHEMA enlist CASCADE")
    for call in (client.job(1).status(), client.submit("record", delay=1)):
        with pytest.raises(enlist.InputError, match="Run: enlist migrate"):
            await call


async def test_the_commands_submit_typed_values_wait_show_and_cancel(shop):
    await shop.worker()
    arguments = "submit", "record", "n=7", "amount=19.90", "--id", "seven", "--wait"
    assert (await shop.enlist(*arguments)).out.endswith('Result: {"double":39.80}\n')
    shown = (await shop.enlist("job", "seven", "--json")).json
    assert (shown["state"], shown["result"]) == ("done", {"double": Decimal("39.80")})
    async with enlist.AsyncClient(settings=shop.settings) as client:
        same = await client.submit("record", {"n": 7, "amount": Decimal("19.9")}, id="seven")
        assert await same.result(60) == shown["result"]

    too_late, unknown, wrong, conflict, _ = await asyncio.gather(
        shop.enlist("cancel", "seven", expect=1),
        shop.enlist("job", "eight", expect=2),
        shop.enlist("submit", "record", "n=seven", expect=2),
        shop.enlist("submit", "record", "n=8", "--id", "seven", "--wait", "--json", expect=1),
        shop.enlist("submit", "record", "n=9", "--id", "nine", "--delay", "5m"),
    )
    assert "is done, so it cannot be cancelled" in too_late.out
    assert "Nothing is known" in unknown.err
    assert 'Parameter "n" (int) is "seven"' in wrong.err
    assert "already belongs" in conflict.json["error"]
    assert "Due:" in (await shop.enlist("job", "nine")).out
    assert "is cancelled" in (await shop.enlist("cancel", "nine")).out
    assert await shop.column("SELECT n FROM seen") == [7]


async def test_a_package_that_is_not_here_is_submitted_unchecked_with_a_note(shop):
    ended = await shop.enlist("submit", "recrod", "n=1")
    assert 'Did you mean "record"?' in ended.err
    await eventually(shop.ready, 1)


async def test_a_file_is_sent_whole_or_not_at_all_and_can_be_sent_again(shop):
    lines = [{"n": n} for n in range(BATCH_JOBS + 1)] + [{"id": "own", "parameters": {"n": -1}}]
    text = "\ufeff" + "\r\n".join(map(json.dumps, lines)) + "\r\n\r\n"
    path = shop.folder / "jobs.jsonl"
    path.write_text(text + '{"n": 1.5}')
    ended = await shop.enlist("submit", "record", "--from", "jobs.jsonl", expect=2)
    assert ended.err.startswith(f'jobs.jsonl, line {BATCH_JOBS + 4}: Parameter "n" (int) is 1.5')
    assert await shop.ready() == 0

    path.write_text(text)
    command = "submit", "record", "--id", "row-{n}", "--from"
    assert (await shop.enlist(*command, path)).out == "Submitted 1,002 jobs.\n"
    await shop.worker()
    ended = await shop.enlist(*command, "-", "--wait", "--json", input=text.encode())
    assert ended.json == {"package": "record", "submitted": 1002, "without_id": 0, "failed": 0}
    assert await shop.column("SELECT n FROM seen ORDER BY n") == list(range(-1, BATCH_JOBS + 1))
    assert (
        await shop.db.fetchval("SELECT state FROM enlist.receipts WHERE job_id = 'own'") == "done"
    )


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("n,amount", "it is not JSON"),
        ('[{"n": 1}]', "it is not a JSON object"),
        ('{"n": 1, "amuont": 2}', 'Did you mean "amount"?'),
        ('{"id": "a", "n": 1}', "to give the job an id"),
        ('{"ID": "a", "parameters": {"n": 1}}', 'not "ID"'),
        ('{"package": "other", "parameters": {"n": 1}}', 'a job for "other"'),
        ('{"id": 1.5, "parameters": {"n": 1}}', "must be an integer"),
        (" " * MAX_BODY_BYTES + '{"n": 1}', "the limit is"),
    ],
    ids=lambda value: value.strip()[:20],
)
def test_a_bad_line_is_named_with_its_cause(tmp_path, line, complaint):
    (tmp_path / "record.yaml").write_text(textwrap.dedent(RECORD))
    (tmp_path / "jobs.jsonl").write_text(f'{{"n": 1}}\n\n{line}\n')
    package = load_packages(Settings(definitions=tmp_path))["record"].package
    with (tmp_path / "jobs.jsonl").open() as file, pytest.raises(enlist.InputError) as raised:
        list(read_lines(file, "record", package, {}, None))
    assert "jobs.jsonl, line 3: " in str(raised.value)
    assert complaint in str(raised.value)
