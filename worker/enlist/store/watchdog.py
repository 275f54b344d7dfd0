"""Ends the two kinds of wait that nothing else would end.

A connection can go silent while the server has long since answered. And a task can wait for a
lock held by a transaction of its own job, which to the server is no deadlock.
"""

import asyncio
import time

import asyncpg

from enlist.errors import Outage
from enlist.store.sessions import Database, Session

TICK_SECONDS = 0.25
SILENT_SECONDS = 5
GIVE_UP_SECONDS = 15

BLOCKERS = """
    WITH RECURSIVE blockers (pid) AS (
        SELECT unnest(pg_blocking_pids($1))
        UNION SELECT unnest(pg_blocking_pids(pid)) FROM blockers)
    SELECT array(SELECT pid FROM blockers)
"""
WORKING = """
    SELECT array(SELECT pid FROM pg_stat_activity WHERE pid = ANY($1)
                 AND state NOT LIKE 'idle%' AND wait_event IS DISTINCT FROM 'ClientRead')
"""
END_SESSION = """
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE pid = $1 AND usename = session_user AND application_name = 'enlist'
"""


class Watchdog:
    def __init__(self, database: Database) -> None:
        self.database = database
        self.session: Session | None = None
        self.suspects: dict[Session, float] = {}
        self.next_census = 0.0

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
                except (Outage, OSError, asyncpg.PostgresError, asyncpg.InterfaceError) as error:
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

    async def _ask(self, query: str, argument: object) -> list[int]:
        self.session = self.session or await self.database.connect()
        answer: list[int] = await self.session.fetchval(query, argument)
        return answer

    async def _end_self_blocks(self, waiting: list[Session]) -> None:
        server = self.database.facts.get("identity", "").partition(".")[0]
        for session in waiting:
            since, pid = session.waiting_since, session.get_server_pid()
            holders = {
                other.get_server_pid(): other
                for transaction in session.encloses
                for other in transaction.values()
                if other is not session and other.database.facts["identity"].startswith(server)
            }
            for blocker in await self._ask(BLOCKERS, pid) if holders else []:
                if blocker in holders and session.waiting_since == since:
                    session.self_blocked = ", ".join(f'"{t}"' for t in holders[blocker].tasks)
                    session.is_spoiled = True  # a late cancellation must not hit the next job
                    await self._ask("SELECT pg_cancel_backend($1)", pid)
                    break

    async def _end_silences(self) -> None:
        waits = {s: s.waiting_since or 0 for s in self._waiting(SILENT_SECONDS)}
        if not waits or time.monotonic() < self.next_census:
            return
        self.next_census = time.monotonic() + SILENT_SECONDS
        working = await self._ask(WORKING, [s.get_server_pid() for s in waits])
        idle = {s: since for s, since in waits.items() if s.get_server_pid() not in working}
        # Seen twice in the same wait: the first time, the answer may have been on its way.
        silent = [s for s in idle if self.suspects.get(s) == s.waiting_since == idle[s]]
        self.suspects = idle
        for session in silent:
            pid = session.get_server_pid()
            session.terminate()
            await self._ask(END_SESSION, pid)  # or it would keep its locks
