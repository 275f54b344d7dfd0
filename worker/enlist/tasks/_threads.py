"""Threads for tasks that block, and their calls back into the event loop.

There is no limit, since a thread that outlives its timeout must not keep another job waiting.
"""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from queue import SimpleQueue
from typing import Any

_idle: list[SimpleQueue[Callable[[], None]]] = []


def start(work: Callable[[], None]) -> None:
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        # A daemon, so that one which never returns cannot keep the worker from exiting.
        threading.Thread(target=_serve, args=[inbox], daemon=True).start()
    inbox.put(work)


def _serve(inbox: SimpleQueue[Callable[[], None]]) -> None:
    while True:
        inbox.get()()
        _idle.append(inbox)


def wait_for(call: Coroutine[Any, Any, Any], loop: asyncio.AbstractEventLoop) -> Any:
    """As `asyncio.run_coroutine_threadsafe(...).result()`, with fewer turns of the loop."""
    answer: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

    async def relay() -> None:
        try:
            answer.put((await call, None))
        except BaseException as error:
            answer.put((None, error))

    loop.call_soon_threadsafe(lambda: asyncio.Task(relay(), loop=loop))
    result, error = answer.get()
    if error:
        raise error
    return result
