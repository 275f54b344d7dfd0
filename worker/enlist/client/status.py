"""The state of the whole system, for the command and the console alike."""

from functools import partial
from typing import Any

from enlist.broker import topology
from enlist.broker.publisher import Publisher
from enlist.errors import Unreachable
from enlist.settings import Settings
from enlist.store import overview
from enlist.store.sessions import Databases
from enlist.transactions import recovery

BROKER_SECONDS = 5
DOUBT_SECONDS = 1  # a younger transaction is simply committing


async def status(settings: Settings, databases: Databases) -> dict[str, Any]:
    """An unreachable broker leaves its counts None, and is told in `broker_error`."""
    async with databases.home.session() as db:
        found = await overview.counts(db, settings.queue)
    found["in_doubt"] = await recovery.in_doubt(databases, DOUBT_SECONDS)
    found["broker_error"] = None
    if settings.broker_url:
        publisher = Publisher(settings.broker, BROKER_SECONDS, "status")
        try:
            for queue in found["queues"]:
                counts = await publisher.ask(partial(topology.count, queue=queue["name"]))
                queue["ready"], queue["consumers"] = counts or (0, 0)
        except Unreachable as error:
            found["broker_error"] = str(error)
        finally:
            await publisher.close()
    return found
