"""Enlist's errors, divided by who is at fault: the input, the job or a server."""

import difflib
from collections.abc import Iterable
from datetime import timedelta


class EnlistError(Exception):
    """Its text names the cause and the cure, so it is shown without a traceback."""

    exit_code = 1


class InputError(EnlistError):
    """A setting, an argument or a file is wrong."""

    exit_code = 2


class PackageError(InputError):
    """Every mistake found in package files, each with its file and line."""

    def __init__(self, mistakes: list[str]) -> None:
        super().__init__("\n".join(mistakes))
        self.mistakes = mistakes


class Unreachable(EnlistError):
    """A server cannot be reached, or did not answer in time."""

    exit_code = 3


class Interrupted(EnlistError):
    """The run cannot go on, through no fault of the job's tasks: no edge or handler sees this."""


class Outage(Interrupted, Unreachable):
    """The database behind `connection` is unreachable."""

    def __init__(self, message: str, connection: str) -> None:
        super().__init__(message)
        self.connection = connection


class Lost(Interrupted, Unreachable):
    """A connection broke, perhaps during a commit. A fresh one may work."""


class Busy(Interrupted):
    """Another copy of the job is running, or another job of its exclusive package."""


class Claimed(Interrupted):
    """The receipt or checkpoint that this run meant to write is taken: it must look again."""


class Conflict(Interrupted):
    """A serialization failure or a deadlock: the transaction may succeed if it is run again."""


class JobFailed(EnlistError):
    """The job became a dead letter, was cancelled, or failed under `enlist.run`."""


class TaskError(EnlistError):
    """A task cannot do its work. The attempt fails, and the package's retry policy applies."""


class Reject(EnlistError):
    """Raise this in a task to make the job a dead letter at once."""

    reason = "rejected"


class Retry(EnlistError):
    """Raise this in a task to fail the attempt and choose the delay before the next."""

    def __init__(
        self, why: str = "the task asked for a retry", *, after: float | str | timedelta
    ) -> None:
        super().__init__(why)
        self.after = after


class Hopeless(Reject):
    """No retry can help this job; `reason` is what its dead letter is filed under."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class Unknown(EnlistError):
    """The job names a package or a parameter that this worker lacks, and a newer one may have."""


def nearest(word: str, known: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(word[:100].lower(), list(known), n=1)), None)


def suggest(word: str, known: Iterable[str], otherwise: str = "") -> str:
    """A sentence that offers the nearest known name, or else `otherwise`."""
    return f'Did you mean "{meant}"?' if (meant := nearest(word, known)) else otherwise


def install_extra(extra: str) -> str:
    """The cure for a missing extra. By its bare name, pip would fetch another project."""
    return (
        f'Install the extra "{extra}": pip install ".[{extra}]" in a clone of Enlist, '
        f'or pip install "enlist[{extra}] @ git+<its URL>"'
    )
