"""What a Python task is handed. All of it stops working when the task ends."""

import asyncio
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeVar
from uuid import UUID, uuid5

from enlist import sql
from enlist.errors import EnlistError, Interrupted, TaskError
from enlist.store.sessions import Session
from enlist.tasks._step import Step
from enlist.tasks.publish import publish_message
from enlist.tasks.submit import submit_job

T = TypeVar("T")

_NONE: dict[str, Any] = {}
_KEYS = UUID("6f1c5d0e-8a0b-4b53-9c55-3d1e6c7a42f0")
_TABLE_COPIES = ("copy_from_table", "copy_to_table", "copy_records_to_table")


def _vet(query: str) -> bool:
    """Refuse what would end the transaction. Returns whether it spoils the session."""
    try:
        statements = sql.parse(query)
    except ValueError as error:
        raise TaskError(f"The statement {error}") from None
    for statement in statements:
        if statement.controls_transaction:
            raise TaskError(
                f"A task may not use {statement.words[0].upper()}: Enlist begins and ends the "
                "transaction. For a savepoint, use ctx.db.transaction()."
            )
    return any(statement.spoils_session for statement in statements)


_vet_short = functools.lru_cache(maxsize=4096)(_vet)


@dataclass(slots=True, eq=False)
class _Savepoint:
    outer: "_Savepoint | None"
    is_open: bool = False


_latest: ContextVar[_Savepoint | None] = ContextVar("savepoint", default=None)


def _own_savepoint() -> _Savepoint | None:
    """The innermost one that is open around the calling code."""
    savepoint = _latest.get()
    while savepoint and not savepoint.is_open:
        savepoint = savepoint.outer
    return savepoint


class Context:
    """A task's first argument. In a plain `def`, its methods and those of `db` block."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._is_live = True
        self._turn = asyncio.Lock()
        self._savepoint: _Savepoint | None = None
        self.refusal: EnlistError | None = None  # it stands even if the task swallows it
        self.job_id: str = step.run.job.id
        self.attempt: int = step.run.attempt
        self.scheduled_at: datetime | None = step.run.job.scheduled_at

    @property
    def db(self) -> "Connection":
        return Connection(self, None)  # kept here, it would make a cycle for the collector

    @property
    def idempotency_key(self) -> str:
        """The same on every attempt; different for each task of the job and each loop's turn."""
        return str(uuid5(_KEYS, f"{self._step.run.job.package}\0{self.job_id}\0{self._step.path}"))

    async def connection(self, name: str) -> "Connection":
        """Enlist another database in the task's transaction."""
        await self._use(lambda: self._step.db.session(name))
        return Connection(self, name)

    async def submit(
        self,
        package: str,
        parameters: dict[str, Any] | None = None,
        *,
        id: str | int | None = None,
        delay: Any = None,
        queue: str | None = None,
    ) -> str:
        """Submit a job if the transaction commits. Returns its id."""
        return await self._use(
            lambda: submit_job(self._step, package, parameters or {}, id, delay, queue)
        )

    async def publish(self, exchange: str = "", routing_key: str = "", body: Any = None) -> None:
        """Publish `body` as JSON if the transaction commits."""
        await self._use(lambda: publish_message(self._step, exchange, routing_key, body))

    async def _use(self, action: Callable[[], Awaitable[T]]) -> T:
        async with self._turn:
            self._require_live()
            try:
                return await action()
            except Interrupted as interruption:
                self.refusal = interruption
                raise

    def _require_live(self) -> None:
        if not self._is_live:
            raise TaskError("The task has ended, so its context no longer works.")
        if self._savepoint and self._savepoint is not _own_savepoint():
            self.refusal = TaskError(
                "ctx was used beside an open ctx.db.transaction(), which could undo that work too. "
                "Run the branches one after another, or have each hold an asyncio.Lock."
            )
            raise self.refusal

    def revoke(self) -> bool:
        """Returns whether a call is still under way."""
        self._is_live = False
        if self._turn.locked():
            # Code that outlived its task is still using a session, which must serve no other job.
            for session in self._step.db.sessions():
                session.is_spoiled = True
        return self._turn.locked()


