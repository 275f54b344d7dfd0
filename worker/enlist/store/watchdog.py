"""Ends the waits that nothing else would end.

A connection can go silent while the server has long since answered. A session that the worker has
dropped can live on at the server, with its locks. And a task can wait for a lock held by a
transaction of its own job, which to the server is no deadlock.
"""

import asyncio
import time
from typing import Any

from enlist.errors import EnlistError
from enlist.store.sessions import DRIVER_ERRORS, Database, Session

TICK_SECONDS = 0.25
SILENT_SECONDS = 5
GIVE_UP_SECONDS = 15

BLOCKERS = """
    WITH RECURSIVE blockers (pid) AS (
        SELECT unnest(pg_blocking_pids($1))
        UNION SELECT unnest(pg_blocking_pids(pid)) FROM blockers)
    SELECT pid FROM blockers
"""
# A value that changes as long as a session gets on, also one that is fed slowly, as by COPY.
PROGRESS = """
    SELECT pid, CASE WHEN state NOT LIKE 'idle%' AND wait_event IS DISTINCT FROM 'ClientRead'
                     THEN now()::text ELSE concat(state_change, bytes_processed) END
    FROM pg_stat_activity LEFT JOIN pg_stat_progress_copy USING (pid) WHERE pid = ANY($1)
"""
# The age tells a session from a later one that was given the same process id. Ending one that
# waits for a standby would show its commit before the standby has it.
END_SESSIONS = """
    SELECT pg_terminate_backend(pid)
    FROM pg_stat_activity JOIN unnest($1::int[], $2::float8[]) AS dropped (pid, age) USING (pid)
    WHERE backend_start <= clock_timestamp() - make_interval(secs => age)
      AND usename = session_user AND application_name = 'enlist' AND pid <> pg_backend_pid()
      AND wait_event IS DISTINCT FROM 'SyncRep'
"""


class Watchdog:
    def __init__(self, database: Database) -> None:
        self.database = database
        self.session: Session | None = None
        self.suspects: dict[Session, tuple[float | None, str | None]] = {}
        self.next_census = self.next_burial = 0.0

    async def run(self) -> None:
        try:
            while True:
                await asyncio.sleep(TICK_SECONDS)
                self.database.trim()
                waiting = self._waiting(TICK_SECONDS / 2)
                try:
                    async with asyncio.timeout(GIVE_UP_SECONDS):
                        await self._end_self_blocks(waiting)
                        await self._end_silences()
                        await self._end_dropped()
                except (EnlistError, *DRIVER_ERRORS) as error:
                    self._hang_up()
                    # A server that refuses us may be working; one that says nothing is gone.
                    if isinstance(error.__cause__ or error, TimeoutError):
                        for session in self._waiting(GIVE_UP_SECONDS):
                            session.terminate()
                if not waiting:
                    self._hang_up()
        finally:
            self._hang_up()

    def _waiting(self, seconds: float) -> list[Session]:
        since = time.monotonic() - seconds
        return [s for s in self.database.busy if s.waiting_since and s.waiting_since < since]

    def _hang_up(self) -> None:
        if self.session:
            self.session.terminate()
        self.session = None

    async def _connected(self) -> Session:
        self.session = self.session or await self.database.connect()
        return self.session

    async def _ask(self, query: str, *arguments: object) -> Any:
        return await (await self._connected()).fetch(query, *arguments)

    async def _end_self_blocks(self, waiting: list[Session]) -> None:
        server = self.database.facts.get("identity", "").partition(".")[0]
        for session in waiting:
            since, pid = session.waiting_since, session.pid
            holders = {
                other.pid: other
                for transaction in session.encloses
                for other in transaction.values()
                if other is not session and other.database.facts["identity"].startswith(server)
            }
            for (blocker,) in await self._ask(BLOCKERS, pid) if holders else []:
                if blocker in holders and session.waiting_since == since:
                    session.self_blocked = ", ".join(f'"{t}"' for t in holders[blocker].tasks)
                    session.is_spoiled = True  # a late cancellation must not hit the next job
                    await self._ask("SELECT pg_cancel_backend($1)", pid)
                    break

    async def _end_silences(self) -> None:
        waits = {s: s.waiting_since for s in self._waiting(SILENT_SECONDS)}
        if not waits or time.monotonic() < self.next_census:
            return
        progress = dict(await self._ask(PROGRESS, [s.pid for s in waits]))
        self.next_census = time.monotonic() + SILENT_SECONDS
        seen = {s: (since, progress.get(s.pid)) for s, since in waits.items()}
        # Seen twice in the same wait: the first time, the answer may have been on its way.
        for session, sighting in seen.items():
            if self.suspects.get(session) == sighting and session.waiting_since == sighting[0]:
                session.terminate()
        self.suspects = seen

    async def _end_dropped(self) -> None:
        dropped = self.database.dropped
        if not dropped or time.monotonic() < self.next_burial:
            return
        self.next_burial = time.monotonic() + 1
        await self._connected()  # first, so that the ages are fresh
        known = list(dropped)
        ages = [time.monotonic() - opened_at for _, opened_at in known]
        await self._ask(END_SESSIONS, [pid for pid, _ in known], ages)
        for _ in known:
            dropped.popleft()
