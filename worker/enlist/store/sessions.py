"""Connections to the databases, and the settings that every one of them runs under."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import anyio
import asyncpg

from enlist.errors import InputError, Outage
from enlist.redaction import address, presentable
from enlist.settings import HOME, Settings

T = TypeVar("T")

CONNECT_SECONDS = 10
ROLLBACK_SECONDS = 5
SPARE_SECONDS = 10
KEPT_SESSIONS = 2  # one for a job and one for a chore, since a new one takes milliseconds

DRIVER_ERRORS = (
    OSError,
    asyncpg.PostgresError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
)

# Undoes whatever a job did to its session. DISCARD ALL would drop the prepared statements too.
RESET_BUT_LOCKS = (
    "SET SESSION AUTHORIZATION DEFAULT; RESET ALL; CLOSE ALL; UNLISTEN *; DISCARD TEMP; "
    "DISCARD SEQUENCES"
)
UNLOCK = "pg_advisory_unlock_all()"
RESET = f"{RESET_BUT_LOCKS}; SELECT {UNLOCK}"

DESCRIBE = """
    SELECT system_identifier || '.' || (
               SELECT oid FROM pg_database WHERE datname = current_database()) AS identity,
           current_setting('synchronous_commit') AS synchronous_commit,
           current_setting('max_prepared_transactions')::int AS max_prepared,
           current_setting('synchronous_standby_names') <> '' AS has_standbys
    FROM pg_control_system()
"""

if TYPE_CHECKING:
    Connection: TypeAlias = asyncpg.Connection[asyncpg.Record]
else:
    Connection = asyncpg.Connection


class Session(Connection):
    """A connection that knows how long it has waited for an answer, which the watchdog reads."""

    database: "Database"
    pid: int  # the driver forgets it when the session ends
    waiting_since: float | None = None
    opened_at = released_at = 0.0
    last_error: Exception | None = None
    is_prepared = False  # for the statements that are sent along with BEGIN
    is_spoiled = False
    statements: dict[Any, Any]  # packages' statements, as bound and prepared here
    # While it serves a job: the tasks that have used it, and the transactions that cannot end
    # before it does. To wait for one of their locks is to wait for ever.
    tasks: dict[str, None]
    encloses: "tuple[dict[str, Session], ...]" = ()
    self_blocked: str | None = None

    async def watched(self, call: Awaitable[T]) -> T:
        self.waiting_since = time.monotonic()
        try:
            return await call
        except asyncpg.PostgresError as error:
            if not isinstance(error, asyncpg.InFailedSQLTransactionError):
                self.last_error = error
            # An earlier job has dropped this session's prepared statements, from inside a function.
            if self.released_at and isinstance(error, asyncpg.InvalidSQLStatementNameError):
                self.terminate()
            raise
        except asyncpg.InternalClientError as error:
            # Unless a value was at fault, the server's goodbye came between two statements.
            if "no decoder" not in str(error):
                self.terminate()
            raise
        finally:
            self.waiting_since = None

    def execute(self, *args: Any, **options: Any) -> Any:
        return self.watched(Connection.execute(self, *args, **options))

    def executemany(self, *args: Any, **options: Any) -> Any:
        return self.watched(Connection.executemany(self, *args, **options))

    def fetch(self, *args: Any, **options: Any) -> Any:
        return self.watched(Connection.fetch(self, *args, **options))

    def fetchrow(self, *args: Any, **options: Any) -> Any:
        return self.watched(Connection.fetchrow(self, *args, **options))

    def fetchval(self, *args: Any, **options: Any) -> Any:
        return self.watched(Connection.fetchval(self, *args, **options))

    def prepare(self, *args: Any, **options: Any) -> Any:
        return self.watched(Connection.prepare(self, *args, **options))

    def forget_job(self) -> None:
        self.released_at = time.monotonic()
        self.last_error = self.self_blocked = None
        self.encloses = ()
        self.tasks.clear()

    def is_lost(self, error: BaseException) -> bool:
        """Whether `error`, raised while this session was in use, means that it has gone."""
        # The server says why it ends a session just before it closes the socket.
        fatal = getattr(error, "severity_en", None) in ("FATAL", "PANIC")
        return fatal or self.is_closed()


class Database:
    """A pool with no upper limit, so that a job that needs a second connection cannot starve."""

    def __init__(self, name: str, url: str, options: dict[str, str]) -> None:
        self.name = name
        self.title = f'PostgreSQL "{name}" at {address(url)}'
        self.busy: set[Session] = set()
        self.facts: dict[str, Any] = {}
        # Process ids, with when each was opened. The server may not have heard that these
        # sessions are gone, and they would keep their locks; so the watchdog ends them there.
        self.dropped: deque[tuple[int, float]] = deque(maxlen=1000)
        self._url = url
        self._options = options
        self._idle: list[Session] = []
        self._down: tuple[float, str] | None = None

    async def connect(self) -> Session:
        """A session outside the pool."""
        try:
            if self._down or not self.facts:  # after an outage, another server may answer
                self.facts, self._down = await self._describe(), None
            # As a start-up option it survives RESET ALL and a reload of the server's settings.
            durable = self.facts["synchronous_commit"].replace("off", "on")
            return await self._open({"synchronous_commit": durable})
        except asyncpg.ClientConfigurationError as error:
            raise InputError(f'The URL of "{self.name}": {presentable(str(error))}.') from None
        except DRIVER_ERRORS as error:
            raise self.outage(error) from error

    async def _describe(self) -> dict[str, Any]:
        session = await self._open({})
        try:
            return dict(await session.fetchrow(DESCRIBE, timeout=CONNECT_SECONDS))
        finally:
            session.terminate()

    async def _open(self, options: dict[str, str]) -> Session:
        session = await asyncpg.connect(
            self._url,
            connection_class=Session,
            server_settings=self._options | options,
            timeout=CONNECT_SECONDS,
            statement_cache_size=1024,
            max_cached_statement_lifetime=0,
        )
        session.database, session.tasks, session.statements = self, {}, {}
        session.pid, session.opened_at = session.get_server_pid(), time.monotonic()
        return session

    def outage(self, error: BaseException) -> Outage:
        why = presentable(str(error)) or "it did not answer in time"
        return Outage(f"Cannot reach {self.title}: {why}", self.name)

    async def acquire(self) -> Session:
        while self._idle:
            session = self._idle.pop()
            if not session.is_closed():
                break
        else:
            # Many jobs that each waited for a dead server would starve those that do not need it.
            if self._down and time.monotonic() < self._down[0]:
                raise Outage(self._down[1], self.name)
            started = time.monotonic()
            try:
                session = await self.connect()
            except Outage as outage:
                self._down = (2 * time.monotonic() - started + 0.1, str(outage))
                raise
        self.busy.add(session)
        return session

    def release(self, session: Session) -> None:
        """Take back a session on which no job's state is left."""
        self.busy.discard(session)
        if session.is_closed():
            self.trim(0, keep=0)  # whatever cut this one has most likely cut the others
        elif not (session.is_spoiled or session.waiting_since or session.is_in_transaction()):
            session.forget_job()
            self._idle.append(session)
            return
        self.dropped.append((session.pid, session.opened_at))
        session.terminate()

    async def restore(self, session: Session) -> None:
        """Roll back, reset and release, even when cancelled. Past a bound, drop the session."""
        is_clean = False
        try:
            with anyio.move_on_after(ROLLBACK_SECONDS, shield=True):
                if not session.waiting_since:
                    await session.execute(f"ROLLBACK; {RESET}")
                    is_clean = True
        except Exception:  # dropping the session rolls back as well
            pass
        finally:
            session.is_spoiled |= not is_clean
            self.release(session)

    @asynccontextmanager
    async def session(self) -> AsyncIterator[Session]:
        """For Enlist's own statements. A server that cannot serve them raises `Outage`."""
        session = await self.acquire()
        try:
            yield session
        except BaseException as error:
            session.is_spoiled = True
            if isinstance(error, Exception) and (session.is_lost(error) or is_unavailable(error)):
                raise self.outage(error) from error
            raise
        finally:
            self.release(session)

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[Session]:
        """As `session`, in a transaction at read committed."""
        async with self.session() as session:
            await session.execute("BEGIN")
            yield session
            if await session.execute("COMMIT") != "COMMIT":
                raise RuntimeError("an error was swallowed inside a transaction")

    def trim(self, idle_seconds: float = SPARE_SECONDS, keep: int = KEPT_SESSIONS) -> None:
        oldest = time.monotonic() - idle_seconds
        while len(self._idle) > keep and self._idle[0].released_at <= oldest:
            self._idle.pop(0).terminate()

    def close(self) -> None:
        self.trim(0, keep=0)
        for session in list(self.busy):
            session.terminate()


