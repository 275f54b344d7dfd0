"""A job submitted in the caller's transaction runs if that commits, and never otherwise."""

import json
import uuid
from decimal import Decimal
from urllib.parse import urlsplit

import asyncpg
import psycopg
import pytest
import sqlalchemy
from anyio import to_thread
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

import enlist
from enlist import job as wire
from enlist.settings import Settings

# Whatever a driver might take for a placeholder, and a number that a float would round.
AWKWARD = {"note": "it's 100% :sure, %s $1 \\ ? é\n", "amount": Decimal("12345678901234567890.10")}
NOTE = """
    parameters: {note: text, amount: decimal}
    tasks: [{name: write, sql: "INSERT INTO notes VALUES (:job_id, :note, :amount)"}]
"""


@pytest.fixture
async def shop(project):
    await project.db.execute("CREATE TABLE notes (id text, note text, amount numeric)")
    project.write("note", NOTE)
    return project


def blocking_libraries(url, client):
    def submit(name, connection):
        client.submit("note", AWKWARD, id=f"{name} undone", connection=connection)
        connection.rollback()
        client.submit_many("note", [AWKWARD], id=lambda _: name, connection=connection)
        connection.commit()

    with psycopg.connect(url) as connection:
        submit("psycopg", connection)
    engine = sqlalchemy.create_engine(url.replace("://", "+psycopg://", 1))
    with engine.connect() as connection, Session(engine) as session:
        submit("sqlalchemy connection", connection)
        submit("sqlalchemy session", session)
    with pytest.raises(enlist.InputError, match="Cannot submit on a Engine"):
        client.submit("note", AWKWARD, connection=engine)
    engine.dispose()


def django_library(url, client):
    import django
    from django.conf import settings
    from django.db import connection, transaction

    parts = urlsplit(url)
    place = {"HOST": parts.hostname, "PORT": parts.port, "NAME": parts.path[1:]}
    login = {"USER": parts.username, "PASSWORD": parts.password}
    settings.configure(
        DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", **place, **login}}
    )
    django.setup()
    with transaction.atomic():
        client.submit("note", AWKWARD, id="django", connection=connection)
        with transaction.atomic():
            client.submit("note", AWKWARD, id="django undone", connection=connection)
            transaction.set_rollback(True)
    connection.close()


async def async_libraries(url, db, client):
    async def submit(name, connection):
        await client.submit("note", AWKWARD, id=f"{name} undone", connection=connection)
        await connection.rollback()
        await client.submit("note", AWKWARD, id=name, connection=connection)
        await connection.commit()

    async with asyncpg.create_pool(url, min_size=1) as pool, pool.acquire() as pooled:
        await pooled.execute("BEGIN")
        await client.submit("note", AWKWARD, id="asyncpg undone", connection=pooled)
        await pooled.execute("ROLLBACK")
        with pytest.raises(enlist.InputError, match="Cannot submit on a Pool"):
            await client.submit("note", AWKWARD, connection=pool)
    async with db.transaction():
        await client.submit("note", AWKWARD, id="asyncpg", connection=db)
    async with await psycopg.AsyncConnection.connect(url) as connection:
        await submit("async psycopg", connection)
    engine = create_async_engine(url.replace("://", "+asyncpg://", 1))
    async with engine.connect() as connection, AsyncSession(engine) as session:
        await submit("async sqlalchemy connection", connection)
        await submit("async sqlalchemy session", session)
    await engine.dispose()


async def test_each_library_submits_in_its_transaction_with_no_broker_set(shop, database_url):
    for library in (blocking_libraries, django_library):
        await to_thread.run_sync(library, database_url, enlist.Client(settings=Settings()))
    await async_libraries(database_url, shop.db, enlist.AsyncClient(settings=Settings()))
    with pytest.raises(enlist.InputError, match=r"Use enlist\.AsyncClient"):
        enlist.Client(settings=Settings()).submit("note", AWKWARD, connection=shop.db)

    await shop.burst()
    names = ["psycopg", "sqlalchemy connection", "sqlalchemy session"]
    names += [*(f"async {name}" for name in names), "asyncpg", "django"]
    rows = await shop.db.fetch("SELECT * FROM notes")
    assert sorted(map(tuple, rows)) == [(name, *AWKWARD.values()) for name in sorted(names)]


