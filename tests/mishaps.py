"""What the tests of failure share: servers that may be crashed, and workers that stop midway."""

import asyncio
import uuid
from contextlib import asynccontextmanager

import asyncpg
import psutil

from tests.conftest import administer, migrate
from tests.project import Project, eventually

# A module for a project's definitions. After the first statement that contains HALT_AFTER, the
# process freezes, and the test then kills it or lets it go on.
HALT = """
    import os, signal
    from enlist.store.sessions import Session

    plain = Session.execute

    async def execute(self, query, *arguments, **options):
        tag = await plain(self, query, *arguments, **options)
        if (text := os.environ.get("HALT_AFTER")) and text in query:
            del os.environ["HALT_AFTER"]
            print("halted", flush=True)
            os.kill(os.getpid(), signal.SIGSTOP)
        return tag

    Session.execute = execute

    async def nothing(ctx):
        'For `enlist run`, which imports only the modules that its package names.'
"""


async def halted(process):
    await process.logs("halted")
    await eventually(psutil.Process(process.process.pid).status, psutil.STATUS_STOPPED)
    return process


async def ask(url, query):
    """A query's first column, over a connection of its own, which no crash has broken."""
    db = await asyncpg.connect(url)
    try:
        return [row[0] for row in await db.fetch(query)]
    finally:
        db.terminate()


async def database_on(server, *statements):
    name = f"test_{uuid.uuid4().hex}"
    await administer(server, f"CREATE DATABASE {name}")
    for statement in statements:
        await ask(server.url_for(name), statement)
    return server.url_for(name)


@asynccontextmanager
async def project_on(folder, postgres, rabbitmq):
    url = await database_on(postgres)
    await migrate(url)
    project = Project(folder, url, rabbitmq.url, await asyncpg.connect(url))
    try:
        yield project
    finally:
        project.db.terminate()
        await project.close()


async def restart(server):
    await asyncio.to_thread(server.crash)
    await asyncio.to_thread(server.start)
