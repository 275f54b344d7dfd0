"""The fast path: waiting jobs of one SQL package run in one round trip, each in its own commit.

It only succeeds or declines. A job that fails or runs long here is rolled back and handed to the
ordinary path at no cost in attempts. A batch is whatever is waiting; none waits to fill up.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import asyncpg

from enlist.errors import Outage, TaskError
from enlist.model.plan import Plan
from enlist.runtime.arrivals import Arrival
from enlist.runtime.attempts import Runner
from enlist.runtime.tally import Tally
from enlist.store.sessions import DRIVER_ERRORS, Session
from enlist.transactions.binding import CAST_SECONDS, as_iso, to_server
from enlist.transactions.procedure import BUDGET_SECONDS, Compiled, Unfit, compile_plan

log = logging.getLogger("enlist")

MAX_JOBS = 128
MAX_BYTES = 2**20
MAX_JOB_BYTES = 2**16  # for a larger job, round trips are the least of its cost
CUT_OFF_SECONDS = 3 * BUDGET_SECONDS
LONGEST_REST_SECONDS = 60
WAITING_JOB_SECONDS = 0.0004  # slower jobs mostly wait, for the disk or otherwise, and can overlap
CONFLICTS_HERE = 3

COMMITTED = """
    SELECT n FROM unnest($1::text[], $2::bytea[]) WITH ORDINALITY AS batch (job_id, digest, n)
    WHERE (SELECT state = 'done' AND digest = batch.digest FROM enlist.receipts
           WHERE job_id = batch.job_id COLLATE "C")
      AND NOT EXISTS (SELECT FROM enlist.decisions WHERE job_id = batch.job_id COLLATE "C")
