"""What every worker does beside its jobs. None of it needs a leader."""

import logging
import random
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING

import anyio

from enlist.broker import topology
from enlist.errors import Outage, Unreachable
from enlist.model.package import Package
from enlist.runtime import schedules
from enlist.store import upkeep
from enlist.transactions import recovery

if TYPE_CHECKING:
    from enlist.runtime.worker import Worker

log = logging.getLogger("enlist")

BEAT_SECONDS = 5
SWEEP_SECONDS = 1
PRUNE_SECONDS = 60
PRUNING_SHARE = 0.05  # of the time, so that pruning leaves the database to the jobs

Chore = Callable[[], Awaitable[float | None]]


class Chores:
    def __init__(self, worker: "Worker") -> None:
        self.worker, self.home = worker, worker.runner.databases.home
        self._reported = (0, 0)
        self._ticking = anyio.Lock()  # or each schedule would take a connection of its own

    def all(self) -> dict[str, Chore]:
        """Each chore does one round, and returns the seconds until its next."""
        packages = [plan.package for plan in self.worker.runner.catalog.values()]
        return {
            "Relaying the outbox": self.worker.relay.step,
            "The heartbeat": self.beat,
            "Recovery": self.sweep,
            "Pruning": self.prune,
            **{
                f'The schedule of "{p.name}"': partial(self.tick, p) for p in packages if p.schedule
            },
        }

    async def repeat(self, title: str, chore: Chore) -> None:
        complaint = ""
        while True:
            try:
                pause, complaint = await chore(), ""
            except Exception as error:
                if isinstance(error, Outage):
                    self.worker.outages.report(error)
                    await self.worker.outages.wait()
                elif complaint != (complaint := f"{title} failed, and will go on trying: {error}"):
                    log.warning("%s", complaint, exc_info=not isinstance(error, Unreachable))
                pause = 1
            if pause:
                await anyio.sleep(pause)

    async def beat(self) -> float:
        worker, tally = self.worker, self.worker.tally
        totals = tally.total("done"), tally.total("retried", "dead")
        heartbeat = upkeep.Heartbeat(
            *(worker.runner.id, worker.name, worker.queues + worker.foreign),
            *(worker.settings.concurrency, worker.running, worker.procedures()),
        )
        async with self.home.session() as db:
            await upkeep.beat(
                db, heartbeat, totals[0] - self._reported[0], totals[1] - self._reported[1]
            )
        self._reported = totals
        return BEAT_SECONDS

    async def leave(self) -> None:
        await self.beat()
        async with self.home.session() as db:
            await upkeep.leave(db, self.worker.runner.id)

    async def sweep(self) -> float:
        await recovery.sweep(self.worker.runner.databases, SWEEP_SECONDS)
        return SWEEP_SECONDS if self.worker.settings.connections else PRUNE_SECONDS

    async def prune(self) -> float:
        keep = self.worker.settings.keep_receipts
        async with self.home.session() as db:
            queues = await upkeep.known_queues(db, self.worker.queues + self.worker.foreign)
        counts = {
            q: await self.worker.publisher.ask(partial(topology.count, queue=q)) for q in queues
        }
        # What this worker holds has left the queue's count, and has yet to look for its receipt.
        empty = [
            q for q, count in counts.items() if count and not count[0] and not self.worker.is_behind
        ]
        async with self.home.session() as db:
            await upkeep.record_queues(db, empty, [q for q, count in counts.items() if not count])
            started = time.monotonic()
            if await upkeep.prune(db, keep):
                return (time.monotonic() - started) / PRUNING_SHARE
            await upkeep.tidy(db)
        return random.uniform(0.5, 1) * max(1, min(PRUNE_SECONDS, keep))

    async def tick(self, package: Package) -> float:
        queue = self.worker.runner.queue_of(package.name)
        async with self._ticking:
            wait = await schedules.submit_due(self.home, package, queue)
        self.worker.relay.wake()
        return min(wait + 0.01, 60)
