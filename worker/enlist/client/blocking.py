"""The blocking client: the asynchronous one, on an event loop in a thread of its own.

Rows are read, and the caller's connection is used, only in the caller's thread, where Django
and most drivers want them.
"""

import asyncio
import inspect
import os
import threading
import weakref
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self, TypeAlias, TypeVar

import uvloop

from enlist.client import drivers
from enlist.client.asynchronous import AsyncClient, AsyncJob, Duration
from enlist.client.batches import Batch, Id, IdRule, Row, batches, prepare, single
from enlist.crossing import Call
from enlist.errors import InputError, Unreachable
from enlist.settings import Settings

T = TypeVar("T")
Action: TypeAlias = Callable[[AsyncClient], Coroutine[Any, Any, T]]


@dataclass(slots=True)
class Job:
    """`AsyncJob`, with methods that block."""

    _client: "Client" = field(repr=False)
    id: str
    _digest: bytes | None = field(default=None, repr=False)

    def _ask(self, method: Callable[..., Coroutine[Any, Any, T]], *arguments: Any) -> T:
        call = self._client._start(
            lambda client: method(AsyncJob(client, self.id, self._digest), *arguments)
        )
        return _wait(call)

    def status(self) -> dict[str, Any] | None:
        return self._ask(AsyncJob.status)

    def cancel(self) -> str:
        return self._ask(AsyncJob.cancel)

    def result(self, timeout: Duration = None) -> Any:
        return self._ask(AsyncJob.result, timeout)


class _Loop:
    """One process's thread and connections. A forked child inherits no thread, so makes its own."""

    def __init__(self, settings: Settings) -> None:
        self.pid, self.client = os.getpid(), AsyncClient(settings=settings)
        self.loop, self._closing = uvloop.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(self._closing.wait())
            runner.run(self.client.close())

    def close(self) -> None:
        if self.pid == os.getpid():
            self.loop.call_soon_threadsafe(self._closing.set)
            if threading.current_thread() is not self._thread:  # a finalizer runs on any thread
                self._thread.join()


def _wait(call: Call[T]) -> T:
    try:
        return call.wait()
    except asyncio.CancelledError:
        raise Unreachable("The client was closed during the call.") from None


class Client:
    """`AsyncClient`, with methods that block. Threads may share one, and it survives a fork."""

    def __init__(
        self,
        broker_url: str | None = None,
        database_url: str | None = None,
        *,
        queue: str | None = None,
        timeout: Duration = None,
        settings: Settings | None = None,
    ) -> None:
        # This one never connects.
        self._model = AsyncClient(
            broker_url, database_url, queue=queue, timeout=timeout, settings=settings
        )
        self._lock = threading.Lock()
        self._loop: _Loop | None = None
        self._stop: Callable[[], object] = lambda: None

    def _start(self, action: Action[T]) -> Call[T]:
        with self._lock:
            if not self._loop or self._loop.pid != os.getpid():
                self._loop = _Loop(self._model._settings)
                self._stop = weakref.finalize(self, self._loop.close)
            return Call(self._loop.loop, partial(action, self._loop.client))

    def submit(
        self,
        package: str,
        parameters: Row | None = None,
        *,
        id: Id | None = None,
        delay: Duration = None,
        queue: str | None = None,
        connection: object = None,
    ) -> Job:
        batch, digest = single(package, parameters, id, self._model._queue(queue), delay)
        self._send([batch], connection)
        return Job(self, batch.messages[0].id, digest)

    def submit_many(
        self,
        package: str,
        rows: Iterable[Row],
        *,
        id: IdRule = None,
        delay: Duration = None,
        queue: str | None = None,
        connection: object = None,
    ) -> list[Job]:
        jobs: list[Job] = []
        messages = prepare(package, rows, id, lambda *job: jobs.append(Job(self, *job)))
        self._send(batches(package, messages, self._model._queue(queue), delay), connection)
        return jobs

    def _send(self, stream: Iterable[Batch], connection: object) -> None:
        last = None
        try:
            for batch in stream:
                if connection is None:
                    if last:
                        _wait(last)
                    last = self._start(partial(AsyncClient._store, batch=batch))
                elif inspect.iscoroutine(unsent := drivers.enqueue(connection, batch)):
                    unsent.close()
                    why = "That connection is asynchronous. Use enlist.AsyncClient with it."
                    raise InputError(why)
        except BaseException:
            if last:
                last.cancel()
            raise
        if last:
            _wait(last)

    def job(self, id: Id) -> Job:
        return Job(self, self._model.job(id).id)

    def close(self) -> None:
        with self._lock:
            self._stop()
            self._loop = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