"""


class Batcher:
    """One package's waiting jobs, and the lanes that run them."""

    def __init__(
        self, plan: Plan, runner: Runner, tally: Tally, decline: Callable[[Arrival], None]
    ) -> None:
        self.waiting: deque[Arrival] = deque()
        self.compiled: Compiled | None = None
        self.lanes = 0  # running, or queued for one of the worker's slots
        self._plan, self._runner, self._tally, self._decline = plan, runner, tally, decline
        self._most_lanes = 1.0
        self._job_seconds = self._quickest = BUDGET_SECONDS / 8
        self._compiled_until = self._rests_until = 0.0
        self._rest = 0.0
        self._conflicts: dict[Arrival, int] = {}

    @property
    def is_resting(self) -> bool:
        return bool(self._rests_until) and time.monotonic() < self._rests_until

    @property
    def wants_lane(self) -> bool:
        return self.lanes + 1 <= self._most_lanes and bool(self.waiting)

    async def run(self) -> None:
        """Run one batch. Every job in it is acknowledged, declined, or waiting again."""
        batch = self._take()
        if not batch:
            return
        home = self._runner.databases.home
        try:
            session = await home.acquire()
            is_clean = False
            try:
                await self._call(session, await self._compile(session), batch)
                if not self.waiting:  # now, no job has to wait for it
                    await self._compile(session, ahead=CAST_SECONDS / 5)
                is_clean = True
            finally:
                home.release(session) if is_clean else await home.restore(session)
        except Unfit as reason:
            if self._rest < float("inf"):
                log.info('"%s" is not batched, because of %s.', self._plan.package.name, reason)
            self._rest_for(float("inf"))
        except (Outage, TaskError, *DRIVER_ERRORS) as error:
            await self._recover(batch, error)
        finally:
            for arrival in reversed(batch):
                self._conflicts.pop(arrival, None)
                self._decline(arrival)

    def _take(self) -> list[Arrival]:
        most = min(MAX_JOBS, 1 + int(BUDGET_SECONDS / 2 / self._job_seconds))
        batch: list[Arrival] = []
        size = 0
        while self.waiting and len(batch) < most and size < MAX_BYTES:
            arrival = self.waiting.popleft()
            size += len(arrival.delivery.body)
            if arrival.delivery.link.is_open:
                batch.append(arrival)
        return batch

    async def _compile(self, session: Session, ahead: float = 0) -> Compiled:
        if self.compiled is None or time.monotonic() + ahead > self._compiled_until:
            # Cutting off a commit that waits for a standby would report it as durable.
            if session.database.facts["has_standbys"]:
                raise Unfit("synchronous standbys")
            self.compiled = None
            async with asyncio.timeout(10 * CUT_OFF_SECONDS):
                self.compiled = await compile_plan(session, self._plan, self._runner.queue_of)
            self._compiled_until = time.monotonic() + CAST_SECONDS
        return self.compiled

    async def _call(self, session: Session, compiled: Compiled, batch: list[Arrival]) -> None:
        rows = [arrival.variables or {} for arrival in batch]
        columns = [[to_server(as_iso(row[name])) for row in rows] for name in compiled.variables]
        started = time.monotonic()
        try:
            async with asyncio.timeout(CUT_OFF_SECONDS):
                reached, taken = await session.fetchrow(
                    compiled.call, *_identities(batch), *columns
                )
        finally:
            if compiled.sends:
                self._runner.on_sent()
        self._adapt((time.monotonic() - started) / reached)
        self.waiting.extendleft(reversed(batch[reached:]))
        del batch[reached:]
        for position in taken:
            batch[position - 1].is_new = False
        self._acknowledge(batch, lambda position: position not in taken)

    def _acknowledge(self, batch: list[Arrival], is_done: Callable[[int], bool]) -> None:
        """Leaves the others in `batch`."""
        others = []
        for position, arrival in enumerate(batch, 1):
            if is_done(position):
                arrival.delivery.acknowledge()
                if self._conflicts:
                    self._conflicts.pop(arrival, None)
            else:
                others.append(arrival)
        self._tally.count(
            self._plan.package.name, "done", self._job_seconds, len(batch) - len(others)
        )
        batch[:] = others

    def _adapt(self, job_seconds: float) -> None:
        """More lanes help while jobs mostly wait, and do not slow each other down."""
        self._job_seconds += (job_seconds - self._job_seconds) / 2
        self._quickest = min(self._quickest * 1.002, self._job_seconds)
        self._rest = 0
        slowdown, lanes = self._job_seconds / self._quickest, self._most_lanes
        if self._quickest < WAITING_JOB_SECONDS:
            lanes = min(2, lanes + 0.02)
        elif slowdown > 3:
            lanes = max(2, lanes - 1)
        elif slowdown < 2.2 and self.waiting:
            lanes += 1
        self._most_lanes = min(lanes, self._runner.settings.concurrency)

    async def _recover(self, batch: list[Arrival], error: Exception) -> None:
        """The call's answer is lost, so the receipts tell how far it came."""
        state = getattr(error, "sqlstate", "") or ""
        if self.compiled is None or not state:  # it cannot be compiled now, ran long or was cut
            log.debug('"%s" leaves the fast path for a while: %r', self._plan.package.name, error)
            self._rest_for(min(2 * self._rest + 1, LONGEST_REST_SECONDS))
            return
        if state.startswith(("42", "0A")):
            self._compiled_until = 0
            self._rest_for(min(2 * self._rest + 0.1, LONGEST_REST_SECONDS))
        with suppress(Outage, asyncpg.PostgresError):
            async with self._runner.databases.home.session() as db:
                committed = {row[0] for row in await db.fetch(COMMITTED, *_identities(batch))}
            self._acknowledge(batch, committed.__contains__)
            innocent = 1
            if state.startswith("40") and batch:
                self._most_lanes = max(1, self._most_lanes / 2)
                self._conflicts[batch[0]] = self._conflicts.get(batch[0], 0) + 1
                innocent = int(self._conflicts[batch[0]] > CONFLICTS_HERE)
            if not self.is_resting:
                self.waiting.extendleft(reversed(batch[innocent:]))
                del batch[innocent:]

    def _rest_for(self, seconds: float) -> None:
        self._rest, self._rests_until = seconds, time.monotonic() + seconds
        self._conflicts.clear()
        while self.waiting:
            self._decline(self.waiting.pop())


def _identities(batch: list[Arrival]) -> tuple[list[str], list[bytes]]:
    jobs = [arrival.job for arrival in batch if arrival.job]
    return [job.id for job in jobs], [job.digest for job in jobs]
