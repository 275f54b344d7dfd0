"""`foreach`: runs its tasks once for each item of a list."""

from collections.abc import Iterable
from typing import Any, ClassVar

from pydantic import Field

from enlist.errors import TaskError
from enlist.model import templates
from enlist.model.fields import Variable
from enlist.model.task import Container, Finder, Mistake, task_kind, template_reads
from enlist.tasks._step import Step
from enlist.values import Typed, brief, infer, literal, part


class ListLoop(Container):
    repeats: ClassVar[bool] = True

    as_: Variable = Field(default="item", alias="as")
    """The variable that holds each item."""

    def provides(self) -> Iterable[str]:
        return [self.as_]

    async def items(self, step: Step) -> Typed:
        raise NotImplementedError

    async def run(self, step: Step) -> None:
        items = await step.frozen(lambda: self.items(step))
        for number in range(len(items.value or ())):
            await step.run_turn(number, {self.as_: part(items, number)})


@task_kind("foreach")
class Foreach(ListLoop):
    foreach: str | list[Any]
    """$name of a list, or a list."""

    def link(self, find: Finder) -> Iterable[Mistake]:
        if isinstance(self.foreach, str) and not templates.WHOLE.fullmatch(self.foreach):
            yield Mistake("foreach", 'needs a list: write "foreach: $name" or "foreach: [1, 2]".')

    def reads(self) -> Iterable[tuple[str, str]]:
        return template_reads(foreach=self.foreach)

    async def items(self, step: Step) -> Typed:
        kind, value = templates.render_given(self.foreach, step.lookup)
        items = Typed(kind, value) if kind else infer(literal(value))
        if not isinstance(items.value, list | None):
            raise TaskError(f"{self.foreach} is {brief(items.value)}, not a list.")
        return items
