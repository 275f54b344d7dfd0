"""An order is in the tracking database and in the fulfilment database, or in neither."""

import asyncio
import signal
from contextlib import ExitStack

import asyncpg
import pytest
from yarl import URL

from enlist.local.postgres import Postgres
from tests.campaign.proxy import Proxy
from tests.mishaps import HALT, ask, database_on, halted, project_on, restart
from tests.project import eventually

DECIDING = "INSERT INTO enlist.decisions VALUES"
PREPARING = "PREPARE TRANSACTION"
COMMITTING = "; COMMIT;"
STRANGERS = ["enlist:1.1:00000000-0000-0000-0000-000000000000:fulfilment", "payroll"]
PREPARED = "SELECT gid FROM pg_prepared_xacts WHERE database = current_database() ORDER BY 1"
ORDER = """
    retry: {attempts: 1}
    tasks:
      - sql: INSERT INTO orders VALUES (:job_id)
      - {connection: fulfilment, sql: "INSERT INTO orders VALUES (:job_id)"}
      - {submit: look}
"""
LOOK = """
    tasks:
      - {connection: fulfilment, sql: SELECT count(*) FROM orders, into: [there]}
      - sql: INSERT INTO seen SELECT ARRAY[count(*), :there] FROM orders
"""
IN_TWO_STEPS = """
    transaction: supported
    tasks:
      - {name: order, transaction: required, package: order}
      - {name: look, transaction: required, package: look}
"""


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    # Only processes crash here, so nothing needs the disk.
    made = {name: Postgres(folder / name, {"fsync": "off"}) for name in ("tracking", "fulfilment")}
    with ExitStack() as stack:
        for server in made.values():
            stack.callback(server.crash)
            server.start()
        yield made


@pytest.fixture
async def shop(tmp_path, pair, servers):
    """Fulfilment also holds prepared transactions of another program and of another home."""
    async with project_on(tmp_path, pair["tracking"], servers.rabbitmq) as project:
        await project.db.execute("CREATE TABLE orders (id text); CREATE TABLE seen (counts int[])")
        project.home = project.env["ENLIST_DATABASE_URL"]
        project.other = await database_on(pair["fulfilment"], "CREATE TABLE orders (id text)")
        project.env["ENLIST_CONNECTION_FULFILMENT"] = project.other
        files = {"order": ORDER, "look": LOOK, "in_two_steps": IN_TWO_STEPS, "halt.py": HALT}
        for name, text in files.items():
            project.write(name, text)
        db = await asyncpg.connect(project.other)
        for name in STRANGERS:
            await db.execute(f"BEGIN; PREPARE TRANSACTION '{name}'")
        await db.close()
        yield project
        for name in STRANGERS:  # which fails if Enlist has touched it
            await ask(project.other, f"ROLLBACK PREPARED '{name}'")


async def halted_after(shop, step, package="order"):
    await shop.submit(package, id="a")
    return await halted(await shop.start("worker", env={"HALT_AFTER": step}))


async def orders(shop):
    return [await ask(url, "TABLE orders") for url in (shop.home, shop.other)]


async def settled(shop):
    await eventually(lambda: ask(shop.other, PREPARED), STRANGERS)
    await eventually(lambda: ask(shop.home, "SELECT id FROM enlist.decisions"), [])


async def bystander(shop):
    """A worker on another queue, so that it recovers without running the job again."""
    return await shop.start("worker", "--queue", f"{shop.queue}.other")


@pytest.mark.parametrize(
    ("step", "prepared", "outcome"),
    [
        (DECIDING, 0, []),
        (PREPARING, 1, []),
        (COMMITTING, 1, ["a"]),
        ("COMMIT PREPARED", 0, ["a"]),
        ("DELETE FROM enlist.decisions", 0, ["a"]),
    ],
)
async def test_another_worker_settles_what_a_killed_one_left(shop, step, prepared, outcome):
    await (await halted_after(shop, step)).kill()
    assert len(await ask(shop.other, PREPARED)) == len(STRANGERS) + prepared

    await bystander(shop)
    await settled(shop)
    assert await orders(shop) == [outcome, outcome]

    assert (await shop.run("order", id="a")).was_done == bool(outcome)
    assert await orders(shop) == [["a"], ["a"]]


