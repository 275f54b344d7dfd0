"""`tasks`: a container that only groups its tasks."""

from enlist.model.task import Container, task_kind
from enlist.transactions.procedure import Procedure


@task_kind("tasks")
class Sequence(Container):
    async def compile(self, procedure: Procedure) -> bool:
        await procedure.children()
        return True
