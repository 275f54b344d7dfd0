"""One attempt at a package.

Whatever happens, a transaction that a task begins has ended when that task ends, and a final
failure is checkpointed before any edge leads on from it.
"""

import itertools
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import asdict, replace
from typing import Any, TypeVar

import anyio
from anyio.lowlevel import checkpoint as yield_to_others

from enlist.engine.order import End, Ending, run_in_order
from enlist.engine.outcomes import Failed, Failure, Outcome, Record
from enlist.engine.ports import Checkpoint, Journal
from enlist.engine.step import Step, Switch, Unit, Variables
from enlist.errors import Conflict, Interrupted, TaskError
from enlist.job import Job
from enlist.model.package import DEFAULT_TIMEOUT
from enlist.model.plan import Node, Plan, Role
from enlist.values import Typed, duration, freeze, thaw

T = TypeVar("T")
AnyStep = Step[Any]

CONFLICTS_IN_A_ROW = 10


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

    async def execute(self, plan: Plan, variables: Variables) -> Failure | None:
        """Returns None once the job's receipt is committed. Raises only `Interrupted`."""
        root: AnyStep = Step(self, plan.root, "", variables | self.built_in, {}, (Switch(),))
        return (await self._task(root)).failure

    def outcomes(self) -> dict[str, dict[str, Any]]:
        """By path, for each task that the run reached."""
        return {path[1:]: record.as_json() for path, record in self.records.items()}

    # One task, from its checkpoint to its outcome.

    async def _task(self, step: AnyStep) -> Ending:
        node = step.node
        record = self.records.get(node.path) or self.records.setdefault(node.path, Record())
        record.outcome, record.error, record.transaction = Outcome.STOPPED, None, step.unit
        overwritten: Variables = {}
        if node.has_checkpoint or node.is_watched:
            step.journals = (*step.journals, overwritten)
        started = time.perf_counter()
        try:
            record.outcome = await self._resume_or_run(step, record, overwritten)
        except Failed as failed:
            return await self._fail(step, record, failed.failure, overwritten)
        finally:
            record.seconds += time.perf_counter() - started
        return Ending(End.SKIPPED if record.outcome is Outcome.SKIPPED else End.SUCCESS)

    async def _resume_or_run(
        self, step: AnyStep, record: Record, overwritten: Variables
    ) -> Outcome:
        node, task = step.node, step.node.task
        if task.disabled:
            return Outcome.DISABLED
        if cause := step.stopped_by or step.doomed_by:
            raise Failed(cause)
        found = await self.journal.find(step.path) if node.remembers and node.path else None
        if found and found.state == "skipped":
            return Outcome.SKIPPED
        if found and found.state != "entered":
            data = found.data or {}
            for name, frozen in data.get("variables", {}).items():
                step.assign(name, thaw(frozen))
            if found.state == "failed":
                record.outcome = Outcome.RESUMED
                raise Failed(Failure(**data["failure"]))
            if await self._act(step, task.is_still_done, step, data.get("evidence")):
                return Outcome.RESUMED
            await self.journal.delete(step.path)
        record.runs, step.has_started = record.runs + 1, True
        condition = None if found else task.when
        if node.role is Role.STARTS:
            has_run = await self._in_transaction(step, condition, overwritten)
        elif node.role is Role.JOINS or (not node.is_leaf and node.path):
            has_run = (await self._perform(step, condition))[0]
        elif condition and not await self._holds(step, condition):
            has_run = False
        elif node.is_leaf and not task.is_autocommit:
            has_run = await self._in_transaction(step, None, overwritten)
        else:
            # An autocommit task, or a package with no transaction: the work, then its record.
            has_run, evidence = await self._perform(step, None)
            await self._in_transaction(step, None, overwritten, done=(True, evidence))
        if not has_run and node.keeps and not node.is_enclosed:
            self.journal.note(step.path, Checkpoint("skipped"))
        return Outcome.DONE if has_run else Outcome.SKIPPED

    async def _in_transaction(
        self,
        step: AnyStep,
        condition: str | None,
        overwritten: Variables,
        done: tuple[bool, Any] | None = None,
    ) -> bool:
        enclosing = step.enclosing
        for tries in itertools.count(1):
            unit = Unit(self.journal.transaction(step), step.variables, tries >= CONFLICTS_IN_A_ROW)
            step.unit, step.enclosing = unit, (*enclosing, unit)
            is_committed = False
            try:
                has_run, evidence = done or await self._perform(step, condition)
                if has_run:
                    await self._commit(step, unit, overwritten, evidence)
                    is_committed = True
                return has_run
            except Conflict:
                self.journal.start_over(step.path)
            finally:
                step.unit, step.enclosing = None, enclosing
                if not is_committed:
                    await unit.roll_back()
            if not done:
                step.variables.update(overwritten)
            await anyio.sleep(random.uniform(0, min(0.002 * 2**tries, 1)))
        raise AssertionError("the last try turns a conflict into a failure")

    async def _commit(
        self, step: AnyStep, unit: Unit, overwritten: Variables, evidence: Any
    ) -> None:
        try:
            if step.node.path:
                data = _written(step, overwritten) | ({"evidence": evidence} if evidence else {})
            else:
                data = self.result = step.node.package.result(step.lookup)
            await unit.transaction.commit(data)
        except Exception as error:
            raise self._as_failure(step, error) from error

    async def _perform(self, step: AnyStep, condition: str | None) -> tuple[bool, Any]:
        """Whether the condition held, and the task's evidence. The timeout excludes the commit."""
        node = step.node
        if node.timeout is None:
            return await self._perform_untimed(step, condition)
        with anyio.move_on_after(node.timeout):
            return await self._perform_untimed(step, condition)
        inside = (p for p, r in self.records.items() if r.outcome is Outcome.STOPPED and r.runs)
        running = max(
            (p for p in inside if p.startswith(f"{node.path}/")), key=len, default=node.path
        )
        what = "The task" if node.is_leaf else f'"{node.label}"'
        error = TaskError(f'{what} timed out after {duration(node.timeout)}. Raise its "timeout".')
        failed = self._as_failure(step, error)
        assert isinstance(failed, Failed)
        failed.failure.task = running[1:] or node.label
        raise failed

    async def _perform_untimed(self, step: AnyStep, condition: str | None) -> tuple[bool, Any]:
        node = step.node
        try:
            if step.unit and node.role is Role.STARTS:
                await step.unit.transaction.begin()
            if condition and not await self._holds(step, condition):
                return False, None
            if node.is_leaf:
                return True, await self._act(step, node.task.run, step)
            return True, await node.task.run(step)
        except Exception as error:
            raise self._as_failure(step, error) from None

    async def _holds(self, step: AnyStep, condition: str) -> bool:
        return await self._act(step, lambda: step.db.holds(condition))  # type: ignore[no-any-return]

    async def _act(self, step: AnyStep, action: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        """Run an action that may use the databases, and that another's failure may stop."""
        switches = (*step.switches, step.unit.doom) if step.unit else step.switches
        if not any(switch.failure for switch in switches):
            step.db = access = self.journal.access(step)
            with anyio.CancelScope() as scope:
                for switch in switches:
                    switch.scopes.add(scope)
                try:
                    return await action(*arguments)
                except Exception as error:
                    raise self._as_failure(step, access.explain(error)) from None
                finally:
                    for switch in switches:
                        switch.scopes.discard(scope)
                    await access.close()
        raise Failed(next(switch.failure for switch in switches if switch.failure))

    # Failure.

    def _as_failure(self, step: AnyStep, error: Exception) -> Exception:
        if isinstance(error, Conflict) and (not step.unit or step.unit.is_last_try):
            error = TaskError(str(error))
        if isinstance(error, Failed | Interrupted):
            return error
        failure = Failure.of(error, step.node.label)
        failure.is_final |= self.is_last or step.node.is_tolerant
        return Failed(failure)

    async def _fail(
        self, step: AnyStep, record: Record, failure: Failure, overwritten: Variables
    ) -> Ending:
        node, task = step.node, step.node.task
        was_recalled = record.outcome is Outcome.RESUMED
        record.outcome = Outcome.FAILED
        if failure.task == node.label:
            record.error = failure.error
        elif node.is_leaf and step.stopped_by:
            record.outcome = Outcome.STOPPED
        elif node.is_leaf:
            record.error = f'its transaction was doomed by "{failure.task}"'
        # The job will be a dead letter, so no other failure of this run will be retried either.
        self.is_last |= failure.is_final and not node.is_tolerant
        if task.fail_package:
            step.switches[-1].trip(failure)
        await self._doom(step.unit, failure)
        step.variables.update(_error_variables(failure))
        if node.handlers and step.has_started:
            await self._handle(step, failure)
        if not failure.is_final or step.stopped_by:
            return Ending(End.FAILED, failure)
        if node.keeps_failure and not was_recalled:
            data = _written(step, overwritten) | {"failure": asdict(failure)}
            await self.journal.save(step.path, Checkpoint("failed", data))
        return Ending(End.TOLERATED if task.continue_on_error else End.FAILED_FINALLY, failure)

    async def _doom(self, unit: Unit | None, failure: Failure) -> None:
        if unit:
            unit.doom.trip(failure)
            await unit.roll_back()

    async def _handle(self, step: AnyStep, failure: Failure) -> None:
        """Run `on_error`. Its own failure is recorded, and the first one stands."""
        outside = replace(step, unit=None, switches=(Switch(),), journals=())
        outside.local = step.local | _error_variables(failure)
        try:
            with anyio.move_on_after(DEFAULT_TIMEOUT):
                await self.siblings(outside, step.node.handlers, f"{step.path}/on_error")
        except Failed as failed:
            note = f'on_error failed too, in "{failed.failure.task}": {failed.failure.error}'
            failure.detail = f"{failure.detail or ''}\n{note}".strip()

    # What containers do.

    async def siblings(self, parent: AnyStep, nodes: list[Node], path: str) -> None:
        async def start(node: Node, handled: Failure | None) -> Ending:
            step = parent.below(node, path)
            if handled:
                step.local = step.local | _error_variables(handled)
            ending = await self._task(step)
            if ending.failure and ending.end is not End.TOLERATED:
                await self._doom(parent.unit, ending.failure)
            return ending

        def pass_over(node: Node, end: End) -> None:
            record = self.records.setdefault(node.path, Record())
            record.outcome = Outcome.SKIPPED if end is End.SKIPPED else Outcome.NOT_RUN

        failure = await run_in_order(nodes, start, pass_over)
        if failure := failure or parent.stopped_by or parent.doomed_by:
            raise Failed(failure)

    async def require(self, step: AnyStep) -> None:
        if failure := (await self._task(step)).failure:
            raise Failed(failure)

    async def turn(
        self, step: AnyStep, number: int, local: Variables, condition: str | None
    ) -> bool:
        await yield_to_others()
        path = f"{step.path}/#{number}"
        remembers = any(child.remembers for child in step.node.children)
        found = await self.journal.find(path) if condition and remembers else None
        if found and found.state == "skipped":
            return False
        if condition and not found and not await self._holds(step, condition):
            if remembers and step.node.keeps and step.node.role is Role.OUTSIDE:
                self.journal.note(path, Checkpoint("skipped"))
            return False
        await self.siblings(replace(step, local=step.local | local), step.node.children, path)
        return True

    async def frozen(self, step: AnyStep, make: Callable[[], Awaitable[Typed]]) -> Typed:
        if not any(child.remembers for child in step.node.children):
            return await make()
        if found := await self.journal.find(f"{step.path}/#"):
            return thaw(found.data)
        items = await make()
        self.journal.note(f"{step.path}/#", Checkpoint("list", freeze(items)))
        return items


def _written(step: AnyStep, overwritten: Variables) -> dict[str, Any]:
    variables = {name: freeze(step.variables[name]) for name in overwritten}
    return {"variables": variables} if variables else {}


def _error_variables(failure: Failure) -> Variables:
    return {"error": Typed("text", failure.error), "error_task": Typed("text", failure.task)}
