"""One transaction over several databases: the others prepare, and home's commit decides.

Once home's COMMIT is sent, only `recovery` decides, also for the worker that sent it.
"""

from contextlib import suppress
from uuid import uuid4

import asyncpg

from enlist.errors import Outage, TaskError
from enlist.settings import HOME
from enlist.sql import quote_text
from enlist.store import decisions
from enlist.store.sessions import RESET, Database, Databases, Session
from enlist.transactions import recovery

HAS_WRITTEN = "SELECT pg_current_xact_id_if_assigned() IS NOT NULL"
# Such a write takes no transaction id. Reading pg_locks is costly, so it comes last.
HAS_WRITTEN_FOREIGN = """
    SELECT CASE WHEN EXISTS (SELECT FROM pg_foreign_table) THEN EXISTS (
        SELECT FROM pg_locks JOIN pg_foreign_table ON ftrelid = relation
        WHERE pid = pg_backend_pid() AND mode = 'RowExclusiveLock') END
"""
# Only the role that prepared a transaction may finish it, so a task's SET ROLE must end first.
PREPARE = (
    "SET CONSTRAINTS ALL IMMEDIATE; SET SESSION AUTHORIZATION DEFAULT; RESET synchronous_commit; "
    "PREPARE TRANSACTION "
)


def cannot_prepare(database: Database) -> str | None:
    if database.facts["max_prepared"]:
        return None
    return (
        f"{database.title} has prepared transactions off, so no job can write to it. Run "
        '"ALTER SYSTEM SET max_prepared_transactions = 100;" there, and restart that server.'
    )


async def commit(
    databases: Databases, job_id: str, sessions: dict[str, Session], plain: str
) -> None:
    """`plain` is the statement that commits one session by itself."""
    home = sessions[HOME]
    others = [session for session in sessions.values() if session is not home]
    writers = [
        session
        for session in others
        if await session.fetchval(HAS_WRITTEN) or await session.fetchval(HAS_WRITTEN_FOREIGN)
    ]
    if writers:
        await _decide(databases, job_id, home, writers, plain)
    else:
        await home.execute(plain)
    # Last, since even a transaction that wrote nothing may send a notification.
    for reader in (session for session in others if session not in writers):
        try:
            await reader.execute(plain)
        except Exception:  # nothing of the job depends on it
            reader.is_spoiled = True


async def _decide(
    databases: Databases, job_id: str, home: Session, writers: list[Session], plain: str
) -> None:
    decision = uuid4()
    names = {w: recovery.prepared_name(databases, decision, w.database.name) for w in writers}
    participants = {w.database.name: w.database.facts["identity"] for w in writers}
    await decisions.propose(home, decision, job_id, participants)
    try:
        for writer in writers:
            await _prepare(writer, names[writer])
        await home.execute(plain)
    except Exception:
        # Home's transaction must end before recovery can tell whether it committed.
        with suppress(Exception):
            await home.execute("ROLLBACK")
        with suppress(Outage):  # every worker's sweep goes on trying
            await recovery.settle(databases, decision, participants)
        raise
    try:
        for writer in writers:
            with suppress(asyncpg.UndefinedObjectError):  # a sweep was quicker
                await writer.execute(f"COMMIT PREPARED {quote_text(names[writer])}")
        await decisions.delete(home, decision)
    except Exception as error:
        # The job has committed, so this is no failure; but it may not go on until all have.
        if not await recovery.settle(databases, decision, participants):
            raise recovery.unfinished(participants) from error


async def _prepare(writer: Session, name: str) -> None:
    try:
        await writer.execute(f"{PREPARE}{quote_text(name)}; {RESET}")
    except asyncpg.ObjectNotInPrerequisiteStateError as error:
        raise TaskError(cannot_prepare(writer.database) or str(error)) from error
    except asyncpg.FeatureNotSupportedError as error:
        raise TaskError(
            f'{error.args[0]}, and "{writer.database.name}" commits in two phases. There, use no '
            "temporary or foreign table, LISTEN, NOTIFY or WITH HOLD cursor."
        ) from error
    except asyncpg.OutOfMemoryError as error:  # all its slots for prepared transactions are taken
        raise writer.database.outage(error) from error