def is_unavailable(error: BaseException) -> bool:
    """Up, but unable to serve: a standby after a failover, a full disk, or locked tables."""
    return getattr(error, "sqlstate", None) in ("25006", "53100", "53200", "55P03", "57014")


class Databases(dict[str, Database]):
    """Every database by its connection's name. `async with` watches and then closes them."""

    def __init__(self, settings: Settings, longest_job: float = 3600) -> None:
        # Only a frozen or vanished worker can idle for longer than its longest job may run.
        frozen = str(min(round((longest_job + 60) * 1000), 2**31 - 1))
        options = {
            "application_name": "enlist",
            "default_transaction_isolation": "read committed",
            "standard_conforming_strings": "on",
            "lock_timeout": str(min(round(settings.lock_timeout * 1000), 2**31 - 1)),
            "idle_in_transaction_session_timeout": frozen,
            "idle_session_timeout": frozen,
            "client_connection_check_interval": "1000",
            "tcp_keepalives_idle": "20",
            "tcp_keepalives_interval": "5",
            "tcp_keepalives_count": "3",
            "tcp_user_timeout": "35000",  # keepalives are not sent while an answer is under way
        }
        super().__init__({n: Database(n, url, options) for n, url in settings.databases.items()})
        self.home = self[HOME]

    async def __aenter__(self) -> "Databases":
        from enlist.store.watchdog import Watchdog

        # Plain tasks: a task group would wrap the errors of the `async with` body.
        self._watchdogs = [asyncio.create_task(Watchdog(db).run()) for db in self.values()]
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._watchdogs:
            task.cancel()
        self.close()

    def close(self) -> None:
        for database in self.values():
            database.close()
