"""One attempt at a job, as a worker and `enlist run` both make it."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID, uuid4

from enlist.engine.outcomes import Failure
from enlist.engine.run import Run
from enlist.engine.step import Variables
from enlist.errors import Busy
from enlist.job import Job
from enlist.model.catalog import Catalog
from enlist.model.outline import outline
from enlist.model.package import DEFAULT_TIMEOUT
from enlist.model.plan import Plan
from enlist.settings import Settings
from enlist.store import checkpoints, exclusive
from enlist.store.receipts import Receipt
from enlist.store.sessions import Databases
from enlist.transactions.journal import Journal, NextJob
from enlist.transactions.locks import JobLocks
from enlist.transactions.transaction import Opening

MAX_TREE_TASKS = 500


@dataclass(slots=True)
class Attempt:
    failure: Failure | None
    plan: Plan | None = None
    run: Run | None = None

    def tree(self) -> dict[str, Any] | None:
        """The plan's outline, each task with its outcome."""
        if not (self.plan and self.run):
            return None
        outcomes = self.run.outcomes()

        def filled(task: dict[str, Any], otherwise: str = "not run") -> dict[str, Any]:
            own = outcomes.get(task["path"], {"outcome": otherwise})
            inside = "resumed" if own["outcome"] == "resumed" else "not run"
            tasks = [filled(child, inside) for child in task["tasks"]]
            return task | own | {"tasks": tasks, "on_error": [*map(filled, task["on_error"])]}

        return filled(outline(self.plan.root))

    def details(self, worker: str) -> dict[str, Any]:
        """A failed attempt, as its job's history keeps it."""
        assert self.failure
        is_small = self.plan and len(self.plan.paths) <= MAX_TREE_TASKS
        failure, tree = self.failure, self.tree() if is_small else None
        return {
            "task": failure.task,
            "error": failure.error,
            "detail": failure.detail,
            "worker": worker,
            "tree": tree,
        }


@dataclass
class Runner:
    settings: Settings
    catalog: Catalog
    id: UUID = field(default_factory=uuid4)
    on_sent: Callable[[], None] = lambda: None
    on_conflict: Callable[[str], None] = lambda package: None
    on_progress: Callable[[str, int, int | None], None] = lambda task, done, total: None

    def __post_init__(self) -> None:
        timeouts = [plan.package.timeout or 0 for plan in self.catalog.values()]
        self.databases = Databases(self.settings, max([DEFAULT_TIMEOUT, *timeouts]))
        self._reruns: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.locks = JobLocks(self.databases.home)

    def queue_of(self, package: str) -> str:
        plan = self.catalog.get(package)
        return (plan and plan.package.queue) or self.settings.queue

    async def attempt(
        self,
        job: Job,
        plan: Plan,
        variables: Variables,
        receipt: Receipt | None,
        is_alone: bool = False,
        opening: Opening | None = None,
        next_job: NextJob = nullcontext,
    ) -> Attempt:
        """Run the package. Without a `receipt`, the job is taken to be new, or `Claimed` is raised.

        With one, the caller holds the job's lock. `is_alone` says that no retry will follow.
        """
        package, number = plan.package, receipt.attempts + 1 if receipt else 1
        if receipt and (refusal := await self._admit(job, plan, receipt, is_alone)):
            return Attempt(refusal)
        journal = Journal(
            self.databases,
            job,
            plan.root.timeout or DEFAULT_TIMEOUT,
            self.queue_of,
            receipt is None,
            bool(receipt and receipt.has_checkpoints),
            lambda: self.on_conflict(job.package),
            self.on_progress,
            self.on_sent,
            self._reruns[job.package],
            opening,
            next_job,
        )
        run = Run(job, number, is_alone or package.retry.is_last(number), journal)
        return Attempt(await run.execute(plan, variables), plan, run)

    async def _admit(
        self, job: Job, plan: Plan, receipt: Receipt, is_alone: bool
    ) -> Failure | None:
        if receipt.has_checkpoints:
            async with self.databases.home.session() as db:
                paths = {path for path, _, _ in await checkpoints.summary(db, job.id)}
            if gone := paths - plan.paths:
                # The first part of its path that the package lacks.
                steps = min(gone).split("/")
                name = next(
                    s
                    for n, s in enumerate(steps)
                    if n and "/".join(steps[: n + 1]) not in plan.paths
                )
                why = (
                    f'The job has a checkpoint for "{min(gone)[1:]}", which has left the package. '
                    f'If it was only edited, give it "name: {name}"; else '
                    "put it back, or start the job again with --from-start."
                )
                return Failure(None, why, reason="package_changed", is_final=True)
        elif plan.package.checkpoints == "always":
            why = (
                'The package has "checkpoints: always", and this job has no checkpoint to resume '
                'from. Give the id of the job that failed, or use "if_exists".'
            )
            return Failure(None, why, reason="no_checkpoint", is_final=True)
        if plan.package.is_exclusive:
            async with self.databases.home.transaction() as db:
                holder = await exclusive.take(db, job, while_running=is_alone)
            if holder != job.id:
                raise Busy(f'"{job.package}" is exclusive, and job {holder} has not finished.')
        return None
