"""`submit`: sends a follow-up job when the transaction commits."""

from collections.abc import Iterable
from typing import Any
from uuid import uuid4

from pydantic import Field, PrivateAttr

from enlist import job
from enlist.errors import InputError, Reject, TaskError, Unknown
from enlist.model import templates
from enlist.model.fields import Identifier, Queue, Text
from enlist.model.package import Package
from enlist.model.task import Finder, Mistake, Task, task_kind, template_reads
from enlist.sql import quote_text
from enlist.tasks._step import Step
from enlist.transactions.procedure import Procedure
from enlist.values import literal, seconds, to_json


async def submit_job(
    step: Step, package: str, parameters: Any, job_id: object, delay: object, queue: str | None
) -> str:
    try:
        span = 0 if delay is None else seconds(delay)
    except ValueError as error:
        raise TaskError(f'"delay" {error}.') from None
    try:
        job_id = str(uuid4()) if job_id is None else job_id
        body = job.encode(job_id, package, parameters)
        queue = job.read_queue_name(queue) if queue else step.db.journal.queue_of(package)
    except (InputError, ValueError) as error:
        raise TaskError(str(error)) from None
    await step.db.send(job.Message(queue, body, str(job_id)), package, span)
    return str(job_id)


@task_kind("submit")
class Submit(Task):
    submit: str
    """The package."""
    with_: dict[str, Any] = Field(default={}, alias="with")
    id: Identifier | None = None
    """Random by default. A job of the same id takes effect once."""
    delay: Text | None = None
    queue: Queue | None = None
    """Needed for a package that is not among these definitions."""

    _target: Package | None = PrivateAttr(default=None)

    def link(self, find: Finder) -> Iterable[Mistake]:
        try:
            self._target = find(self.submit)
        except ValueError as cure:
            if not self.queue:
                other = 'For another service\'s package, name its "queue".'
                yield Mistake(
                    "submit", f'submits the unknown package "{self.submit}". {cure} {other}'
                )
        if self._target:
            yield from self._target.check_arguments("with", self.with_)
        if self.delay and templates.is_constant(self.delay):
            try:
                seconds(self.delay)
            except ValueError as error:
                yield Mistake("delay", f'has a "delay" that {error}.')

    def reads(self) -> Iterable[tuple[str, str]]:
        return template_reads(with_=self.with_, id=self.id, delay=self.delay)

    async def run(self, step: Step) -> None:
        given = templates.render(self.with_, step.lookup)
        try:
            # Checked here, a wrong value stops this job instead of committing a hopeless one.
            parameters = self._target.read_parameters(given) if self._target else literal(given)
        except (Reject, Unknown) as error:
            raise TaskError(f'Cannot submit "{self.submit}": {error}') from None
        job_id = self.id and templates.render_text(self.id, step.lookup)
        delay = templates.render(self.delay, step.lookup)
        await submit_job(step, self.submit, parameters, job_id, delay, self.queue)

    async def compile(self, procedure: Procedure) -> bool:
        if not self._target or not templates.is_constant(self.delay):
            return False
        values = {}
        for name, template in self.with_.items():
            declared = self._target.parameters[name]
            if templates.is_constant(template):
                values[name] = f"{quote_text(to_json(declared.read(template)).decode())}::jsonb"
            else:
                values[name] = procedure.template(template, declared.type)
        job_id = procedure.template(self.id) if self.id else "gen_random_uuid()::text"
        queue = self.queue or procedure.queue_of(self.submit)
        procedure.submit(self.submit, values, job_id, seconds(self.delay or 0), queue)
        return True
