"""`download`: a URL into a file that appears only when it is whole."""

import asyncio
import hashlib
import os
import re
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, quote, unquote, urlsplit

from pydantic import field_validator

from enlist.errors import TaskError
from enlist.model import templates
from enlist.model.fields import Text
from enlist.model.task import Finder, Mistake, Task, task_kind, template_reads
from enlist.redaction import address
from enlist.tasks._paths import confined, note_download, render_path
from enlist.tasks._remote import SCHEMES, fetch, in_thread
from enlist.tasks._step import Step

# A URL's template: scheme and login, host, path, query.
_PARTS = re.compile(r"((?:[^/?#]*://)?(?:[^/?#]*@)?)([^/?#]*)([^?]*)(.*)", re.DOTALL)


@task_kind("download")
class Download(Task):
    download: str
    """An http, https, ftp, sftp or s3 URL. A job's values may stand in its path and its query."""
    to: str
    """The file, relative to the current folder. Missing folders are created."""
    headers: dict[str, Text] = {}
    """For HTTP."""

    @field_validator("download")
    @classmethod
    def _has_a_fixed_host(cls, url: str) -> str:
        login, host, _, _ = _PARTS.findall(url)[0]
        if name := next(templates.references([login, host]), None):
            raise ValueError(
                f'lets "{name}" choose the server. Write the host out or take it from '
                "${env.NAME}, and put a / before the job's values"
            )
        if templates.is_constant([login, host]):
            _split(url)
        return url

    def link(self, find: Finder) -> Iterable[Mistake]:
        if self.to.rpartition("/")[2] in ("", ".", ".."):
            yield Mistake("to", 'has a folder as "to". Add the name of the file.')
        if self.headers and self.download.lower().startswith(("ftp:", "sftp:", "s3:")):
            yield Mistake("headers", 'has "headers", which only HTTP sends. Remove them.')
        for name in self.headers:
            if not re.fullmatch(r"[\w!#%&'*+.^`|~-]+", name, re.ASCII):
                yield Mistake("headers", "has a header whose name is not one word. Mend it.")

    def reads(self) -> Iterable[tuple[str, str]]:
        return template_reads(download=self.download, to=self.to, headers=self.headers)

    async def run(self, step: Step) -> dict[str, Any]:
        url, path = self._url(step), render_path(self.to, step)
        headers = {n: templates.render_text(v, step.lookup) for n, v in self.headers.items()}
        # The thread that writes reports too, and may outlive the task.
        report = partial(step.db.journal.on_progress, step.node.label)
        progress = partial(asyncio.get_running_loop().call_soon_threadsafe, report)
        try:
            with closing(_Part(path, f"{step.run.job.id}{step.path}", progress)) as part:
                await fetch(url, headers, part)
                await in_thread(part.seal)
                part.publish()
        except Exception as error:
            # Each library has errors of its own, and some quote the URL.
            why = re.sub(r"\?\S+", "", str(error)).rstrip(".: ") or "the connection was cut"
            for secret in filter(None, (url.password, unquote(url.password or ""))):
                why = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", why)
            shown = f"{url.scheme}://{address(url.geturl())}"
            raise TaskError(f"Cannot download {shown} to {path}: {why}.") from None
        note_download(step, path)
        return {"size": part.size, "sha256": part.digest.hexdigest()}

    async def is_still_done(self, step: Step, evidence: Any) -> bool:
        def is_same(path: Path) -> bool:
            with suppress(OSError), path.open("rb") as file:
                return bool(
                    path.stat().st_size == evidence["size"]
                    and hashlib.file_digest(file, "sha256").hexdigest() == evidence["sha256"]
                )
            return False

        note_download(step, path := render_path(self.to, step))
        return bool(evidence and await in_thread(is_same, path))

    def _url(self, step: Step) -> SplitResult:
        def whole(reference: str, text: str) -> str:
            return quote(text, safe="")

        def in_path(reference: str, text: str) -> str:
            return text if reference.startswith("env.") else quote(confined(reference, text))

        parts = zip(_PARTS.findall(self.download)[0], (whole, None, in_path, whole), strict=True)
        try:
            return _split("".join(templates.render_text(p, step.lookup, how) for p, how in parts))
        except ValueError as error:
            raise TaskError(f'"download" {error}.') from None


def _split(text: str) -> SplitResult:
    """The error does not quote the URL: in a malformed one, any part may be the password."""
    with suppress(ValueError):
        url = urlsplit(text)
        if url.scheme in SCHEMES and url.hostname and url.port != 0:
            return url
    raise ValueError(
        f"must be a URL with a host, for one of {', '.join(SCHEMES)}. "
        "In a password, write / ? # as %2F %3F %23"
    )


class _Part:
    """The file while it grows. If the system allows, it has no name, so a kill leaves nothing."""

    def __init__(self, path: Path, owner: str, progress: Callable[..., object]) -> None:
        self.size, self.digest = 0, hashlib.sha256()
        self.total: int | None = None
        self._path, self._progress = path, progress
        # The same on each attempt, so the next one removes what a killed worker left.
        self._hidden = path.with_name(f".{hashlib.sha256(owner.encode()).hexdigest()[:16]}.part")
        path.parent.mkdir(parents=True, exist_ok=True)
        self._hidden.unlink(missing_ok=True)
        try:
            handle = os.open(path.parent, os.O_WRONLY | getattr(os, "O_TMPFILE", 0), 0o666)
        except OSError:
            handle = os.open(self._hidden, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        self._file = os.fdopen(handle, "wb")

    def write(self, chunk: bytes) -> None:
        self._file.write(chunk)  # raises once the task has ended, which stops its thread
        self.digest.update(chunk)
        self.size += len(chunk)
        self._progress(self.size, self.total)

    def seal(self) -> None:
        if self.total not in (None, self.size):
            raise TaskError(f"the server sent {self.size:,} of {self.total:,} bytes")
        self._file.flush()
        os.fsync(self._file.fileno())

    def publish(self) -> None:
        if not self._hidden.exists():
            # Only with a descriptor does Python call linkat, which follows the link in /proc.
            handle = self._file.fileno()
            os.link(f"/proc/self/fd/{handle}", self._hidden, src_dir_fd=handle)
        self._hidden.replace(self._path)

    def close(self) -> None:
        self._hidden.unlink(missing_ok=True)
        self._file.close()
