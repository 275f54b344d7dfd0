"""One job's path: claim its receipt, run its package, commit, acknowledge.

A delivery is acknowledged only after a commit has decided its job, or after the broker or the
outbox has stored a copy of it. Until then it is held, so a crash at any line leaves it queued.
"""

import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import assert_never

import anyio

from enlist import tracing
from enlist.broker import properties
from enlist.broker.publisher import NEW_QUEUE_SECONDS, Publisher
from enlist.engine.outcomes import Failure
from enlist.errors import Claimed, EnlistError, Interrupted, Lost, Outage
from enlist.job import Job, Message
from enlist.runtime.arrivals import Arrival
from enlist.runtime.attempts import Attempt, Runner
from enlist.runtime.backlog import Backlog
from enlist.runtime.gates import Outages, Solitude, Throttle
from enlist.runtime.policy import DEATHS_ALONE, UNKNOWN, Action, Decision, decide
from enlist.runtime.tally import Tally
from enlist.store import dead_letters, jobs, outbox, receipts
from enlist.store.receipts import Receipt
from enlist.transactions import recovery
from enlist.transactions.transaction import Opening
from enlist.values import duration

log = logging.getLogger("enlist")

DONE = Decision(Action.ACKNOWLEDGE)
REFUSAL_SECONDS = 30  # once the broker has failed to store a retry, it is left alone for so long


