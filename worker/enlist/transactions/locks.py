"""Keeps a second copy of a job out where no single transaction does.

All of a process's locks share one session. None is ever waited for on the server, so none holds
up the others, and they go when the process goes.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio

from enlist.errors import Busy, Lost
from enlist.store.sessions import Database, Session

PATIENCE_SECONDS = 2
ANSWER_SECONDS = 30
LOCK = "SELECT pg_try_advisory_lock(enlist.job_lock($1))"
UNLOCK = "SELECT pg_advisory_unlock(enlist.job_lock($1))"


class JobLocks:
    def __init__(self, home: Database) -> None:
        self._home = home
        self._session: Session | None = None
        self._turn = asyncio.Lock()
        self._held: dict[str, tuple[Session, anyio.CancelScope]] = {}

    @asynccontextmanager
    async def hold(self, job_id: str) -> AsyncIterator[None]:
        """Raises `Busy` if another copy keeps the lock, and `Lost` if the lock's session ends."""
        scope, deadline, pause = anyio.CancelScope(), time.monotonic() + PATIENCE_SECONDS, 0.002
        while not await self._try(job_id, scope):
            if time.monotonic() > deadline:
                raise Busy("Another copy of the job is running.")
            await anyio.sleep(pause := min(pause * 2, 0.2))
        try:
            with scope:
                yield
            if scope.cancelled_caught:
                raise self._lost()
        finally:
            with anyio.CancelScope(shield=True), suppress(Lost):
                async with self._turn:
                    session, _ = self._held.pop(job_id)
                    await self._ask(session, UNLOCK, job_id)

    async def _try(self, job_id: str, scope: anyio.CancelScope) -> bool:
        async with self._turn:
            if job_id in self._held:  # the server would grant it twice to one session
                return False
            if self._session is None:
                self._session = await self._home.acquire()
                self._session.add_termination_listener(self._on_end)
            return await self._ask(self._session, LOCK, job_id, scope)

    async def _ask(
        self, session: Session, query: str, job_id: str, scope: anyio.CancelScope | None = None
    ) -> bool:
        answer = None
        try:
            with anyio.move_on_after(ANSWER_SECONDS, shield=True):
                answer = await session.fetchval(query, job_id)
        except Exception as error:
            if not session.is_lost(error):
                raise self._home.outage(error) from error
        finally:
            if answer is None:  # nobody knows what the session holds now
                session.terminate()
            elif answer and scope:
                self._held[job_id] = session, scope
            if session is self._session and (answer is None or not self._held):
                self._drop(session)
        if answer is None:
            raise self._lost()
        return bool(answer)

    def _drop(self, session: Session) -> None:
        if session is self._session:
            self._session = None
            session.remove_termination_listener(self._on_end)
            self._home.release(session)

    def _on_end(self, session: object) -> None:
        for holder, scope in self._held.values():
            if holder is session:
                scope.cancel()
                self._drop(holder)

    def _lost(self) -> Lost:
        return Lost(f"The connection to {self._home.title} that held the job's lock was lost.")
