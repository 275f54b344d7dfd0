"""`set`: assigns SQL expressions to variables, in the order written."""

from collections.abc import Iterable

from enlist import sql
from enlist.model.fields import Expression, Variable
from enlist.model.task import Task, task_kind
from enlist.tasks._step import Step
from enlist.transactions.procedure import Procedure


@task_kind("set")
class Set(Task):
    set: dict[Variable, Expression]

    def reads(self) -> Iterable[tuple[str, str]]:
        assigned = []
        for name, expression in self.set.items():
            for reference in sql.expression(expression).references:
                if reference.partition(".")[0] not in assigned:
                    yield "set", f":{reference}"
            assigned.append(name)

    def writes(self) -> Iterable[str]:
        return self.set

    async def run(self, step: Step) -> None:
        for name, expression in self.set.items():
            step.assign(name, await step.db.evaluate(expression), is_from_sql=True)

    async def compile(self, procedure: Procedure) -> bool:
        for name, expression in self.set.items():
            [column] = await procedure.fetch_row(sql.expression(expression))
            procedure.assign(name, *column)
        return True