@dataclass
class JobPath:
    runner: Runner
    publisher: Publisher
    name: str
    queues: list[str]
    tally: Tally
    outages: Outages
    solitude: Solitude
    throttles: dict[str, Throttle]
    backlog: Backlog
    is_stopping: Callable[[], bool]
    _refused_until: float = field(default=0, init=False)
    _first_used: dict[tuple[str, float | None], float] = field(default_factory=dict, init=False)

    async def follow(self, arrival: Arrival) -> None:
        """Returns once the delivery is settled, or its channel has gone."""
        delivery, count = arrival.delivery, 0
        kind: type[Interrupted] | None = None
        while delivery.link.is_open and not self.is_stopping():
            try:
                decision = await self._advance(arrival)
                count = 0
            except Interrupted as interruption:
                count, kind = count + 1 if type(interruption) is kind else 1, type(interruption)
                decision = self._interrupted(arrival, interruption, count)
            arrival.is_new, arrival.variables = False, None
            match decision.action:
                case Action.ACKNOWLEDGE | Action.DEAD_LETTER:
                    return delivery.acknowledge()
                case Action.POSTPONE:
                    # Copy first: a crash here leaves two messages, and the receipt lets only one
                    # commit. The other order could leave none.
                    if await self._copy(arrival, arrival.queue, decision.delay):
                        return delivery.acknowledge()
                case Action.PAUSE:
                    await self.outages.wait()
                case Action.RERUN | Action.CHARGE:
                    await anyio.sleep(0.02 * count)
                case _:
                    assert_never(decision.action)
        return delivery.give_back()

    async def _advance(self, arrival: Arrival) -> Decision:
        job, plan, home = arrival.job, arrival.plan, self.runner.databases.home
        if job is None:
            assert arrival.unreadable
            return await self._file(arrival, arrival.unreadable.reason, str(arrival.unreadable))
        if plan and self.belongs_elsewhere(arrival):
            is_copied = await self._copy(arrival, self.runner.queue_of(job.package), None)
            return DONE if is_copied else Decision(Action.RERUN)

        # Nearly every job ends here: its one transaction claims a receipt that nobody has.
        if arrival.is_new:
            with suppress(Claimed):
                attempt = await self._run(arrival, job, None)
                if not attempt.failure:
                    return DONE
                async with self.runner.locks.hold(job.id):
                    return await self._record(arrival, job, attempt)

        async with home.session() as db:
            receipt = await receipts.find(db, job.id)
        if receipt and receipt.state != "pending":
            return await self._decided(arrival, job, receipt)
        async with self.runner.locks.hold(job.id):
            async with home.session() as db:
                receipt = await receipts.open_receipt(db, job, self.runner.id)
            if receipt.state != "pending" or not receipt.is_for(job):
                return await self._decided(arrival, job, receipt)
            if receipt.has_decision:
                await recovery.finish_job(self.runner.databases, job.id)
            if receipt.unspent_delay:  # or each duplicate would use up an attempt at once
                self._expect_retry(arrival, receipt.unspent_delay)
                return Decision(Action.POSTPONE, receipt.unspent_delay)
            attempt = await self._resume(arrival, job, receipt)
            return await self._record(arrival, job, attempt) if attempt.failure else DONE

    def belongs_elsewhere(self, arrival: Arrival) -> bool:
        """A producer need not know that a package has a queue of its own."""
        queue = arrival.plan and arrival.plan.package.queue
        return bool(queue) and queue not in self.queues and not arrival.delivery.link.is_fixed

    async def _decided(self, arrival: Arrival, job: Job, receipt: Receipt) -> Decision:
        if not (receipt.is_for(job) or await self._was_edited(job)):
            why = (
                "This id already belongs to a job with another package or other parameters "
                "(a number differs from the same digits in quotes). "
                "Give each job its own id; to run this one, replay it with --new-id."
            )
            return await self._file(arrival, "id_conflict", why)
        if receipt.has_decision:
            await recovery.finish_job(self.runner.databases, job.id)
        self._count(job.package, "duplicate")
        return DONE

    async def _was_edited(self, job: Job) -> bool:
        async with self.runner.databases.home.session() as db:
            return await jobs.was_edited(db, job.id, job.digest)

    async def _resume(self, arrival: Arrival, job: Job, receipt: Receipt) -> Attempt:
        """Run a job that may have been here before, and may be what killed its last worker."""
        if arrival.obstacle:
            return Attempt(arrival.obstacle)
        # The first death proves nothing, since the job ran beside others.
        if receipt.deaths > DEATHS_ALONE:
            why = (
                f"{DEATHS_ALONE} workers died while they ran only this job. "
                "Look for a crash or a lack of memory."
            )
            return Attempt(Failure(None, why, reason="killed_worker", is_final=True))
        return await self._run(arrival, job, receipt)

    async def _run(self, arrival: Arrival, job: Job, receipt: Receipt | None) -> Attempt:
        plan, headers = arrival.plan, arrival.delivery.headers
        assert plan
        variables = arrival.variables or plan.package.bind(job.parameters)
        is_marked = bool(receipt and (receipt.deaths or arrival.delivery.is_redelivered))
        throttle = self.throttles[job.package]

        def next_job() -> AbstractContextManager[Opening | None]:
            is_clear = not receipt and throttle.admits(0) and self.solitude.admits(0)
            return self.backlog.lend_next(arrival) if is_clear else nullcontext()

        if arrival.opening and not (throttle.admits(1) and self.solitude.admits(1)):
            arrival.opening.drop()  # no transaction stays open while its job waits
        async with throttle, self.solitude(bool(receipt and receipt.deaths)):
            if self.is_stopping():
                raise Claimed
            started, is_done = time.monotonic(), False
            try:
                if is_marked:
                    await self._mark(job, is_running=True)
                with tracing.job_span(job.package, job.id, headers):
                    attempt = await self.runner.attempt(
                        job, plan, variables, receipt, False, arrival.opening, next_job
                    )
                    if attempt.failure:
                        tracing.mark_failed(attempt.failure.error)
                is_done = not attempt.failure
            finally:
                if is_marked and not is_done:  # a worker that lives to say so has not died of it
                    with anyio.move_on_after(2, shield=True), suppress(Outage):
                        await self._mark(job, is_running=False)
        if is_done:
            self.tally.count(job.package, "done", time.monotonic() - started)
        return attempt

    async def _mark(self, job: Job, is_running: bool) -> None:
        async with self.runner.databases.home.session() as db:
            await receipts.mark_start(db, job.id, self.runner.id if is_running else None)

    async def _record(self, arrival: Arrival, job: Job, attempt: Attempt) -> Decision:
        """Count a failed attempt and, if it was the last, make the dead letter in that commit."""
        failure = attempt.failure
        assert failure
        details = attempt.details(self.name) | {"reason": failure.reason}
        async with self.runner.databases.home.transaction() as db:
            count = number = await receipts.record_attempt(db, job, details)
            # Meanwhile, another copy may have decided the job, or have counted this same attempt.
            if count is None or (attempt.run and count != attempt.run.attempt):
                raise Claimed
            if failure.reason == UNKNOWN:
                count = await receipts.count_attempts(db, job.id, UNKNOWN)
            decision = decide(failure, count, arrival.policy)
            if decision.action is Action.POSTPONE:
                await receipts.note_delay(db, job.id, decision.delay)
            if decision.action is Action.DEAD_LETTER:
                letter = arrival.dead_letter(decision.reason, failure.error, failure.task)
                await dead_letters.bury(db, letter)
                await dead_letters.add(db, letter, owns_receipt=True)
        if arrival.plan:
            arrival.obstacle = None
        if decision.action is Action.DEAD_LETTER:
            self._report(job.id, job.package, failure, number, f"dead letter ({decision.reason})")
        else:
            self._report(
                job.id, job.package, failure, number, f"retry in {duration(decision.delay)}"
            )
            self._expect_retry(arrival, decision.delay)
        return decision

    def _expect_retry(self, arrival: Arrival, delay: float) -> None:
        if arrival.policy.attempts is not None:  # or a burst might never end
            self.tally.expect_retry(delay)

    async def _file(self, arrival: Arrival, reason: str, why: str) -> Decision:
        """Make a dead letter of a message that owns no receipt."""
        letter = arrival.dead_letter(reason, why)
        async with self.runner.databases.home.transaction() as db:
            await dead_letters.add(db, letter, owns_receipt=False)
        self._report(
            letter.job_id, letter.package, Failure(None, why), None, f"dead letter ({reason})"
        )
        return Decision(Action.DEAD_LETTER)

    def _interrupted(self, arrival: Arrival, interruption: Interrupted, count: int) -> Decision:
        decision = decide(interruption, count, arrival.policy)
        if decision.action is Action.PAUSE:
            self.outages.report(interruption)
        elif not isinstance(interruption, Claimed):
            level = logging.WARNING if isinstance(interruption, Lost | Outage) else logging.DEBUG
            log.log(
                level,
                "job %s waits, at no cost in attempts: %s",
                arrival.job and arrival.job.id,
                interruption,
            )
        if decision.action is Action.CHARGE:
            arrival.obstacle = Failure.of(interruption, None)
        if decision.action is Action.POSTPONE:
            self.tally.expect_retry(decision.delay)
        return decision

    async def _copy(self, arrival: Arrival, queue: str, delay: float | None) -> bool:
        """Have the message delivered again. False if neither server can store it now."""
        assert arrival.job
        delivery = arrival.delivery
        copy = Message(
            queue,
            delivery.body,
            arrival.job.id,
            "",
            properties.copyable(delivery.headers),
        )
        if time.monotonic() > self._refused_until:
            first_used = self._first_used.setdefault((queue, delay), anyio.current_time())
            try:
                await self.publisher.send_jobs([copy], queue, delay)
            except EnlistError as error:
                log.warning("%s. Retries wait in the outbox.", str(error).rstrip("."))
                self._refused_until = time.monotonic() + REFUSAL_SECONDS
            else:
                # Whoever creates a queue waits for it, but that may have been another worker.
                await anyio.sleep_until(first_used + NEW_QUEUE_SECONDS)
                return True
        if not delivery.link.is_open:  # the broker still has the original
            return False
        # Held instead, failing jobs would fill every slot, and only draining ends a memory alarm.
        copy.routing_key = queue
        package = None if delivery.link.is_fixed else arrival.job.package
        try:
            async with self.runner.databases.home.session() as db:
                await outbox.add(db, copy, package, delay or 0)
        except Outage as outage:
            self.outages.report(outage)
            await self.outages.wait()
            return False
        return True

    def _count(self, package: str | None, outcome: str) -> None:
        """Any producer can invent a package's name, so only known ones become labels."""
        self.tally.count(package if package and package in self.runner.catalog else "", outcome)

    def _report(
        self,
        job_id: str | None,
        package: str | None,
        failure: Failure,
        number: int | None,
        fate: str,
    ) -> None:
        is_dead = fate.startswith("dead")
        self._count(package, "dead" if is_dead else "retried")
        facts = {"job_id": job_id, "package": package, "task": failure.task, "attempt": number}
        shown = " ".join(
            f"{key.removesuffix('_id')}={value}" for key, value in facts.items() if value
        )
        log.log(
            logging.ERROR if is_dead else logging.WARNING,
            "%s failed, %s: %s",
            *(shown or "a message", fate, failure.error),
            extra={"facts": {**facts, "error": failure.error, "outcome": fate}},
        )
