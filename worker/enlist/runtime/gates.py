"""What a job may have to wait for before it runs."""

import asyncio
import logging
import random
import time
from collections import deque

import anyio

from enlist.store.sessions import Database

log = logging.getLogger("enlist")

CALM_SECONDS = 1


class _Queue:
    """Admits waiters in order, each when its weight fits."""

    def __init__(self, limit: float) -> None:
        self.limit, self.used = limit, 0
        self._waiters: deque[tuple[int, asyncio.Future[None]]] = deque()

    def admits(self, weight: int) -> bool:
        return not self._waiters and self.used + weight <= self.limit

    async def enter(self, weight: int) -> None:
        if self.admits(weight):
            self.used += weight
            return
        admitted = asyncio.get_running_loop().create_future()
        self._waiters.append((weight, admitted))
        try:
            await admitted
        except asyncio.CancelledError:
            self.leave(0 if admitted.cancelled() else weight)
            raise

    def leave(self, weight: int) -> None:
        self.used -= weight
        while self._waiters:
            weight, admitted = self._waiters[0]
            if not admitted.cancelled():
                if self.used + weight > self.limit:
                    return
                self.used += weight
                admitted.set_result(None)
            self._waiters.popleft()


class Throttle(_Queue):
    """How many jobs of a package run at once: halved by a conflict, and raised while none comes."""

    def __init__(self, most: int) -> None:
        super().__init__(most)
        self._most, self._halved_at = most, 0.0
        self._calm: asyncio.TimerHandle | None = None

    def back_off(self) -> None:
        # One collision shows as several conflicts.
        if time.monotonic() - self._halved_at > 0.01:
            self.limit, self._halved_at = max(1, self.limit / 2), time.monotonic()
            self._await_calm()

    def _await_calm(self) -> None:
        if self._calm:
            self._calm.cancel()
        self._calm = asyncio.get_running_loop().call_later(CALM_SECONDS, self._double)

    def _double(self) -> None:
        """Counted in finished jobs alone, a slow package would take hours to recover."""
        self.limit = min(self._most, self.limit * 2)
        self.leave(0)
        if self.limit < self._most:
            self._await_calm()

    async def __aenter__(self) -> None:
        await self.enter(1)

    async def __aexit__(self, *_: object) -> None:
        self.limit = min(self._most, self.limit + 0.1 / self.limit)
        self.leave(1)


class Solitude:
    """Lets a job that may have killed a worker run alone, so that a death has one suspect."""

    def __init__(self, most: int) -> None:
        queue = _Queue(most)
        self._passes = {False: _Pass(queue, 1), True: _Pass(queue, most)}
        self.admits = queue.admits

    def __call__(self, is_alone: bool) -> "_Pass":
        return self._passes[is_alone]


class _Pass:
    def __init__(self, queue: _Queue, weight: int) -> None:
        self._queue, self._weight = queue, weight

    async def __aenter__(self) -> None:
        await self._queue.enter(self._weight)

    async def __aexit__(self, *_: object) -> None:
        self._queue.leave(self._weight)


class Outages:
    """While the home database is away, jobs wait here and one of them asks after it."""

    def __init__(self, home: Database) -> None:
        self._home = home
        self._asking = asyncio.Lock()
        self.is_down = False

    def report(self, outage: Exception) -> None:
        if not self.is_down:
            log.warning("%s. Pausing; jobs stay queued.", str(outage).rstrip("."))
        self.is_down = True

    async def wait(self) -> None:
        async with self._asking:
            pause = 0.2
            while self.is_down:
                await anyio.sleep(random.uniform(pause / 2, pause))
                pause = min(pause * 2, 2)
                try:
                    async with self._home.session() as db:
                        await db.execute("DELETE FROM enlist.receipts WHERE false")
                except Exception:
                    continue
                self.is_down = False
                log.info("%s is back. Resuming.", self._home.title)
