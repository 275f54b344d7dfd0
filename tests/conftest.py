"""Real servers for the whole run, and a fresh database and queue for each test."""

import asyncio
import uuid
from contextlib import ExitStack

import asyncpg
import pytest

from enlist.local.postgres import Postgres
from enlist.local.servers import private_servers
from enlist.settings import Settings
from enlist.store import schema
from enlist.store.sessions import Databases
from tests.project import Project

TEMPLATE = "migrated"


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio", {"use_uvloop": True}


@pytest.fixture(scope="session")
def servers():
    """Shared, so no test may stop or reconfigure them; such a test starts its own."""
    with private_servers() as started:
        yield started


async def administer(postgres, statement):
    connection = await asyncpg.connect(postgres.url)
    try:
        await connection.execute(statement)
    finally:
        await connection.close()


async def migrate(url):
    async with Databases(Settings(database_url=url)) as databases:
        await schema.migrate(databases.home)


@pytest.fixture(scope="session")
def template(servers):
    async def prepare():
        await administer(servers.postgres, f"CREATE DATABASE {TEMPLATE}")
        await migrate(servers.postgres.url_for(TEMPLATE))

    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        runner.run(prepare())
    return TEMPLATE


@pytest.fixture
async def new_database(servers, template):
    """Makes migrated databases on the shared server, and returns each one's URL."""

    async def make():
        name = f"test_{uuid.uuid4().hex}"
        await administer(servers.postgres, f"CREATE DATABASE {name} TEMPLATE {template}")
        return servers.postgres.url_for(name)

    return make


@pytest.fixture
async def database_url(new_database):
    return await new_database()


@pytest.fixture
async def db(database_url):
    connection = await asyncpg.connect(database_url)
    yield connection
    connection.terminate()


@pytest.fixture
async def project(tmp_path, servers, database_url, db):
    """A user's folder, with its own database and queue."""
    made = Project(tmp_path, database_url, servers.rabbitmq.url, db)
    yield made
    await made.close()


@pytest.fixture
def own_postgres(tmp_path):
    """Starts servers that a test may crash, each with the settings given."""
    with ExitStack() as stack:

        def start(settings=None):
            server = Postgres(tmp_path / f"postgres-{uuid.uuid4().hex[:6]}", settings)
            stack.callback(server.crash)
            server.start()
            return server

        yield start
