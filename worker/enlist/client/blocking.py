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
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self, TypeVar

import uvloop

from enlist.client import drivers
from enlist.client.asynchronous import AsyncClient, AsyncJob, Duration
from enlist.client.batches import Id, IdRule, Row, batches, constant, prepare
from enlist.errors import InputError
from enlist.settings import Settings

T = TypeVar("T")


@dataclass(slots=True)
class Job:
    """`AsyncJob`, with methods that block."""

    _client: "Client" = field(repr=False)
    id: str
    _digest: bytes | None = field(default=None, repr=False)

    def _ask(self, method: Callable[..., Coroutine[Any, Any, T]], *arguments: Any) -> T:
        return _wait(
            self._client._start(lambda c: method(AsyncJob(c, self.id, self._digest), *arguments))
        )

    def status(self) -> dict[str, Any] | None:
        return self._ask(AsyncJob.status)

    def cancel(self) -> str:
        return self._ask(AsyncJob.cancel)

    def result(self, timeout: Duration = None) -> Any:
        return self._ask(AsyncJob.result, timeout)


def _wait(future: Future[T]) -> T:
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C


class _Loop:
    """One process's thread and connections. A forked child inherits no thread, so makes its own.

    anyio's portal would do, but it wakes each thread once more for every call.
    """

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
            self._thread.join()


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

    def _start(self, call: Callable[[AsyncClient], Coroutine[Any, Any, T]]) -> Future[T]:
        with self._lock:
            if not self._loop or self._loop.pid != os.getpid():
                self._loop = _Loop(self._model._settings)
                self._stop = weakref.finalize(self, self._loop.close)
            return asyncio.run_coroutine_threadsafe(call(self._loop.client), self._loop.loop)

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
        rows, rule = [{} if parameters is None else parameters], constant(id)
        options: dict[str, Any] = {"delay": delay, "queue": queue, "connection": connection}
        return self.submit_many(package, rows, id=rule, **options)[0]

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
        last = None
        for batch in batches(package, messages, self._model._queue(queue), delay):
            if connection is None:
                if last:
                    _wait(last)
                last = self._start(partial(AsyncClient._store, batch=batch))
            elif inspect.iscoroutine(unsent := drivers.enqueue(connection, batch)):
                unsent.close()
                raise InputError("That connection is asynchronous. Use enlist.AsyncClient with it.")
        if last:
            _wait(last)
        return jobs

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