class Connection:
    """The enlisted connection, with asyncpg's methods for queries and COPY."""

    def __init__(self, context: Context, name: str | None) -> None:
        self._context, self._name = context, name

    async def _on_session(
        self,
        action: Callable[..., Awaitable[T]],
        query: Any = None,
        args: Any = (),
        options: Any = _NONE,
    ) -> T:
        context = self._context
        async with context._turn:
            context._require_live()
            try:
                is_long = not isinstance(query, str) or len(query) > 10_000
                spoils = query and (_vet(query) if is_long else _vet_short(query))
                session = await context._step.db.session(self._name)
            except (TaskError, Interrupted) as refusal:
                context.refusal = refusal
                raise
            session.is_spoiled |= bool(spoils)
            context._require_live()
            return await action(session, *args, **options)

    def _call(self, method: str, query: str, args: Any, options: Any) -> Coroutine[Any, Any, Any]:
        return self._on_session(getattr(Session, method), query, (query, *args), options)

    async def execute(self, query: str, *args: Any, **options: Any) -> str:
        return await self._call("execute", query, args, options)  # type: ignore[no-any-return]

    async def executemany(self, command: str, args: Any, **options: Any) -> None:
        await self._call("executemany", command, (args,), options)

    async def fetch(self, query: str, *args: Any, **options: Any) -> list[Any]:
        return await self._call("fetch", query, args, options)  # type: ignore[no-any-return]

    async def fetchrow(self, query: str, *args: Any, **options: Any) -> Any:
        return await self._call("fetchrow", query, args, options)

    async def fetchval(self, query: str, *args: Any, **options: Any) -> Any:
        return await self._call("fetchval", query, args, options)

    async def prepare(self, query: str, **options: Any) -> Any:
        return Guarded(await self._call("prepare", query, (), {**options, "name": None}), self)

    def cursor(self, query: str, *args: Any, **options: Any) -> "Cursor":
        return Cursor(self, query, args, options)

    def transaction(self) -> AbstractAsyncContextManager[None]:
        """A savepoint: an error inside it undoes only what was done inside it."""
        # Noted here, in the caller's own context: a blocking task enters it on another thread.
        _latest.set(savepoint := _Savepoint(_own_savepoint()))
        return self._within(savepoint)

    @asynccontextmanager
    async def _within(self, savepoint: _Savepoint) -> AsyncIterator[None]:
        context = self._context
        context._require_live()
        savepoint.is_open, context._savepoint = True, savepoint
        try:
            await self.execute("SAVEPOINT enlist_task")
            try:
                yield
            except BaseException:
                if context._is_live:
                    await self.execute("ROLLBACK TO enlist_task; RELEASE enlist_task")
                raise
            await self.execute("RELEASE enlist_task")
        finally:
            savepoint.is_open, context._savepoint = False, savepoint.outer

    def is_in_transaction(self) -> bool:
        return True

    async def fetchmany(self, query: str, *args: Any, **options: Any) -> list[Any]:
        return list(await self._copy("fetchmany", query, (query, *args), options))

    async def copy_from_query(self, query: str, *args: Any, **options: Any) -> Any:
        return await self._copy("copy_from_query", f"({query}\n)", (query, *args), options)

    def _copy(self, method: str, query: str | None, args: Any, options: Any) -> Awaitable[Any]:
        return self._on_session(lambda s: _noting(s, getattr(s, method)(*args, **options)), query)

    def __getattr__(self, name: str) -> Callable[..., Awaitable[Any]]:
        if name not in _TABLE_COPIES:
            raise AttributeError(
                f"ctx.db has no {name}: Enlist owns the connection and its transaction."
            )
        return lambda *args, **options: self._copy(name, None, args, options)


async def _noting(session: Session, call: Awaitable[T]) -> T:
    """Note an error, so that swallowing it is found out, but let the call wait on its source."""
    try:
        return await call
    except Exception as error:
        session.last_error = error
        raise


class Guarded:
    """A prepared statement or a cursor that works only as long as its connection does."""

    def __init__(self, target: Any, connection: Connection) -> None:
        self._target, self._connection = target, connection

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._target, name)
        if name == "cursor":
            return lambda *args, **options: Cursor(
                self._connection, self._target.get_query(), args, options
            )
        if name.startswith("get_"):
            return method

        async def call(*args: Any, **options: Any) -> Any:
            return await self._connection._on_session(lambda s: s.watched(method(*args, **options)))

        return call


class Cursor:
    """Await it for asyncpg's cursor, or iterate over it for the rows."""

    def __init__(self, connection: Connection, query: str, args: Any, options: Any) -> None:
        self.prefetch = options.pop("prefetch", None) or 50
        self._connection, self._query, self._args, self._options = connection, query, args, options

    async def open(self) -> Guarded:
        async def open_on(session: Session) -> Any:
            return await session.watched(session.cursor(self._query, *self._args, **self._options))

        return Guarded(await self._connection._on_session(open_on, self._query), self._connection)

    def __await__(self) -> Any:
        return self.open().__await__()

    async def __aiter__(self) -> AsyncIterator[Any]:
        cursor = await self.open()
        while rows := await cursor.fetch(self.prefetch):
            for row in rows:
                yield row
