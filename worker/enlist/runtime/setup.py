"""Which queues a worker consumes, `enlist migrate`, and what is checked before any job runs."""

import logging
from collections.abc import Sequence

import anyio

from enlist.broker import topology
from enlist.broker.publisher import Publisher
from enlist.errors import InputError, Outage
from enlist.job import read_queue_name
from enlist.model.catalog import Catalog
from enlist.runtime.attempts import Runner
from enlist.settings import HOME, Settings
from enlist.store import outbox, schema
from enlist.store.sessions import Database, Databases
from enlist.transactions.two_phase import cannot_prepare

log = logging.getLogger("enlist")


def queues_of(
    settings: Settings, catalog: Catalog, chosen: Sequence[str] = ()
) -> tuple[list[str], list[str], str]:
    """The job queues, other systems' queues, and the queue of packages that name none."""
    packages = [plan.package for plan in catalog.values()]
    own = [package.queue for package in packages if package.queue]
    foreign = [package.consume.queue for package in packages if package.consume]
    try:
        names = [
            read_queue_name(name)
            for name in dict.fromkeys(chosen or [settings.queue, *own, *foreign])
        ]
    except ValueError as error:
        raise InputError(f"--queue {error}.") from None
    if shared := {settings.queue, *own} & {*foreign}:
        raise InputError(f'"{min(shared)}" is both a job queue and a "consume" queue. Rename one.')
    queues = [name for name in names if name not in foreign]
    unclaimed = [name for name in queues if name not in own]
    default = settings.queue if settings.queue in queues or not unclaimed else unclaimed[0]
    return queues, [name for name in names if name in foreign], default


async def check_databases(runner: Runner, queues: Sequence[str] = ()) -> None:
    """Home must be ready. Another database's fault is reported, and holds up only its own jobs."""
    await schema.require_schema(runner.databases.home)
    if queues:
        routes = {name: runner.queue_of(name) for name in runner.catalog}
        async with runner.databases.home.session() as db:
            await outbox.route(
                db, {name: queue for name, queue in routes.items() if queue in queues}
            )

    async def look_at(database: Database) -> None:
        try:
            async with database.session():
                if fault := cannot_prepare(database):
                    log.error("%s", fault)
        except (Outage, InputError) as error:
            log.warning("%s. Jobs that need it will wait.", str(error).rstrip("."))

    async with anyio.create_task_group() as group:
        for database in runner.databases.values():
            if database.name != HOME:
                group.start_soon(look_at, database)


async def migrate(settings: Settings, catalog: Catalog) -> tuple[list[str], list[str]]:
    """Returns the migrations applied, and the queues that now exist."""
    async with Databases(settings) as databases:
        applied = await schema.migrate(databases.home)
    if not settings.broker_url:
        return applied, []
    queues, foreign, _ = queues_of(settings, catalog)
    publisher = Publisher(settings.broker, settings.submit_timeout, "migrate")
    try:
        for queue in queues + foreign:
            if queue in queues or not await publisher.ask(lambda c: topology.count(c, queue)):  # noqa: B023
                await publisher.declare(queue)
    finally:
        await publisher.close()
    return applied, queues + foreign