async def test_a_trigger_submits_with_its_statement_and_python_submits_the_same_job(shop):
    await shop.db.execute("""
        CREATE TABLE drafts (id int, note text, amount numeric);
        CREATE FUNCTION announce() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            PERFORM enlist.submit('note', to_jsonb(NEW) - 'id', id => 'draft-' || NEW.id);
            RETURN NULL;
        END $$;
        CREATE TRIGGER announce AFTER INSERT ON drafts FOR EACH ROW EXECUTE FUNCTION announce();
    """)
    await shop.db.execute("BEGIN; INSERT INTO drafts VALUES (1, 'undone', 0); ROLLBACK")
    await shop.db.execute("INSERT INTO drafts VALUES (2, $1, $2)", *AWKWARD.values())
    async with enlist.AsyncClient(settings=shop.settings) as client:
        await client.submit("note", AWKWARD, id="draft-2")
    await shop.burst()
    rows = await shop.db.fetch("SELECT * FROM notes")
    assert list(map(tuple, rows)) == [("draft-2", *AWKWARD.values())]
    assert await shop.db.fetchval("SELECT count(*) FROM enlist.dead_letters") == 0


async def test_delay_and_queue_reach_the_outbox_from_a_role_with_no_right_on_its_tables(db):
    role = f"producer_{uuid.uuid4().hex}"
    await db.execute(f"""
        CREATE ROLE {role}; GRANT USAGE ON SCHEMA enlist TO {role};
        GRANT EXECUTE ON FUNCTION enlist.enqueue TO {role}; SET ROLE {role};
        SELECT enlist.submit('note', delay => '2 hours', queue => 'sql')
    """)
    client = enlist.AsyncClient(settings=Settings(queue="python"))
    await client.submit("note", delay="1h", connection=db)
    await db.execute("RESET ROLE")
    hours = "round(extract(epoch FROM due_at - now()) / 3600)"
    rows = await db.fetch(f"SELECT routing_key, {hours} FROM enlist.outbox ORDER BY id")
    assert list(map(tuple, rows)) == [("sql", 2), ("python", 1)]


async def test_sql_refuses_just_what_a_worker_would(db):
    def nested(depth):
        return '{"a":' * (depth - 1) + "[1]" + "}" * (depth - 1)

    submit = "SELECT enlist.submit($1, $2, id => $3)"
    await db.execute(submit, "note", nested(63), "é" * 127)
    assert wire.decode(await db.fetchval("SELECT body FROM enlist.outbox")).id == "é" * 127
    for arguments, complaint in [
        (("note", nested(64), None), "at most 64 levels"),
        (("note", "[]", None), "must be a JSON object"),
        (("note", json.dumps({"a": "x" * wire.MAX_BODY_BYTES}), None), "at most 8 MiB"),
        (("note", "{}", "é" * 128), "1 to 255 bytes"),
        (("note", "{}", ""), "1 to 255 bytes"),
        ((None, "{}", None), "needs the name of a package"),
    ]:
        with pytest.raises(asyncpg.PostgresError, match=complaint):
            await db.execute(submit, *arguments)


async def test_a_connection_to_another_database_is_refused_with_the_cure(project):
    url = urlsplit(project.env["ENLIST_DATABASE_URL"])._replace(path="/postgres").geturl()
    engine = sqlalchemy.create_engine(url.replace("://", "+psycopg://", 1))
    with engine.connect() as other, pytest.raises(enlist.InputError, match="home database"):
        enlist.Client(settings=Settings()).submit("note", connection=other)
    engine.dispose()
    async with await psycopg.AsyncConnection.connect(url) as other:
        with pytest.raises(enlist.InputError, match="home database"):
            await enlist.AsyncClient(settings=Settings()).submit("note", connection=other)
