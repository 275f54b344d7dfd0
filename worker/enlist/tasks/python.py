"""`python`: calls a function, async or plain, with a context and the values of `with`."""

import asyncio
import contextvars
import inspect
import traceback
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import anyio
import asyncpg
from pydantic import Field

from enlist.engine.freezing import as_if_resumed
from enlist.errors import Interrupted, TaskError, suggest
from enlist.model import functions, templates
from enlist.model.fields import Variables
from enlist.model.task import Finder, Mistake, Task, task_kind, template_reads
from enlist.tasks import _threads
from enlist.tasks._blocking import Blocking
from enlist.tasks._context import Context
from enlist.tasks._step import Step
from enlist.values import NULL, brief, convert, infer, literal, to_json

STOP_SECONDS = 1

_is_users = contextvars.ContextVar("is_users", default=False)


class _Callee:
    function: Callable[..., Any]
    types: dict[str, str | None] = {}
    is_async: bool


@task_kind("python")
class Python(Task):
    python: str
    """module:function"""
    with_: dict[str, Any] = Field(default={}, alias="with")
    into: Variables = []
    """One name takes what it returns; several take a tuple's items or a dict's keys."""

    @cached_property
    def target(self) -> _Callee:
        return _Callee()

    def link(self, find: Finder) -> Iterable[Mistake]:
        module_name, _, name = self.python.partition(":")
        try:
            if not (module_name and name):
                raise ValueError('is not written as "module:function"')
            module = functions.import_module(module_name)
            if not callable(function := getattr(module, name, None)):
                raise ValueError(
                    f"is not a function there. {suggest(name, vars(module))}".strip(" .")
                )
            arguments = functions.arguments(function)
        except ValueError as error:
            yield Mistake(
                "python", f"names {self.python}, which {error.args[0]}.".replace("?.", "?")
            )
            return
        self.use(function)
        self.target.types = {a.name: functions.declared_type(a.annotation)[0] for a in arguments}
        try:
            inspect.signature(function).bind(None, **self.with_)
        except TypeError as error:
            yield Mistake("with", f'cannot call {name}: {error}. Make "with" match its arguments.')

    def use(self, function: Callable[..., Any]) -> None:
        self.target.function = function
        layers = function, inspect.unwrap(function), type(function).__call__
        self.target.is_async = any(map(inspect.iscoroutinefunction, layers))

    def reads(self) -> Iterable[tuple[str, str]]:
        return template_reads(with_=self.with_)

    def writes(self) -> Iterable[str]:
        return self.into

    def _argument(self, name: str, step: Step) -> Any:
        kind = self.target.types.get(name)
        given, value = templates.render_given(self.with_[name], step.lookup)
        if given == kind and not isinstance(value, list | dict):
            return value
        try:
            # Both make a copy, so the function cannot change a variable behind a rollback's back.
            return convert(kind, value) if kind else literal(value)
        except ValueError as error:
            raise TaskError(f'The argument "{name}" is {brief(value)}, but {error}.') from None

    async def run(self, step: Step) -> None:
        arguments = {name: self._argument(name, step) for name in self.with_}
        context = Context(step)
        try:
            result = await self._call(context, arguments)
        except Exception:
            if not isinstance(context.refusal, Interrupted):
                raise
            result = None  # whatever the task made of the interruption, it is not at fault
        finally:
            was_busy = context.revoke()
        if context.refusal:
            raise context.refusal
        if was_busy:
            raise TaskError(f"{self.python} returned with a query still running. Await it.")
        for session in step.db.sessions():
            if session.last_error:  # raises if the error was swallowed outside a savepoint
                await session.execute("SELECT")
                session.last_error = None
        if result is None and len(self.into) == 1:
            step.assign(self.into[0], NULL)
            return
        values = self._unpack(_without_records(result)) if self.into else []
        for name, value in zip(self.into, values, strict=True):
            try:
                to_json(value)
                typed = as_if_resumed(infer(value))
            except (TypeError, ValueError, RecursionError) as error:
                raise TaskError(
                    f'{self.python} returned a value that "{name}" cannot hold: {error}.'
                ) from None
            step.assign(name, typed)

    def _unpack(self, result: Any) -> list[Any]:
        is_bare = len(self.into) == 1 and self.into[0] in ("result", "result_")
        if isinstance(result, Mapping) and not is_bare and result.keys() >= {*self.into}:
            return [result[name] for name in self.into]
        if len(self.into) == 1:
            return [result]
        if not isinstance(result, tuple | list) or len(result) != len(self.into):
            raise TaskError(
                f'"into" needs a tuple or a dict of {", ".join(self.into)}, not {result!r:.80}.'
            )
        return list(result)

    async def _call(self, context: Context, arguments: dict[str, Any]) -> Any:
        """User code gets a task or a thread of its own, so that the job can go on without it."""
        loop, function = asyncio.get_running_loop(), self.target.function
        outcome: asyncio.Future[tuple[Any, BaseException | None]] = loop.create_future()

        def finish(result: Any, error: BaseException | None) -> None:
            if not outcome.done():
                outcome.set_result((result, error))

        async def in_task() -> None:
            _is_users.set(True)
            if not loop.get_task_factory():
                loop.set_task_factory(_make_task)
            try:
                finish(await function(context, **arguments), None)
            except BaseException as error:  # even SystemExit is only this job's failure
                finish(None, error)

        def in_thread() -> None:
            result, failure = None, None
            try:
                result = function(Blocking(context, loop), **arguments)
            except BaseException as error:
                failure = error
            with suppress(RuntimeError):  # the worker has gone meanwhile
                loop.call_soon_threadsafe(finish, result, failure)

        task = asyncio.Task(in_task(), loop=loop) if self.target.is_async else None
        if not task:
            _threads.start(partial(contextvars.copy_context().run, in_thread))
        try:
            result, error = await outcome
        except asyncio.CancelledError:
            context.revoke()
            if task:
                task.cancel()
                with anyio.CancelScope(shield=True):
                    await asyncio.wait([task], timeout=STOP_SECONDS)
            raise
        if inspect.isgenerator(result):
            raise TaskError(f"{self.python} returned a generator, which never ran. Return a list.")
        if inspect.iscoroutine(result):
            result.close()
            raise TaskError(f"{self.python} returned a coroutine, which never ran. Await it.")
        if error:
            raise _with_traceback(error)
        return result


def _make_task(loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
    """asyncio ends its loop when any task exits, also one that user code made with `gather`."""
    if not _is_users.get():
        return asyncio.Task(work, loop=loop, **options)

    async def contained() -> Any:
        try:
            return await work
        except (SystemExit, KeyboardInterrupt) as error:
            raise _with_traceback(error) from None

    task = asyncio.Task(contained(), loop=loop, **options)
    task.add_done_callback(lambda _: work.close())  # it may be cancelled before it starts
    return task


def _without_records(value: Any) -> Any:
    if isinstance(value, asyncpg.Record | dict):
        return {key: _without_records(item) for key, item in value.items()}
    return [_without_records(item) for item in value] if isinstance(value, list | tuple) else value


def _with_traceback(error: BaseException) -> Exception:
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    frames = error.__traceback__ and (error.__traceback__.tb_next or error.__traceback__)
    lines = "".join(traceback.format_exception(type(error), error, frames))
    if not isinstance(error, Exception):
        error = TaskError(f"The task raised {error!r}, which ends the attempt but not the worker.")
    error.__notes__ = [lines]
    return error
