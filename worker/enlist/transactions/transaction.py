"""One transaction of a job, on the home database and on any others that its tasks enlist.

It always claims its receipt or checkpoint on home before any work, and commits it with that work.
"""

import asyncio
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import anyio
import asyncpg

from enlist.errors import Claimed, Conflict, Lost, TaskError
from enlist.job import Job
from enlist.model.plan import Node
from enlist.settings import HOME
from enlist.store import checkpoints, receipts
from enlist.store.sessions import RESET, RESET_BUT_LOCKS, ROLLBACK_SECONDS, Session
from enlist.transactions import two_phase
from enlist.transactions.explain import explain
from enlist.values import checked_json

if TYPE_CHECKING:
    from enlist.transactions.journal import Journal

_TEXT = "convert_from(decode(${}, 'hex'), 'UTF8')"
# These two travel with BEGIN, in one round trip. That allows no parameters, so values go as hex.
PREPARE_CLAIMS = f"""
    PREPARE enlist_claim_job (text, text, text) AS
    {receipts.claim_new(_TEXT.format(1), "decode($2, 'hex')", _TEXT.format(3))};
    PREPARE enlist_claim_checkpoint (text, text) AS
    {checkpoints.claim(_TEXT.format(1), _TEXT.format(2))}
"""
# COMMIT of an aborted transaction succeeds, having rolled back; the RESET before it raises.
COMMIT = f"RESET synchronous_commit; COMMIT; {RESET}"
# The reset must commit by itself, or a BEGIN after it would take it into the next transaction.
COMMIT_BEFORE = f"RESET synchronous_commit; COMMIT; BEGIN; {RESET_BUT_LOCKS}; COMMIT"
# After an error of these classes, a commit may have happened all the same.
_UNSURE = ("08", "53", "55", "57", "58", "XX")


@dataclass(slots=True)
class Opening:
    """A new job's transaction, begun in the round trip that commits the job before it."""

    job: Job
    session: Session | None = None
    is_claimed: bool = False

    def drop(self) -> None:
        if session := self.session:
            self.session = None
            session.database.release(session)  # which ends it, and so the transaction


def _claim_job(job: Job) -> str:
    values = job.id.encode().hex(), job.digest.hex(), job.package.encode().hex()
    return "enlist_claim_job('{}', '{}', '{}')".format(*values)


