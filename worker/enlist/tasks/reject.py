"""`reject`: makes the job a dead letter at once."""

from collections.abc import Iterable

from enlist import errors
from enlist.model.fields import Text
from enlist.model.task import Task, task_kind, template_reads
from enlist.model.templates import render_text
from enlist.tasks._step import Step
from enlist.transactions.procedure import Procedure
from enlist.values import Typed


@task_kind("reject")
class Reject(Task):
    reject: Text
    """Why. It may hold ${name}."""

    def reads(self) -> Iterable[tuple[str, str]]:
        return template_reads(reject=self.reject)

    async def run(self, step: Step) -> None:
        def lookup(name: str) -> Typed:
            # A null in the reason must not turn the rejection into a failure that is retried.
            found = step.lookup(name)
            return Typed("text", "null") if found.value is None else found

        raise errors.Reject(render_text(self.reject, lookup))

    async def compile(self, procedure: Procedure) -> bool:
        procedure.decline_if("true")
        return True
