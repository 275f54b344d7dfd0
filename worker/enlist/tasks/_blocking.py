"""The blocking form of a context, and of all that it hands out, for a task in a thread."""

import asyncio
import inspect
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from enlist.crossing import Call
from enlist.errors import TaskError
from enlist.tasks._context import Connection, Cursor, Guarded

_ROWS_AT_ONCE = 10_000


class Blocking:
    def __init__(self, target: Any, loop: asyncio.AbstractEventLoop, prefetch: int = 0) -> None:
        self._target, self._loop, self._prefetch = target, loop, prefetch

    def _finish(self, value: Any) -> Any:
        if isinstance(value, Cursor):
            return Blocking(self._finish(value.open())._target, self._loop, value.prefetch)
        if inspect.iscoroutine(value):
            if asyncio._get_running_loop() is self._loop:  # to wait here would stop every job
                value.close()
                raise TaskError("ctx cannot be used by a callback that one of its own calls runs.")
            coroutine = value
            value = Call(self._loop, lambda: coroutine).wait()
        is_ours = isinstance(value, Connection | Guarded) or hasattr(value, "__aenter__")
        return Blocking(value, self._loop) if is_ours else value

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._target, name)
        if not callable(value):
            return self._finish(value)
        return lambda *args, **options: self._finish(value(*args, **options))

    # These two draw their rows in this thread. On the loop, a slow generator would stop every job.

    def executemany(self, *given: Any, **options: Any) -> None:
        *query, args = (*given, options.pop("args")) if "args" in options else given
        for rows in _portions(args):
            self._finish(self._target.executemany(*query, args=rows, **options))

    def copy_records_to_table(self, table_name: str, *, records: Any, **options: Any) -> str:
        copy, count = self._target.copy_records_to_table, 0
        for rows in _portions(records):
            count += int(self._finish(copy(table_name, records=rows, **options)).split()[1])
        return f"COPY {count}"

    def __enter__(self) -> Any:
        return self._finish(self._target.__aenter__())

    def __exit__(self, *error: Any) -> Any:
        return self._finish(self._target.__aexit__(*error))

    def __iter__(self) -> Iterator[Any]:
        while rows := self.fetch(self._prefetch):
            yield from rows


def _portions(rows: Iterable[Any]) -> Iterator[list[Any]]:
    left = iter(rows)
    return iter(lambda: list(islice(left, _ROWS_AT_ONCE)), [])