@pytest.mark.parametrize("server", ["tracking", "fulfilment"])
@pytest.mark.parametrize("step", [PREPARING, COMMITTING])
async def test_a_server_crashes_while_a_transaction_is_prepared(shop, pair, server, step):
    worker = await halted_after(shop, step)
    await restart(pair[server])
    assert len(await ask(shop.other, PREPARED)) == len(STRANGERS) + 1
    worker.process.send_signal(signal.SIGCONT)

    assert await eventually(lambda: ask(shop.home, "TABLE seen")) == [[1, 1]]
    await settled(shop)
    assert await orders(shop) == [["a"], ["a"]]
    assert await ask(shop.home, "TABLE enlist.attempts") == []


@pytest.mark.parametrize(("step", "outcome"), [(PREPARING, []), (COMMITTING, ["a"])])
async def test_enlist_run_settles_what_an_earlier_run_left(shop, step, outcome):
    shop.write("order", f"{ORDER.rstrip()}\n      - {{python: 'halt:nothing'}}")
    run = await shop.start("run", "order", "--id", "a", env={"HALT_AFTER": step})
    await (await halted(run)).kill()
    await shop.run("look")
    assert await ask(shop.other, PREPARED) == STRANGERS
    assert await orders(shop) == [outcome, outcome]
    assert await shop.column("TABLE seen") == [[len(outcome)] * 2]


async def test_recovery_leaves_a_slow_workers_transaction_alone(shop):
    worker = await halted_after(shop, PREPARING)
    await shop.run("look")  # which sweeps first
    assert len(await ask(shop.other, PREPARED)) == len(STRANGERS) + 1
    worker.process.send_signal(signal.SIGCONT)
    await eventually(lambda: shop.column("TABLE seen"), [[0, 0], [1, 1]])


async def test_a_committed_job_neither_ends_nor_sends_until_fulfilment_has_followed(shop, pair):
    await (await halted_after(shop, COMMITTING)).kill()
    await asyncio.to_thread(pair["fulfilment"].crash)
    try:
        await (await shop.start("worker")).logs("has yet to follow")
        assert await shop.column("SELECT package FROM enlist.outbox") == ["look"]
        assert await shop.column("SELECT outcome FROM enlist.decisions") == ["commit"]
    finally:
        await asyncio.to_thread(pair["fulfilment"].start)
    assert await eventually(lambda: shop.column("TABLE seen")) == [[1, 1]]


async def test_a_worker_that_means_another_database_by_the_name_settles_nothing(shop, pair):
    await (await halted_after(shop, COMMITTING)).kill()
    shop.write("noop", "tasks: [{sql: SELECT 1}]")
    shop.env["ENLIST_CONNECTION_FULFILMENT"] = await database_on(pair["fulfilment"])
    await shop.run("noop")
    assert await shop.column("SELECT outcome FROM enlist.decisions") == ["commit"]

    shop.env["ENLIST_CONNECTION_FULFILMENT"] = shop.other
    await shop.run("noop")
    assert await orders(shop) == [["a"], ["a"]]


NO_SWEEP = """
    from enlist.transactions import recovery

    async def sweep(*_):
        return 0

    recovery.sweep = sweep
"""


async def test_a_job_resumed_after_a_two_database_commit_sees_it_in_both(shop):
    shop.write("order", ORDER.replace("- {submit: look}", ""))
    shop.write("no_sweep.py", NO_SWEEP)
    await (await halted_after(shop, COMMITTING, "in_two_steps")).kill()
    await shop.start("worker")
    assert await eventually(lambda: shop.column("TABLE seen")) == [[1, 1]]


