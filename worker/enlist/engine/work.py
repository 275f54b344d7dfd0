"""Doing a task's work: in its transaction, within its timeout, and only until it is stopped.

Whatever happens, a transaction that a task begins has ended when that task ends.
"""

import random
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import anyio

from enlist.engine.outcomes import Failed, Failure
from enlist.engine.step import AnyStep, Unit
from enlist.errors import Conflict, Interrupted, TaskError
from enlist.model.plan import Role
from enlist.values import duration

T = TypeVar("T")

CONFLICTS_IN_A_ROW = 10
FREE_TRIES = 2
_NOTHING = nullcontext()


async def work(step: AnyStep, condition: str | None) -> bool:
    """Run the task and commit what it started. False if `condition` skips it. Raises `Failed`."""
    node = step.node
    if node.role is Role.STARTS:
        return await _in_transaction(step, _perform, condition)
    if node.role is Role.JOINS or (node.path and not node.is_leaf):
        return await _perform(step, condition)
    if condition and not await holds(step, condition):
        return False
    if node.is_leaf and not node.task.is_autocommit:
        return await _in_transaction(step, _perform, None)
    # An autocommit task, or a package with no transaction: first the work, then its record.
    await _perform(step, None)
    return await _in_transaction(step, _nothing, None)


async def holds(step: AnyStep, condition: str) -> bool:
    return await act(step, _test, step, condition)


async def act(step: AnyStep, action: Callable[..., Awaitable[T]], *arguments: Any) -> T:
    """Run an action that may use the databases, and that another's failure may stop."""
    if failure := step.halted_by:
        raise Failed(failure)
    step.db = access = step.run.journal.access(step)
    try:
        with _stoppable(step) if step.run.branches else _NOTHING:
            return await action(*arguments)
    except Exception as error:
        raise _as_failure(step, access.explain(error)) from None
    finally:
        await access.close()
        step.db = None  # in a cycle, large values would stay until the next collection
    assert step.halted_by
    raise Failed(step.halted_by)


@contextmanager
def _stoppable(step: AnyStep) -> Iterator[None]:
    switches = (*step.switches, step.unit.doom) if step.unit else step.switches
    with anyio.CancelScope() as scope:
        for switch in switches:
            switch.scopes.add(scope)
        try:
            yield
        finally:
            for switch in switches:
                switch.scopes.discard(scope)


async def _test(step: AnyStep, condition: str) -> bool:
    return bool(await step.db.holds(condition))


async def _nothing(step: AnyStep, condition: str | None) -> bool:
    return True


async def _in_transaction(
    step: AnyStep, body: Callable[[AnyStep, str | None], Awaitable[bool]], condition: str | None
) -> bool:
    """After a conflict, the body runs again in a new transaction."""
    journal, enclosing, at_stake = step.run.journal, step.enclosing, step.at_stake
    tries = 0
    while True:
        tries += 1
        unit = Unit(journal.transaction(step), is_last_try=tries >= CONFLICTS_IN_A_ROW)
        step.unit, step.enclosing, step.at_stake = unit, (*enclosing, unit), (*at_stake, unit)
        step.undo = unit.guard(step.variables)
        is_committed = False
        try:
            # Jobs that keep colliding take turns, unless they would wait with locks in hand.
            async with journal.reruns if tries > FREE_TRIES and not enclosing else _NOTHING:
                if await body(step, condition):
                    await _commit(step, unit)
                    is_committed = True
            return is_committed
        except Conflict:
            journal.start_over(step.path)
        finally:
            step.unit, step.undo, step.enclosing, step.at_stake = None, None, enclosing, at_stake
            if not is_committed:
                await unit.roll_back()
        if body is _perform and step.overwritten:
            step.variables.update(step.overwritten)
        # Independent transactions below it may have committed in that try.
        step.may_recall |= any(child.remembers for child in step.node.children)
        await anyio.sleep(random.uniform(0, min(0.002 * 2**tries, 1)))


async def _commit(step: AnyStep, unit: Unit) -> None:
    try:
        if step.node.path:
            data = step.checkpoint_data()
        else:
            data = step.run.result = step.node.package.result(step.lookup)
        await unit.transaction.commit(data)
    except Exception as error:
        raise _as_failure(step, error) from error


async def _perform(step: AnyStep, condition: str | None) -> bool:
    """The timeout ends here, before the commit: cut short, that would have no known outcome."""
    node = step.node
    if node.timeout is None:
        return await _perform_untimed(step, condition)
    with anyio.move_on_after(node.timeout):
        return await _perform_untimed(step, condition)
    what = "The task" if node.is_leaf else f'"{node.label}"'
    error = TaskError(f'{what} timed out after {duration(node.timeout)}. Raise its "timeout".')
    raise _as_failure(step, error, step.run.running_below(node).label)


async def _perform_untimed(step: AnyStep, condition: str | None) -> bool:
    node = step.node
    try:
        # Begun late, by the first task that needs it, a transaction's snapshot shows what tasks
        # outside it have committed until then.
        if step.unit and node.role is Role.STARTS and not node.begins_late:
            await step.unit.transaction.begin()
        if condition and not await holds(step, condition):
            return False
        step.has_started = True
        step.evidence = await (
            act(step, node.task.run, step) if node.is_leaf else node.task.run(step)
        )
        return True
    except Exception as error:
        raise _as_failure(step, error) from None


def _as_failure(step: AnyStep, error: Exception, culprit: str | None = None) -> Exception:
    if isinstance(error, Conflict) and (not step.unit or step.unit.is_last_try):
        error = TaskError(str(error))
    if isinstance(error, Failed | Interrupted):
        return error
    failure = Failure.of(error, culprit or step.node.label)
    failure.is_final |= step.run.is_last or step.node.is_tolerant
    return Failed(failure)
