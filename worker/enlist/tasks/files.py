"""`files`: runs its tasks once for each file that a pattern matches, in order of name."""

import glob
import os
from collections.abc import Iterable

import anyio.to_thread

from enlist.model.task import task_kind, template_reads
from enlist.tasks._paths import FOUND_FILE, render_path
from enlist.tasks._step import Step
from enlist.tasks.foreach import ListLoop
from enlist.values import Typed


@task_kind("files")
class Files(ListLoop):
    files: str
    """A pattern with * and **, relative to the current folder."""

    def reads(self) -> Iterable[tuple[str, str]]:
        return template_reads(files=self.files)

    async def items(self, step: Step) -> Typed:
        pattern = str(render_path(self.files, step, glob.escape))
        found = await anyio.to_thread.run_sync(
            lambda: sorted(filter(os.path.isfile, glob.iglob(pattern, recursive=True)))
        )
        return Typed([FOUND_FILE], found)
