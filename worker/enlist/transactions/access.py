"""One task's use of the databases: its transaction's sessions, or lone ones if it has none."""

from typing import TYPE_CHECKING

import asyncpg

from enlist import sql, tracing
from enlist.engine.step import Step
from enlist.errors import TaskError, suggest
from enlist.job import Message
from enlist.settings import HOME
from enlist.store import outbox
from enlist.store.sessions import Session
from enlist.transactions import binding
from enlist.transactions.explain import explain
from enlist.transactions.transaction import Transaction
from enlist.values import Typed

if TYPE_CHECKING:
    from enlist.transactions.journal import Journal


class Access:
    def __init__(self, journal: "Journal", step: "Step[Access]") -> None:
        self.journal, self.step = journal, step
        transaction = step.unit and step.unit.transaction
        self.transaction = transaction if isinstance(transaction, Transaction) else None
        self.lone: list[Session] = []
        self.has_turn = False

    async def session(self, name: str | None = None) -> Session:
        """The task's connection, or the named one, enlisted in its transaction."""
        name = self._known(name or self.step.node.connection)
        if not self.transaction:
            mine = next((s for s in self.lone if s.database.name == name), None)
            return mine or await self.lone_session(name)
        if not self.has_turn:
            await self.transaction.turn.acquire()
            self.has_turn = True
        session = self.transaction.sessions.get(name) or await self.transaction.enlist(name)
        session.tasks[self.step.node.label] = None
        return session

    async def lone_session(self, name: str) -> Session:
        """A further session, outside any transaction, that is reset when the task ends."""
        session = await self.journal.databases[self._known(name)].acquire()
        self.lone.append(session)
        session.encloses = tuple(t.sessions for t in self.journal.above(self.step))
        session.tasks[self.step.node.label] = None
        return session

    def _known(self, name: str) -> str:
        if name not in self.journal.databases:
            cure = suggest(name, self.journal.databases, f"Set ENLIST_CONNECTION_{name.upper()}.")
            raise TaskError(f'There is no connection "{name}". {cure}')
        return name

    async def execute(
        self, statement: sql.Statement, wants_rows: bool = False
    ) -> tuple[binding.Binding | None, list[asyncpg.Record], str]:
        return await binding.execute(await self.session(), statement, self.step.lookup, wants_rows)

    async def evaluate(self, expression: str, test: bool = False) -> Typed:
        bound, rows, _ = await self.execute(sql.expression(expression, test), wants_rows=True)
        if not bound or len(rows) != 1:
            raise TaskError(f"{expression} gives {len(rows)} values, not one. Use array(...).")
        return bound.read(rows[0])[0]

    async def holds(self, condition: str) -> bool:
        return bool((await self.evaluate(condition, test=True)).value)

    async def send(self, message: Message, package: str | None = None, delay: float = 0) -> None:
        """Send when the transaction commits. `package` is given if the message is a job."""
        assert self.transaction
        message.headers = tracing.outgoing_headers()
        await outbox.add(await self.session(HOME), message, package, delay, self.journal.job.id)
        self.transaction.has_messages = True

    def sessions(self) -> list[Session]:
        joined = self.transaction.sessions.values() if self.transaction and self.has_turn else ()
        return [*self.lone, *joined]

    def explain(self, error: Exception) -> Exception:
        return explain(error, self.sessions())

    async def close(self) -> None:
        if self.transaction and self.has_turn:
            self.has_turn = False
            self.transaction.turn.release()
        while self.lone:
            session = self.lone.pop()
            await session.database.restore(session)