class Transaction:
    def __init__(
        self, journal: "Journal", node: Node, path: str, above: "list[Transaction]"
    ) -> None:
        self.journal, self.node, self.path = journal, node, path
        self.sessions: dict[str, Session] = {}
        self.encloses = (*(transaction.sessions for transaction in above), self.sessions)
        # Held by one task from its first statement to its end. With turns any shorter, one
        # branch's ROLLBACK TO SAVEPOINT could undo another's writes.
        self.turn = asyncio.Lock()
        self.has_ended = False
        self.has_messages = False

    async def enlist(self, name: str) -> Session:
        if session := self.sessions.get(name):
            return session
        if HOME not in self.sessions:
            await self.begin()
        if name != HOME:
            await (await self._acquire(name)).execute(f"BEGIN ISOLATION LEVEL {self.node.level}")
        return self.sessions[name]

    async def _acquire(self, name: str, begun: Session | None = None) -> Session:
        assert not self.has_ended
        session = self.sessions[name] = begun or await self.journal.databases[name].acquire()
        session.encloses = self.encloses
        return session

    async def begin(self) -> None:
        opening, self.journal.opening = self.journal.opening, None
        home = await self._acquire(HOME, opening.session if opening else None)
        try:
            if opening and opening.session:
                is_claimed, opening.session = opening.is_claimed, None
            else:
                is_claimed = await self._claim(home)
        except (asyncpg.SerializationError, asyncpg.LockNotAvailableError):
            is_claimed = False  # another copy got there first
        except Exception as error:
            if home.is_lost(error):
                raise explain(error, [home]) from error
            home.is_spoiled = True  # after a failover, only a new one finds the new primary
            raise home.database.outage(error) from error  # whatever it is, no task is at fault
        if not is_claimed:
            raise Claimed

    async def _claim(self, home: Session) -> bool:
        job, begin = self.journal.job, f"BEGIN ISOLATION LEVEL {self.node.level}"
        if not home.is_prepared:
            home.is_spoiled = True  # unless both are made
            await home.execute(PREPARE_CLAIMS)
            home.is_prepared, home.is_spoiled = True, False
        if self.path and self.node.has_checkpoint:
            claim = (
                f"enlist_claim_checkpoint('{job.id.encode().hex()}', '{self.path.encode().hex()}')"
            )
        elif not self.path and self.journal.is_new:
            claim = _claim_job(job)
        else:
            await home.execute(begin)
            return bool(self.path) or await receipts.claim_pending(home, job)
        return bool(await home.execute(f"{begin}; EXECUTE {claim}") == "INSERT 0 1")

    async def commit(self, data: Any) -> None:
        is_recorded = self.node.has_checkpoint or not self.path
        if not (self.sessions or is_recorded):
            return
        if self.path and is_recorded:
            await self.journal.flush()
        home = await self.enlist(HOME)
        sessions = list(self.sessions.values())
        try:
            if data is not None and not self.path:
                await receipts.save_result(home, self.journal.job.id, _json(data, '"returns"'))
            elif data and is_recorded:
                row = self.path, "done", _json(data, "A variable")
                await checkpoints.save(home, self.journal.job.id, [row])
        except Exception as error:
            raise explain(error, sessions) from error
        # Cut short, a commit would leave its outcome open, and a failure edge might follow it.
        with anyio.move_on_after(max(self.journal.timeout, 30), shield=True):
            await self._commit(home, sessions)
            if self.has_messages:
                self.journal.on_sent()
            return
        raise Lost(f"{home.database.title} did not finish a commit in time.")

    async def _commit(self, home: Session, sessions: list[Session]) -> None:
        try:
            if len(sessions) == 1:
                await self._commit_alone(home)
            else:
                await two_phase.commit(
                    self.journal.databases, self.journal.job.id, self.sessions, COMMIT
                )
        except Exception as error:
            explained = explain(error, sessions)
            if str(getattr(error, "sqlstate", "")).startswith(_UNSURE):
                explained = explained if isinstance(explained, Conflict) else Lost(str(explained))
            raise explained from error
        self.has_ended = True
        while self.sessions:
            session = self.sessions.popitem()[1]
            session.database.release(session)

    async def _commit_alone(self, home: Session) -> None:
        if self.path or home.is_spoiled:
            await home.execute(COMMIT)
            return
        with self.journal.next_job() as opening:
            if not opening:
                await home.execute(COMMIT)
                return
            # An error of the next job's claim is taken for this commit's, and the receipt tells.
            begin = f"BEGIN ISOLATION LEVEL {self.node.level}; EXECUTE {_claim_job(opening.job)}"
            opening.is_claimed = await home.execute(f"{COMMIT_BEFORE}; {begin}") == "INSERT 0 1"
            opening.session = self.sessions.pop(HOME)
            home.forget_job()

    async def rollback(self) -> None:
        self.has_ended = True
        if not self.sessions:
            return
        with anyio.move_on_after(ROLLBACK_SECONDS, shield=True):
            async with self.turn:  # a task that has been told to stop may still hold it
                await self._restore()
        await self._restore()

    async def _restore(self) -> None:
        while self.sessions:
            session = self.sessions.popitem()[1]
            await session.database.restore(session)


def _json(data: Any, what: str) -> str:
    try:
        return checked_json(data).decode()
    except ValueError as error:
        raise TaskError(f"{what} holds a value that cannot be stored: {error}.") from None
