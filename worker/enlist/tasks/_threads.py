"""Threads for tasks that block.

There is no limit, since a thread that outlives its timeout must not keep another job waiting.
"""

import threading
from collections.abc import Callable
from queue import SimpleQueue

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
