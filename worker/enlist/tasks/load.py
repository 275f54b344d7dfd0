"""`load`: streams a delimited text file into a table."""

import socket
from collections.abc import Iterable
from functools import partial

from enlist.delimited.faults import FileFault
from enlist.delimited.loader import load_file
from enlist.delimited.options import LoadOptions, TableName
from enlist.errors import TaskError
from enlist.model.fields import Variable
from enlist.model.task import Finder, Mistake, Task, task_kind, template_reads
from enlist.tasks._paths import is_downloaded, render_path
from enlist.tasks._step import Step
from enlist.values import Typed

_MEND_AT_SOURCE = (
    "This job downloaded the file, so mend it at its source and delete this copy, {} on {}: "
    "the next attempt would reuse the copy as it is, or overwrite your edits."
)


@task_kind("load")
class Load(LoadOptions, Task):
    load: str
    """A file, plain or gzipped, relative to the current folder."""
    table: TableName
    count: Variable | None = None
    """A variable for the number of rows loaded."""

    def link(self, find: Finder) -> Iterable[Mistake]:
        if "://" in self.load:
            yield Mistake("load", 'loads a URL. Fetch it first, with a "download" task.')
        if self.rejects == self.table:
            yield Mistake("rejects", "keeps its rejects in the table that it loads. Name another.")

    def reads(self) -> Iterable[tuple[str, str]]:
        return template_reads(load=self.load)

    def writes(self) -> Iterable[str]:
        return [self.count] if self.count else []

    async def run(self, step: Step) -> None:
        path = render_path(self.load, step)
        progress = partial(step.db.journal.on_progress, step.node.label)
        try:
            count = await load_file(await step.db.session(), path, self.table, self, progress)
        except TaskError as error:
            if isinstance(error.__cause__, FileFault) and is_downloaded(step, path):
                cure = _MEND_AT_SOURCE.format(path.absolute(), socket.gethostname())
                raise TaskError(f"{error} {cure}") from error.__cause__
            raise
        if self.count:
            step.assign(self.count, Typed("int", count))
