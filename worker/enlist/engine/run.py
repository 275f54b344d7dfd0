"""One attempt at a package: each task from its checkpoint to its outcome.

A final failure is checkpointed before any edge leads on from it.
"""

import time
from collections.abc import Awaitable, Callable
from dataclasses import asdict, replace
from typing import Any

import anyio
from anyio.lowlevel import checkpoint as yield_to_others

from enlist.engine.freezing import freeze, thaw
from enlist.engine.order import End, Ending, run_in_order
from enlist.engine.outcomes import Failed, Failure, Outcome, Record
from enlist.engine.ports import Checkpoint, Journal
from enlist.engine.step import AnyStep, Step, Switch, Variables
from enlist.engine.work import act, holds, work
from enlist.job import Job
from enlist.model.package import DEFAULT_TIMEOUT
from enlist.model.plan import Node, Plan, Role
from enlist.values import Typed

MAX_UNSAVED_NOTES = 1000

_SUCCESS, _SKIPPED = Ending(End.SUCCESS), Ending(End.SKIPPED)


class Run:
    def __init__(self, job: Job, attempt: int, is_last: bool, journal: Journal) -> None:
        self.job, self.attempt, self.is_last, self.journal = job, attempt, is_last, journal
        self.built_in: Variables = {
            "job_id": Typed("text", job.id),
            "attempt": Typed("int", attempt),
            "scheduled_at": Typed("timestamp", job.scheduled_at),
        }
        self.records: dict[str, Record] = {}
        self.result: Any = None
        self.branches = True
        self._notes = 0

    async def execute(self, plan: Plan, variables: Variables) -> Failure | None:
        """Returns None once the job's receipt is committed. Raises only `Interrupted`."""
        self.branches = plan.branches
        root: AnyStep = Step(self, plan.root, "", variables | self.built_in, {}, (Switch(),))
        return (await self.task(root)).failure

    def outcomes(self) -> dict[str, dict[str, Any]]:
        """By path, for each task that the run reached."""
        return {path[1:]: record.as_json() for path, record in self.records.items()}

    def running_below(self, node: Node) -> Node:
        """The innermost task that had not ended when this one was cut off."""
        for child in node.children:
            if (record := self.records.get(child.path)) and record.is_running:
                return self.running_below(child)
        return node

    # One task.

    async def task(self, step: AnyStep) -> Ending:
        node = step.node
        record = self.records.get(node.path) or self.records.setdefault(node.path, Record())
        if node.has_checkpoint or node.keeps_failure:
            step.overwritten = {}
            step.ledgers = (*step.ledgers, step.overwritten)
        record.is_running, started = True, time.perf_counter()
        try:
            outcome = await self._resume_or_run(step)
        except Failed as failed:
            return await self._fail(step, record, failed.failure)
        finally:
            record.seconds += time.perf_counter() - started
            record.runs += step.has_started
        record.end(outcome, step.unit)
        return _SKIPPED if outcome is Outcome.SKIPPED else _SUCCESS

    async def _resume_or_run(self, step: AnyStep) -> Outcome:
        node = step.node
        if node.task.disabled:
            return Outcome.DISABLED
        if cause := step.halted_by:
            raise Failed(cause)
        # Any task may have one: the package's transactions may have been edited since.
        found = await self.journal.find(step.path) if step.may_recall else None
        step.may_recall = found is not None
        if found and (outcome := await self._recall(step, found)):
            return outcome
        # A task with a checkpoint below it has passed its condition before.
        if await work(step, None if found else node.task.when):
            return Outcome.DONE
        if node.keeps and not node.is_enclosed:
            await self._note(step.path, Checkpoint("skipped"))
        return Outcome.SKIPPED

    async def _recall(self, step: AnyStep, found: Checkpoint) -> Outcome | None:
        """What an earlier attempt made of the task, or None if it must run."""
        if found.state == "entered":
            return None
        if found.state == "skipped":
            return Outcome.SKIPPED
        data = found.data or {}
        for name, frozen in data.get("variables", {}).items():
            step.assign(name, thaw(frozen))
        if found.state == "failed":
            step.recalled = Failure(**data["failure"])
            raise Failed(step.recalled)
        if await act(step, step.node.task.is_still_done, step, data.get("evidence")):
            return Outcome.RESUMED
        await self.journal.delete(step.path)
        return None

    async def _note(self, path: str, checkpoint: Checkpoint) -> None:
        """A long loop may skip every task, and its notes must not pile up in memory."""
        self._notes += 1
        if self._notes % MAX_UNSAVED_NOTES:
            self.journal.note(path, checkpoint)
        else:
            await self.journal.save(path, checkpoint)

    async def _fail(self, step: AnyStep, record: Record, failure: Failure) -> Ending:
        node, task = step.node, step.node.task
        is_victim = node.is_leaf or not (step.has_started or step.recalled)
        if failure.task == node.label:
            record.end(Outcome.FAILED, error=failure.error)
        elif is_victim and step.stopped_by:
            record.end(Outcome.STOPPED)
        else:
            doomed = f'its transaction was doomed by "{failure.task}"'
            record.end(Outcome.FAILED, error=doomed if is_victim else None)
        # The job will be a dead letter, so no other failure of this run will be retried either.
        self.is_last |= failure.is_final and not node.is_tolerant
        if task.fail_package:
            step.switches[-1].trip(failure)
        for unit in step.at_stake:
            unit.doom.trip(failure)
        for unit in reversed(step.at_stake):
            await unit.roll_back()
        for name, value in _error_variables(failure).items():
            step.write(name, value)
        if node.handlers and step.has_started:
            await self._handle(step, failure)
        if not failure.is_final or step.stopped_by:
            return Ending(End.FAILED, failure)
        if node.keeps_failure and not step.recalled:
            data = step.checkpoint_data() | {"failure": asdict(failure)}
            await self.journal.save(step.path, Checkpoint("failed", data))
        return Ending(End.TOLERATED if task.continue_on_error else End.FAILED_FINALLY, failure)

    async def _handle(self, step: AnyStep, failure: Failure) -> None:
        """Run `on_error`. Its own failure is recorded, and the first one stands."""
        outside: AnyStep = Step(
            self,
            step.node,
            f"{step.path}/on_error",
            step.variables,
            step.local | _error_variables(failure),
            (Switch(),),
            enclosing=step.enclosing,
            may_recall=False,
        )
        try:
            with anyio.move_on_after(DEFAULT_TIMEOUT):
                await self.siblings(outside, step.node.handlers)
        except Failed as failed:
            note = f'on_error failed too, in "{failed.failure.task}": {failed.failure.error}'
            failure.detail = f"{failure.detail or ''}\n{note}".strip()

    # What containers do.

    async def siblings(self, parent: AnyStep, nodes: list[Node]) -> None:
        def start(node: Node, handled: Failure | None) -> Awaitable[Ending]:
            step = parent.below(node)
            if handled:
                step.local = step.local | _error_variables(handled)
            return self.task(step)

        if failure := await run_in_order(nodes, start, self._skip) or parent.halted_by:
            raise Failed(failure)

    def _skip(self, node: Node) -> None:
        self.records.setdefault(node.path, Record()).end(Outcome.SKIPPED)

    async def turn(
        self, loop: AnyStep, number: int, local: Variables, condition: str | None
    ) -> bool:
        await yield_to_others()  # a turn may have nothing else to wait for
        node, path = loop.node, f"{loop.path}/#{number}"
        found = await self.journal.find(path) if loop.may_recall else None
        if found and found.state == "skipped":
            return False
        if condition and not found and not await holds(loop, condition):
            if node.keeps and node.role is Role.OUTSIDE and not node.is_enclosed:
                await self._note(path, Checkpoint("skipped"))
            return False
        turn = replace(loop, path=path, local=loop.local | local, may_recall=found is not None)
        await self.siblings(turn, node.children)
        return True

    async def frozen(self, loop: AnyStep, make: Callable[[], Awaitable[Typed]]) -> Typed:
        path = f"{loop.path}/#"
        if loop.may_recall and (found := await self.journal.find(path)):
            return thaw(found.data)
        items = await make()
        if any(child.remembers for child in loop.node.children):
            await self._note(path, Checkpoint("list", freeze(items)))
        return items


def _error_variables(failure: Failure) -> Variables:
    return {"error": Typed("text", failure.error), "error_task": Typed("text", failure.task)}
