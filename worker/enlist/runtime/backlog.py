"""The jobs that a worker holds and has not started, each waiting for a slot or for a batch."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from enlist import tracing
from enlist.runtime.arrivals import Arrival
from enlist.runtime.attempts import Runner
from enlist.runtime.batch import MAX_JOB_BYTES, Batcher
from enlist.runtime.tally import Tally
from enlist.transactions.transaction import Opening


class Backlog:
    def __init__(self, runner: Runner, tally: Tally, queues: list[str]) -> None:
        # A batcher stands here once for each of its lanes: a lane takes a slot as a job does.
        self._ready: deque[Arrival | Batcher] = deque()
        self._idle: list[asyncio.Future[None]] = []
        is_on = runner.settings.fast_path and not tracing.is_on()  # a trace has a span for each job
        self.batchers = {
            name: Batcher(plan, runner, tally, self._push)
            for name, plan in runner.catalog.items()
            if is_on and plan.is_atomic and plan.package.queue in (None, *queues)
        }

    def add(self, arrival: Arrival) -> None:
        batcher = self.batchers.get(arrival.job.package) if arrival.job and arrival.is_new else None
        if batcher and not batcher.is_resting and len(arrival.delivery.body) <= MAX_JOB_BYTES:
            batcher.waiting.append(arrival)
            self._open_lanes(batcher)
        else:
            self._push(arrival)

    def _push(self, item: Arrival | Batcher) -> None:
        self._ready.append(item)
        self._wake_slot()

    def _wake_slot(self) -> None:
        if self._idle and not (slot := self._idle.pop()).cancelled():
            slot.set_result(None)

    def _open_lanes(self, batcher: Batcher) -> None:
        while batcher.wants_lane:
            batcher.lanes += 1
            self._push(batcher)

    def close_lane(self, batcher: Batcher) -> None:
        batcher.lanes -= 1
        self._open_lanes(batcher)

    async def next(self) -> Arrival | Batcher:
        while not self._ready:
            self._idle.append(slot := asyncio.get_running_loop().create_future())
            await slot
        return self._ready.popleft()

    @contextmanager
    def lend_next(self, before: Arrival) -> Iterator[Opening | None]:
        """The first in line, if it is new and of the same package. It then returns to the front."""
        first = self._ready[0] if self._ready else None
        if not isinstance(first, Arrival) or not first.is_new or first.opening:
            first = None
        if not (first and first.job and first.plan is before.plan and first.queue == before.queue):
            yield None
            return
        self._ready.popleft()
        first.opening = Opening(first.job)
        try:
            yield first.opening
        finally:
            self._ready.appendleft(first)
            self._wake_slot()

    def __iter__(self) -> Iterator[Arrival]:
        for item in self._ready:
            if isinstance(item, Arrival):
                yield item
        for batcher in self.batchers.values():
            yield from batcher.waiting

    def longest_wait(self) -> float:
        """Of the jobs that could be given back."""
        now = time.monotonic()
        returnable = (a.delivery for a in self if not a.delivery.link.is_fixed)
        return now - min((delivery.arrived_at for delivery in returnable), default=now)

    def give_back(self, everything: bool = False) -> None:
        def keep(item: Arrival | Batcher) -> bool:
            if isinstance(item, Batcher) or (item.delivery.link.is_fixed and not everything):
                return True
            item.give_back()
            return False

        self._ready = deque(filter(keep, self._ready))
        for batcher in self.batchers.values():
            batcher.waiting = deque(filter(keep, batcher.waiting))
