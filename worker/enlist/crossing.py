"""A thread's call into an event loop that runs in another thread."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Generic, TypeVar, cast

T = TypeVar("T")


class Call(Generic[T]):
    """anyio's portal or `run_coroutine_threadsafe` would add a tenth or more to a submit."""

    def __init__(self, loop: asyncio.AbstractEventLoop, action: Callable[[], Awaitable[T]]) -> None:
        self._loop = loop
        self._outcome: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
        loop.call_soon_threadsafe(self._begin, action)

    def _begin(self, action: Callable[[], Awaitable[T]]) -> None:
        self._task = asyncio.Task(self._run(action), loop=self._loop)

    async def _run(self, action: Callable[[], Awaitable[T]]) -> None:
        try:
            self._outcome.put((await action(), None))
        except BaseException as error:
            self._outcome.put((None, error))

    def cancel(self) -> None:
        with suppress(RuntimeError):  # the loop has been closed meanwhile
            self._loop.call_soon_threadsafe(lambda: self._task.cancel())

    def wait(self) -> T:
        try:
            result, error = self._outcome.get()
        except BaseException:  # such as Ctrl-C
            self.cancel()
            raise
        if error:
            raise error
        return cast(T, result)
