"""What becomes of a job that did not finish: the whole failure policy, as one pure function."""

import math
from dataclasses import dataclass
from enum import Enum, auto

from enlist.engine.outcomes import Failure
from enlist.errors import Busy, Interrupted, Lost, Outage
from enlist.model.package import MAX_RETRY_DELAY, RetryPolicy
from enlist.settings import HOME

LOSSES_IN_A_ROW = 10
RERUNS_IN_PLACE = 10  # a job that never stops failing must not keep its slot for ever
DEATHS_ALONE = 3
SHORTEST_WAIT = 0.1
BUSY_WAIT = 1.0
OUTAGE_WAIT = 5.0

UNKNOWN = "unknown"  # the reason of a failure that a newer worker might not have


class Action(Enum):
    ACKNOWLEDGE = auto()
    RERUN = auto()  # at once, while the delivery is held
    PAUSE = auto()  # hold the delivery until the server is back
    POSTPONE = auto()  # copy it to a retry queue, then acknowledge
    CHARGE = auto()  # count the interruption as a failed attempt
    DEAD_LETTER = auto()


@dataclass(frozen=True, slots=True)
class Decision:
    action: Action
    delay: float = 0
    reason: str = ""


def decide(trouble: Failure | Interrupted, count: int, policy: RetryPolicy) -> Decision:
    """`count` is the failed attempt's number, or how many times in a row it was so interrupted.

    For an `UNKNOWN` failure it counts only such attempts, since their policy is another.
    """
    if isinstance(trouble, Outage):
        return (
            Decision(Action.PAUSE)
            if trouble.connection == HOME
            else Decision(Action.POSTPONE, OUTAGE_WAIT)
        )
    if isinstance(trouble, Lost):
        return Decision(Action.CHARGE if count >= LOSSES_IN_A_ROW else Action.RERUN)
    if isinstance(trouble, Interrupted):
        must_wait = isinstance(trouble, Busy) or count >= RERUNS_IN_PLACE
        return Decision(Action.POSTPONE, BUSY_WAIT) if must_wait else Decision(Action.RERUN)
    if trouble.reason == UNKNOWN:
        if (default := RetryPolicy()).is_last(count):
            return Decision(Action.DEAD_LETTER, reason=UNKNOWN)
        return Decision(Action.POSTPONE, max(default.delay_after(count), SHORTEST_WAIT))
    if trouble.is_final or policy.is_last(count):
        return Decision(Action.DEAD_LETTER, reason=trouble.reason or "attempts_used_up")
    asked = trouble.retry_after
    delay = policy.delay_after(count) if asked is None else _rounded_up(asked)
    if delay == 0 and count <= RERUNS_IN_PLACE:
        return Decision(Action.RERUN)
    return Decision(Action.POSTPONE, max(delay, SHORTEST_WAIT))


def _rounded_up(delay: float) -> float:
    """Each delay has a queue, so the delays that tasks choose are put on a ladder."""
    step = next(step for step in (3600, 900, 60, 15, 1, 0.1) if delay >= 4 * step or step < 1)
    return min(round(math.ceil(round(delay / step, 6)) * step, 1), MAX_RETRY_DELAY)
