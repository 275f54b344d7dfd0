"""`package`: runs another package inside this job."""

from collections.abc import Iterable
from typing import Any

from pydantic import Field

from enlist.errors import Reject, TaskError, suggest
from enlist.model import templates
from enlist.model.fields import Variable, Variables
from enlist.model.task import Finder, Mistake, Task, task_kind, template_reads
from enlist.tasks._step import Step


@task_kind("package")
class Call(Task):
    package: str
    with_: dict[str, Any] = Field(default={}, alias="with")
    into: Variables | dict[Variable, str] = []
    """What the package returns, by name or in order; or {my_name: its_name}."""

    @property
    def callee(self) -> str:
        return self.package

    def link(self, find: Finder) -> Iterable[Mistake]:
        try:
            child = find(self.package)
        except ValueError as error:
            yield Mistake("package", f'calls the unknown package "{self.package}". {error}')
            return
        if child is None:
            return
        yield from child.check_arguments("with", self.with_)
        if isinstance(self.into, list):
            mine, its = self.into, child.returns
            is_by_order = len(mine) == len(its) and set(mine).isdisjoint(its)
            self.into = dict(zip(mine, its if is_by_order else mine, strict=True))
        for name in self.into.values():
            if name not in child.returns:
                cure = suggest(name, child.returns, f'Add it to the "returns" of "{child.name}".')
                yield Mistake(
                    "into", f'takes "{name}", which "{child.name}" does not return. {cure}'
                )

    def reads(self) -> Iterable[tuple[str, str]]:
        return template_reads(with_=self.with_)

    def writes(self) -> Iterable[str]:
        return self.into

    async def run(self, step: Step) -> None:
        callee = step.node.children[0].package
        try:
            variables = callee.bind(templates.render(self.with_, step.lookup))
        except Reject as error:
            raise TaskError(f'Cannot call "{self.package}": {error}') from None
        child = await step.run_package(variables)
        assert isinstance(self.into, dict)
        for mine, its in self.into.items():
            step.assign(mine, child.lookup(its))
