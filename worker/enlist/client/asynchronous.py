"""The client. It connects to each server only when a call needs that one."""

import asyncio
import inspect
from collections import deque
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from enlist import job as wire
from enlist.broker.publisher import Publisher
from enlist.client import drivers
from enlist.client.batches import Batch, Id, IdRule, Row, batches, prepare, single
from enlist.errors import InputError, JobFailed, Outage, Unreachable
from enlist.settings import Settings, load_settings
from enlist.values import seconds

if TYPE_CHECKING:
    from enlist.store.sessions import Database, Session

Duration: TypeAlias = float | str | timedelta | None

LONGEST_POLL_SECONDS = 0.25


@dataclass(slots=True)
class AsyncJob:
    """A job that was submitted. Asking after it needs the home database."""

    _client: "AsyncClient" = field(repr=False)
    id: str
    _digest: bytes | None = field(default=None, repr=False)

    async def status(self) -> dict[str, Any] | None:
        """What `enlist job --json` prints. None until a job on a queue is first attempted."""
        from enlist.store import jobs

        async with self._client._transaction() as db:
            return await jobs.describe(db, self.id)

    async def cancel(self) -> str:
        """Returns "cancelled", or else the state that prevents it: "running", "done" or "dead"."""
        from enlist.store import jobs

        async with self._client._transaction() as db:
            return await jobs.cancel(db, self.id)

    async def result(self, timeout: Duration = None) -> Any:
        """Wait for what the package returns. Raises `JobFailed`, or `TimeoutError`."""
        try:
            patience = float("inf") if timeout is None else seconds(timeout)
        except ValueError as error:
            raise InputError(f"The timeout {error}.") from None
        now = asyncio.get_running_loop().time
        deadline, pause = now() + patience, 0.002
        while not (found := await self._ending()):
            if now() >= deadline:
                late = f"Job {self.id} has not finished in {patience:g}s"
                raise TimeoutError(f"{late}. If it was stored, it goes on.")
            pause = min(pause * 1.5, LONGEST_POLL_SECONDS)
            await asyncio.sleep(min(pause, deadline - now()))
        if found["state"] == "cancelled":
            raise JobFailed(f"Job {self.id} was cancelled.")
        if found["state"] == "dead":
            where = f' in "{found["task"]}"' if found["task"] else ""
            raise JobFailed(f"Job {self.id} failed{where} and is a dead letter: {found['error']}")
        return found["result"]

    async def _ending(self) -> dict[str, Any] | None:
        from enlist.store import jobs

        async with self._client._transaction() as db:
            found = await jobs.look(db, self.id)
            if not found or found["state"] in ("waiting", "running"):
                return None
            if self._digest and await jobs.is_anothers(db, self.id, self._digest):
                raise JobFailed(
                    f"The id {self.id} already belongs to a job with another package or other "
                    "parameters. Give each job its own id."
                )
            return found


class AsyncClient:
    """Arguments that are left out come from the environment and `enlist.toml`."""

    def __init__(
        self,
        broker_url: str | None = None,
        database_url: str | None = None,
        *,
        queue: str | None = None,
        timeout: Duration = None,
        settings: Settings | None = None,
    ) -> None:
        self._settings = settings or load_settings(
            broker_url=broker_url, database_url=database_url, queue=queue, submit_timeout=timeout
        )

    async def submit(
        self,
        package: str,
        parameters: Row | None = None,
        *,
        id: Id | None = None,
        delay: Duration = None,
        queue: str | None = None,
        connection: object = None,
    ) -> AsyncJob:
        """Returns once the job is stored; with `connection`, it is stored if that commits."""
        batch, digest = single(package, parameters, id, self._queue(queue), delay)
        await (self._store(batch) if connection is None else self.send([batch], connection))
        return AsyncJob(self, batch.messages[0].id, digest)

    async def submit_many(
        self,
        package: str,
        rows: Iterable[Row],
        *,
        id: IdRule = None,
        delay: Duration = None,
        queue: str | None = None,
        connection: object = None,
    ) -> list[AsyncJob]:
        """A job for each row. `id` is a pattern such as "order-{order_id}", or a function.

        If this raises, some of the jobs may be stored. With ids, it is safe to repeat.
        """
        jobs: list[AsyncJob] = []
        messages = prepare(package, rows, id, lambda *job: jobs.append(AsyncJob(self, *job)))
        await self.send(batches(package, messages, self._queue(queue), delay), connection)
        return jobs

    def job(self, id: Id) -> AsyncJob:
        """The job of that id, whoever submitted it."""
        try:
            return AsyncJob(self, wire.read_id(id))
        except ValueError as error:
            raise InputError(f"No job has such an id: {error}.") from None

    def _queue(self, chosen: str | None) -> str | None:
        """None lets the outbox send a job straight to its package's queue."""
        own = self._settings.queue
        return chosen if chosen is not None or own == Settings.queue else own

    async def send(self, stream: Iterable[Batch], connection: object = None) -> None:
        """Store every batch, or raise."""
        if connection is not None:
            for batch in stream:
                with drivers.explained():
                    if inspect.isawaitable(written := drivers.enqueue(connection, batch)):
                        await written
            return
        # Two at a time: the next batch is encoded while the server works on the last.
        flying: deque[asyncio.Task[None]] = deque()
        try:
            for batch in stream:
                flying.append(asyncio.create_task(self._store(batch)))
                if len(flying) == 2:
                    await flying.popleft()
            while flying:
                await flying.popleft()
        finally:
            for task in flying:
                task.cancel()
                task.add_done_callback(lambda ended: ended.cancelled() or ended.exception())

    async def _store(self, batch: Batch) -> None:
        if batch.delay:
            async with self._transaction() as db:
                await drivers.enqueue(db, batch)
        else:
            await self._publisher.send_jobs(batch.messages, batch.queue or self._settings.queue)

    @cached_property
    def _publisher(self) -> Publisher:
        return Publisher(self._settings.broker, self._settings.submit_timeout, "producer")

    @cached_property
    def _home(self) -> "Database":
        from enlist.store.sessions import Databases

        return Databases(self._settings).home

    @cached_property
    def _turns(self) -> asyncio.Semaphore:
        """The pool has no limit, and a thousand results may be awaited at once."""
        return asyncio.Semaphore(4)

    @asynccontextmanager
    async def _transaction(self) -> AsyncIterator["Session"]:
        import asyncpg

        home = self._home
        try:
            async with (
                self._turns,
                asyncio.timeout(self._settings.submit_timeout),
                home.transaction() as db,
            ):
                yield db
        except (TimeoutError, Outage) as error:
            # An `Outage` that rose through a task would pause that task's worker.
            why = error if isinstance(error, Outage) else home.outage(error)
            raise Unreachable(str(why)) from None
        except (asyncpg.UndefinedTableError, asyncpg.InvalidSchemaNameError):
            raise InputError(f"{home.title} has no enlist schema. Run: enlist migrate") from None
        except asyncpg.InsufficientPrivilegeError as error:
            raise InputError(f"{home.title}: {error}. docs/operations.md has the grants.") from None

    async def close(self) -> None:
        if publisher := vars(self).pop("_publisher", None):
            await publisher.close()
        if home := vars(self).pop("_home", None):
            home.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
