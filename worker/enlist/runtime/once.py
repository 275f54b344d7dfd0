"""`enlist run`: one attempt in this process, with no broker and no dead letter."""

import itertools
from dataclasses import dataclass, field, replace
from typing import Any

import anyio

from enlist import job as wire
from enlist.errors import Busy, Claimed, Hopeless, InputError, Lost, Unknown
from enlist.job import Job
from enlist.runtime.attempts import Attempt, Runner
from enlist.runtime.policy import LOSSES_IN_A_ROW
from enlist.runtime.setup import check_databases
from enlist.store import checkpoints, receipts
from enlist.store.receipts import Receipt
from enlist.transactions import recovery
from enlist.values import from_json


@dataclass
class Report:
    job: Job
    attempt: Attempt
    was_done: bool = False  # by an earlier run, so nothing ran now
    result: Any = None
    has_standing_failure: bool = False  # it is checkpointed, so only --resume tries it again
    has_sent: bool = False  # it committed messages, which only a worker relays
    repeated: list[str] = field(default_factory=list)  # the paths that --from-start forgot


async def run_once(
    runner: Runner,
    package: str,
    parameters: dict[str, Any],
    job_id: str | int,
    *,
    resume: bool = False,
    from_start: bool = False,
) -> Report:
    """`resume` tries checkpointed failures again, and `from_start` forgets every checkpoint."""
    if resume and from_start:
        raise InputError("--resume and --from-start contradict each other. Give one.")
    try:
        typed = runner.catalog[package].package.read_parameters(parameters)
    except (Hopeless, Unknown) as error:
        raise InputError(str(error)) from None
    job = wire.decode(wire.encode(job_id, package, typed))
    async with runner.databases:
        await check_databases(runner)
        await recovery.sweep(runner.databases, 0)
        repeated, sent = None, anyio.Event()
        runner.on_sent = sent.set
        for losses in itertools.count(1):
            try:
                async with runner.locks.hold(job.id):
                    if repeated is None:
                        repeated = await _prepare(runner, job, resume, from_start)
                    report = await _attempt(runner, job)
                    return replace(report, repeated=repeated, has_sent=sent.is_set())
            except Busy as error:
                raise InputError(f"{error} Wait for it to end.") from None
            except (Lost, Claimed):
                if losses >= LOSSES_IN_A_ROW:
                    raise
                await anyio.sleep(0.02 * losses)
    raise AssertionError


async def _prepare(runner: Runner, job: Job, resume: bool, from_start: bool) -> list[str]:
    async with runner.databases.home.transaction() as db:
        receipt = await receipts.open_receipt(db, job, runner.id)
        _refuse(job, receipt, resume or from_start)
        if receipt.state != "pending":
            return []
        await receipts.adopt(db, job)
        known = await checkpoints.summary(db, job.id) if from_start else []
        if resume or from_start:
            await checkpoints.forget(db, [job.id], only_failures=resume)
    return [path[1:] for path, state, _ in known if state == "done"]


def _refuse(job: Job, receipt: Receipt, is_asked: bool) -> None:
    if receipt.state == "dead":
        raise InputError(
            f"Job {job.id} is a dead letter. Use `enlist dead replay`, or another --id."
        )
    if receipt.state == "cancelled":
        raise InputError(f"Job {job.id} was cancelled. Use another --id.")
    if receipt.state == "done" and not receipt.is_for(job):
        raise InputError(
            f"Job {job.id} was done with another package or other parameters. Use another --id."
        )
    if receipt.has_checkpoints and not (receipt.is_for(job) or is_asked):
        raise InputError(
            f"Job {job.id} has committed work under other parameters. Add --resume to keep that "
            "work, or --from-start to repeat it; or use another --id."
        )


async def _attempt(runner: Runner, job: Job) -> Report:
    home, plan = runner.databases.home, runner.catalog[job.package]
    await recovery.finish_job(runner.databases, job.id)
    async with home.session() as db:
        receipt = await receipts.open_receipt(db, job, runner.id)
    _refuse(job, receipt, is_asked=False)
    report = Report(job, Attempt(None), was_done=receipt.state == "done")
    if not report.was_done:
        variables = plan.package.bind(job.parameters)
        report.attempt = await runner.attempt(job, plan, variables, receipt, is_alone=True)
    async with home.session() as db:
        if report.attempt.failure:
            await receipts.record_attempt(db, job, report.attempt.details("enlist run"))
            known = await checkpoints.summary(db, job.id)
            report.has_standing_failure = any(state == "failed" for _, state, _ in known)
        else:
            report.result = from_json(await receipts.result_of(db, job.id) or "null")
    return report
