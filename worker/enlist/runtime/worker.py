"""A worker: takes deliveries, runs `concurrency` jobs at once, and stops gracefully."""

import asyncio
import logging
import os
import socket
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import partial

import anyio

from enlist.broker import topology
from enlist.broker.consumer import Consumer
from enlist.broker.link import Delivery
from enlist.broker.publisher import Publisher
from enlist.errors import EnlistError, Outage
from enlist.model.catalog import Catalog
from enlist.runtime.arrivals import Arrival, Reader
from enlist.runtime.attempts import Runner
from enlist.runtime.backlog import Backlog
from enlist.runtime.chores import Chores
from enlist.runtime.gates import Outages, Solitude, Throttle
from enlist.runtime.job_path import JobPath
from enlist.runtime.relay import Relay
from enlist.runtime.setup import check_databases, queues_of
from enlist.runtime.tally import Tally
from enlist.settings import Settings
from enlist.store import outbox

log = logging.getLogger("enlist")

TICK_SECONDS = 0.1
IDLE_TICKS = 10
DOZE_SECONDS = 1
HOARDING_SECONDS = 0.5
MAX_WINDOW = 512
MAX_WAITING_BYTES = 32 * 2**20


class Worker:
    def __init__(self, settings: Settings, catalog: Catalog, queues: Sequence[str] = ()) -> None:
        self.queues, self.foreign, default = queues_of(settings, catalog, queues)
        self.settings = settings = replace(settings, queue=default)
        self.name = f"{socket.gethostname()}:{os.getpid()}"
        self.tally = Tally()
        self.running = 0
        self._stop, self._hurry, self._arrived = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._window = settings.concurrency

        throttles: dict[str, Throttle] = defaultdict(partial(Throttle, settings.concurrency))
        self.runner = Runner(settings, catalog, on_conflict=lambda p: throttles[p].back_off())
        home, urls = self.runner.databases.home, settings.broker
        self.publisher = Publisher(urls, settings.submit_timeout, "retries")
        self._relay_publisher = Publisher(urls, settings.submit_timeout, "outbox")
        self.relay = Relay(home, self._relay_publisher, settings.queue)
        self.runner.on_sent = self.relay.wake
        self.outages = Outages(home)
        self.consumer = Consumer(urls, self.queues, self.foreign, settings.concurrency, self._take)
        self._reader = Reader(catalog, self.queues + self.foreign)
        self._backlog = Backlog(self.runner, self.tally, self.queues)
        self._path = JobPath(
            *(self.runner, self.publisher, self.name, self.queues, self.tally, self.outages),
            *(Solitude(settings.concurrency), throttles, self._backlog, self._stop.is_set),
        )

    @property
    def is_ready(self) -> bool:
        return self.consumer.is_connected and not (self.outages.is_down or self._stop.is_set())

    @property
    def is_behind(self) -> bool:
        return self._backlog.longest_wait() > HOARDING_SECONDS

    def procedures(self) -> list[str]:
        return [b.compiled.name for b in self._backlog.batchers.values() if b.compiled]

    def stop(self) -> None:
        """Take nothing new, and finish within the grace period; a second call ends that period."""
        (self._hurry if self._stop.is_set() else self._stop).set()

    async def run(self, burst: bool = False) -> None:
        """Raises only before it has started: `Unreachable`, or `InputError`."""
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self.runner.databases)
            for closable in (self.publisher, self._relay_publisher, self.consumer):
                stack.push_async_callback(closable.close)
            await check_databases(self.runner, self.queues)
            await self.consumer.connect()
            await self.consumer.widen(self._window)
            log.info(
                "Worker %s is ready. Packages: %d. Jobs at once: %d. Queues: %s.",
                *(self.name, len(self.runner.catalog), self.settings.concurrency),
                ", ".join(self.queues + self.foreign),
            )
            chores = Chores(self)
            async with anyio.create_task_group() as group:
                for title, chore in chores.all().items():
                    group.start_soon(chores.repeat, title, chore)
                for _ in range(self.settings.concurrency):
                    group.start_soon(self._work)
                async with anyio.create_task_group() as steering:
                    steering.start_soon(self._steer, burst)
                    await self._stop.wait()
                    steering.cancel_scope.cancel()
                await self._drain()
                # A commit ignores cancellation, so one that hangs must lose its connection.
                asyncio.get_running_loop().call_later(3, self.runner.databases.close)
                group.cancel_scope.cancel()
            with anyio.move_on_after(2), suppress(Outage):
                await chores.leave()
        log.info("Worker %s has stopped.", self.name)

    def _take(self, delivery: Delivery) -> None:
        self._arrived.set()
        self._backlog.add(self._reader.read(delivery))

    async def _work(self) -> None:
        """One of the worker's slots."""
        while not self._stop.is_set():
            item, is_kept = await self._backlog.next(), False
            self.running += 1
            try:
                if isinstance(item, Arrival):
                    await self._path.follow(item)
                else:
                    async with self._path.solitude(is_alone=False):
                        await item.run()
            except Exception:
                log.exception("A job met an error in Enlist or its schema, and stays queued.")
                await anyio.sleep(1)
                # Another system's queue may drop a message that is returned again and again.
                is_kept = isinstance(item, Arrival) and item.delivery.link.is_fixed
            finally:
                self.running -= 1
                if isinstance(item, Arrival):
                    self._backlog.add(item) if is_kept else item.give_back()
                else:
                    self._backlog.close_lane(item)

    async def _steer(self, burst: bool) -> None:
        """Keep the connection up, and hold about as many jobs as the next tick will finish."""
        concurrency, quiet_ticks = self.settings.concurrency, 0
        while True:
            settled = self.tally.settled
            if quiet_ticks > IDLE_TICKS and not burst:
                self._arrived.clear()
                with anyio.move_on_after(DOZE_SECONDS):
                    await self._arrived.wait()
            await anyio.sleep(TICK_SECONDS)
            if not self.consumer.is_connected:
                self._backlog.give_back(everything=True)
                await self.consumer.reconnect()
            finished = self.tally.settled - settled
            sizes = [len(arrival.delivery.body) for arrival in self._backlog]
            quiet_ticks = 0 if finished or self.running or sizes else quiet_ticks + 1
            room = MAX_WAITING_BYTES // 2 // (max(sizes, default=0) + 1)
            wanted = concurrency + min(finished, MAX_WINDOW, room)
            is_idle = quiet_ticks == IDLE_TICKS and self._window > concurrency
            if self.is_behind:
                await self.consumer.pause()
                self._window = concurrency
                self._backlog.give_back()
            elif is_idle or sum(sizes) > MAX_WAITING_BYTES:
                await self.consumer.pause()
                self._window = wanted
            elif wanted > self._window * 1.3:
                self._window = wanted
            await self.consumer.widen(self._window)
            if burst and quiet_ticks >= 2 and await self._is_out_of_work():
                self.stop()

    async def _is_out_of_work(self) -> bool:
        settled = self.tally.settled
        if time.monotonic() < self.tally.retries_until:
            return False
        try:
            async with self.runner.databases.home.session() as db:
                if await outbox.any_unsent(db):
                    return False
            counts = [
                await self.publisher.ask(partial(topology.count, queue=q))
                for q in self.queues + self.foreign
            ]
        except EnlistError:
            return False
        await anyio.sleep(TICK_SECONDS)  # for a delivery that was on its way
        is_idle = settled == self.tally.settled and not (self.running or any(self._backlog))
        return is_idle and not any(count and count[0] for count in counts)

    async def _drain(self) -> None:
        if self.running:
            log.info(
                "Stopping: %d running jobs have %gs to finish.", self.running, self.settings.grace
            )
        with anyio.move_on_after(self.settings.grace):
            with anyio.move_on_after(2):
                await self.consumer.pause(everything=True)
            while self.running and not (self._hurry.is_set() or self.outages.is_down):
                self._backlog.give_back(everything=True)
                await anyio.sleep(0.02)