async def test_it_sees_it_also_if_that_commit_lands_after_the_job_has_resumed(shop):
    shop.write("order", ORDER.replace("- {submit: look}", ""))
    shop.write("no_sweep.py", NO_SWEEP)
    # The first task has a checkpoint; the second has none, and holds up the resumed job.
    wait = """tasks:
      - {name: first, sql: SELECT 1}
      - {name: wait, checkpoint: false, sql: SELECT pg_advisory_xact_lock(1)}"""
    shop.write("in_two_steps", IN_TWO_STEPS.replace("tasks:", wait))
    async with Proxy(shop.home) as proxy:
        commit = proxy.trap(DECIDING.encode())
        await shop.submit("in_two_steps", id="a")
        env = {"HALT_AFTER": PREPARING, "ENLIST_DATABASE_URL": proxy.url}
        first = await shop.start("worker", env=env)
        link = await commit
        link.is_silent = False
        await halted(first)
        link.is_silent = True  # so its transaction outlives the worker
        await first.kill()

        await shop.db.execute("SELECT pg_advisory_lock(1)")
        await shop.start("worker")
        await shop.until("SELECT count(*) FROM pg_locks WHERE NOT granted AND objid = 1", 1)
        link.server.transport.write(b"Q\0\0\0\x0bCOMMIT\0")
        await shop.until("SELECT count(*) FROM orders", 1)
        await shop.db.execute("SELECT pg_advisory_unlock(1)")
        assert await eventually(lambda: shop.column("TABLE seen")) == [[1, 1]]


async def test_a_failure_in_the_first_phase_leaves_the_order_in_neither(shop):
    await ask(shop.other, "ALTER TABLE orders ADD UNIQUE (id) DEFERRABLE INITIALLY DEFERRED")
    await ask(shop.other, "INSERT INTO orders VALUES ('a')")
    assert "duplicate key" in (await shop.run("order", id="a")).attempt.failure.error
    assert await orders(shop) == [[], ["a"]]


async def test_a_write_to_a_foreign_table_is_refused_since_it_cannot_be_prepared(shop):
    far = URL(shop.home)
    await ask(
        shop.other,
        f"""DO $$ BEGIN
        DROP TABLE orders;
        CREATE EXTENSION postgres_fdw;
        CREATE SERVER far FOREIGN DATA WRAPPER postgres_fdw
            OPTIONS (host '{far.host}', port '{far.port}', dbname '{far.name}');
        CREATE USER MAPPING FOR USER SERVER far
            OPTIONS (user '{far.user}', password '{far.password}');
        CREATE FOREIGN TABLE orders (id text) SERVER far;
        END $$""",
    )
    assert "foreign table" in (await shop.run("order", id="a")).attempt.failure.error
    assert await ask(shop.home, "TABLE orders") == []


async def test_a_failure_of_the_deciding_commit_undoes_the_prepared_transaction(shop):
    await shop.db.execute("ALTER TABLE orders ADD UNIQUE (id) DEFERRABLE INITIALLY DEFERRED")
    await shop.db.execute("INSERT INTO orders VALUES ('a')")
    assert "duplicate key" in (await shop.run("order", id="a")).attempt.failure.error
    assert await ask(shop.other, PREPARED) == STRANGERS
    assert await orders(shop) == [["a"], []]


async def test_prepared_transactions_that_are_off_are_reported_at_start(shop, own_postgres):
    server = own_postgres({"max_prepared_transactions": "0"})
    shop.env["ENLIST_CONNECTION_FULFILMENT"] = server.url
    await ask(server.url, "CREATE TABLE orders (id text)")
    cure = "ALTER SYSTEM SET max_prepared_transactions = 100;"
    assert cure in (await shop.worker()).log
    assert cure in (await shop.run("order")).attempt.failure.error
    assert not (await shop.run("look")).attempt.failure  # reading needs none
    assert await shop.column("TABLE seen") == [[0, 0]]
