"""`while`: runs its tasks for as long as a SQL condition holds."""

from collections.abc import Iterable
from typing import ClassVar

from pydantic import Field

from enlist import sql
from enlist.model.fields import Expression
from enlist.model.task import Container, sql_reads, task_kind
from enlist.tasks._step import Step


@task_kind("while")
class While(Container):
    repeats: ClassVar[bool] = True

    while_: Expression = Field(alias="while")

    def reads(self) -> Iterable[tuple[str, str]]:
        return sql_reads("while", sql.expression(self.while_))

    async def run(self, step: Step) -> None:
        number = 0
        while await step.run_turn(number, {}, self.while_):
            number += 1
