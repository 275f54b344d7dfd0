"""The engine's view of the databases during one attempt at one job."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from enlist.engine.ports import Checkpoint
from enlist.engine.step import Step
from enlist.errors import Claimed
from enlist.job import Job
from enlist.store import checkpoints
from enlist.store.sessions import Databases
from enlist.transactions import recovery
from enlist.transactions.access import Access
from enlist.transactions.transaction import Opening, Transaction
from enlist.values import from_json, to_json

# Lends a waiting job of the same package to a commit, if that job will run straight after it.
NextJob = Callable[[], AbstractContextManager[Opening | None]]


@dataclass(slots=True)
class Journal:
    databases: Databases
    job: Job
    timeout: float
    queue_of: Callable[[str], str]
    is_new: bool  # the job has no receipt yet, and the root transaction takes its lock
    may_resume: bool  # there may be checkpoints, so they are looked up
    on_conflict: Callable[[], None]
    on_progress: Callable[[str, int, int | None], None]  # a task's label, its work done and in all
    on_sent: Callable[[], None]  # outbox rows have committed
    reruns: asyncio.Lock
    opening: Opening | None
    next_job: NextJob
    _notes: dict[str, Checkpoint] = field(default_factory=dict)
    _flushing: asyncio.Lock | None = None

    @staticmethod
    def above(step: Step[Any]) -> list[Transaction]:
        return [u.transaction for u in step.enclosing if isinstance(u.transaction, Transaction)]

    def transaction(self, step: Step[Any]) -> Transaction:
        return Transaction(self, step.node, step.path, self.above(step))

    def access(self, step: Step[Any]) -> Access:
        return Access(self, step)

    async def find(self, path: str) -> Checkpoint | None:
        if not self.may_resume:
            return None
        async with self.databases.home.session() as db:
            found = await checkpoints.find(db, self.job.id, path)
        if found and found[2]:  # a dying worker's commit can land after this attempt has begun
            await recovery.finish_job(self.databases, self.job.id)
        return found and Checkpoint(found[0], found[1] and from_json(found[1]))

    async def save(self, path: str, checkpoint: Checkpoint) -> None:
        self.note(path, checkpoint)
        await self.flush()

    async def delete(self, path: str) -> None:
        async with self.databases.home.session() as db:
            await checkpoints.delete(db, self.job.id, path)

    def note(self, path: str, checkpoint: Checkpoint) -> None:
        self._notes[path] = checkpoint

    async def flush(self) -> None:
        if not self._notes:
            return
        # Notes leave only once they are saved, so a parallel branch's commit waits here too.
        self._flushing = self._flushing or asyncio.Lock()
        async with self._flushing, self.databases.home.session() as db:
            notes = dict(self._notes)
            rows = [(p, n.state, to_json(n.data).decode()) for p, n in notes.items()]
            is_agreed = not rows or await checkpoints.save(db, self.job.id, rows)
            for path in notes if is_agreed else ():
                self._notes.pop(path, None)
        if not is_agreed:  # no failure edge may follow a task that another run has committed
            raise Claimed

    def start_over(self, path: str) -> None:
        self._notes = {p: note for p, note in self._notes.items() if not p.startswith(f"{path}/")}
        self.may_resume = True
        self.on_conflict()
