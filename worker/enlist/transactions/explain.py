"""Translates the driver's errors, where they enter, into what they mean for the job."""

from collections.abc import Iterable

import asyncpg

from enlist.errors import Conflict, EnlistError, Interrupted, Lost, TaskError
from enlist.store.sessions import Session

_CONFLICTS = (
    asyncpg.SerializationError,
    asyncpg.DeadlockDetectedError,
    asyncpg.InvalidCachedStatementError,
)
# Any other InternalClientError has ended its session.
_UNDECODABLE = (asyncpg.UnsupportedClientFeatureError, asyncpg.InternalClientError)
_CURES = {
    "40001": "It conflicted with other jobs again and again. If its updates are atomic "
    '(SET n = n + 1), give it "isolation: read_committed".',
    "40P01": "Have all jobs lock their rows in the same order.",
    "25001": 'Give the task "transaction: not_supported" and "autocommit: true".',
    "25P02": "A task caught a database error and went on, so nothing can commit. Let the error "
    "rise, or put the statement in a savepoint: `async with ctx.db.transaction():`.",
    "55P03": 'Another transaction held the lock for longer than the setting "lock_timeout".',
}


def explain(error: Exception, sessions: Iterable[Session]) -> Exception:
    if isinstance(error, Interrupted):
        return error
    cause: BaseException = error
    for session in sessions:
        last = session.last_error
        if session.is_closed() or (last and session.is_lost(last)):
            return Lost(f"The connection to {session.database.title} was lost: {last or error}")
        if session.self_blocked is not None:
            return _noted(
                error,
                f'"{list(session.tasks)[-1]}" waits for a lock held by {session.self_blocked} of '
                "the same job, whose transaction cannot end before this task does. Have it join "
                "that transaction, or move it before or after.",
            )
        # User code may have wrapped or swallowed the error that doomed its transaction.
        if isinstance(last, _CONFLICTS) or (
            last and isinstance(error, asyncpg.InFailedSQLTransactionError)
        ):
            cause = last
        if isinstance(last, asyncpg.DiskFullError) or (last and _is_standby(session, last)):
            session.is_spoiled = True
            return session.database.outage(last)
    if isinstance(error, EnlistError) and cause is error:
        return error
    if isinstance(cause, _UNDECODABLE):
        fields = "Select its fields, as in SELECT * FROM f(...), or cast it to text."
        return _noted(
            error, f"The driver cannot read a value: {str(cause).splitlines()[0]}. {fields}"
        )
    if not isinstance(cause, asyncpg.PostgresError):
        return error
    cure = _CURES.get(getattr(cause, "sqlstate", "")) or _CURES.get(getattr(error, "sqlstate", ""))
    if isinstance(cause, asyncpg.InsufficientPrivilegeError) and "schema enlist" in str(cause):
        cure = "A task left another role set. End its work with RESET ROLE."
    text = " ".join(str(cause).replace("\nDETAIL: ", ":").replace("\nHINT: ", ". ").splitlines())
    text = f"{text.rstrip('.')}. {cure}" if cure else text
    return Conflict(text) if isinstance(cause, _CONFLICTS) else _noted(error, text)


def _is_standby(session: Session, error: Exception) -> bool:
    """A write, or a serializable BEGIN, that met a former primary."""
    is_refused = getattr(error, "sqlstate", None) in ("25006", "0A000")
    return is_refused and getattr(session.get_settings(), "in_hot_standby", "") == "on"


def _noted(error: Exception, text: str) -> TaskError:
    explained = TaskError(text)
    for note in getattr(error, "__notes__", ()):
        explained.add_note(note)
    return explained
