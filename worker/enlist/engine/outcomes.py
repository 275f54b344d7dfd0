"""How tasks end, and the record of a run."""

import traceback
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from enlist.errors import EnlistError, Reject, Retry
from enlist.redaction import presentable
from enlist.values import seconds


class Outcome(StrEnum):
    DONE = "done"
    RESUMED = "resumed"  # an earlier attempt did it
    DISABLED = "disabled"
    SKIPPED = "skipped"
    NOT_RUN = "not run"
    FAILED = "failed"
    STOPPED = "stopped"  # cut off, or never started, because of another's failure
    ROLLED_BACK = "rolled back"


@dataclass(slots=True)
class Failure:
    task: str | None
    error: str
    detail: str | None = None  # the SQL or the traceback
    reason: str | None = None  # set if no retry can help
    retry_after: float | None = None
    is_final: bool = False

    @classmethod
    def of(cls, error: BaseException, task: str | None) -> "Failure":
        detail = "\n".join(getattr(error, "__notes__", ()))
        text = traceback.format_exception_only(error)[0].strip()
        if isinstance(error, EnlistError):
            text = str(error)
        elif not detail:
            detail = "".join(traceback.format_exception(error))
        failure = cls(task, presentable(text, 4000), presentable(detail) or None)
        if isinstance(error, Reject):
            failure.reason, failure.is_final = error.reason, True
        elif isinstance(error, Retry):
            try:
                failure.retry_after = seconds(error.after)
            except ValueError as invalid:
                failure.error += f' ("after" {invalid})'
        return failure


class Failed(Exception):
    """Carries a failure up through the containers."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


@dataclass(slots=True)
class Record:
    """A task's latest outcome. In a loop it stands for all the turns, so memory stays flat."""

    outcome: Outcome = Outcome.NOT_RUN
    is_running: bool = False  # still true if it was cut off
    seconds: float = 0
    runs: int = 0
    error: str | None = None
    unit: Any = None

    def end(self, outcome: Outcome, unit: Any = None, error: str | None = None) -> None:
        self.is_running = False
        # A turn that passed the task over must not hide the turns that ran it.
        if not (self.runs and outcome in (Outcome.SKIPPED, Outcome.RESUMED)):
            self.outcome, self.unit, self.error = outcome, unit, error

    def as_json(self) -> dict[str, Any]:
        outcome = Outcome.STOPPED if self.is_running else self.outcome
        if outcome is Outcome.DONE and self.unit and self.unit.is_undone:
            outcome = Outcome.ROLLED_BACK
        found = {"outcome": str(outcome), "seconds": round(self.seconds, 4), "runs": self.runs}
        return {**found, "error": self.error} if self.error else found
