"""`tasks`: a container that only groups its tasks."""

from enlist.model.task import Container, task_kind


@task_kind("tasks")
class Sequence(Container):
    pass
