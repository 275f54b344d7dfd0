"""The failure policy, as a table and as properties."""

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from enlist.engine.outcomes import Failure
from enlist.errors import Busy, Claimed, Lost, Outage
from enlist.model.package import MAX_RETRY_DELAY, RetryPolicy
from enlist.runtime.policy import UNKNOWN, Action, Decision, decide

DEFAULT = RetryPolicy()
ONCE = RetryPolicy.model_validate({"attempts": 1})
ENDLESS = RetryPolicy.model_validate({"attempts": "unlimited", "delays": ["0s"]})
FAILED = Failure("task", "it failed")
NEWER = Failure(None, "no such package", reason=UNKNOWN)
RERUN = Decision(Action.RERUN)


def later(delay):
    return Decision(Action.POSTPONE, delay)


def dead(reason):
    return Decision(Action.DEAD_LETTER, reason=reason)


def asking(delay):
    return Failure("task", "later, please", retry_after=delay)


@pytest.mark.parametrize(
    ("trouble", "count", "policy", "decision"),
    [
        (FAILED, 1, DEFAULT, RERUN),
        (FAILED, 2, DEFAULT, later(1)),
        (FAILED, 6, DEFAULT, later(3600)),
        (FAILED, 7, DEFAULT, dead("attempts_used_up")),
        (FAILED, 1, ONCE, dead("attempts_used_up")),
        (FAILED, 10, ENDLESS, RERUN),
        (FAILED, 11, ENDLESS, later(0.1)),
        (Failure("task", "no", reason="rejected", is_final=True), 1, ENDLESS, dead("rejected")),
        (asking(0.25), 1, DEFAULT, later(0.3)),
        (asking(45), 1, DEFAULT, later(45)),
        (asking(61), 1, DEFAULT, later(75)),
        (asking(10**9), 1, DEFAULT, later(86400)),
        (asking(5), 1, ONCE, dead("attempts_used_up")),
        (NEWER, 1, ONCE, later(0.1)),
        (NEWER, 3, ONCE, later(10)),
        (NEWER, 7, ENDLESS, dead(UNKNOWN)),
        (Outage("down", "home"), 99, ONCE, Decision(Action.PAUSE)),
        (Outage("down", "other"), 99, ONCE, later(5)),
        (Lost(), 9, ONCE, RERUN),
        (Lost(), 10, ONCE, Decision(Action.CHARGE)),
        (Busy(), 1, ONCE, later(1)),
        (Claimed(), 1, ONCE, RERUN),
        (Claimed(), 10, ONCE, later(1)),
    ],
)
def test_each_kind_of_trouble_has_its_decision(trouble, count, policy, decision):
    assert decide(trouble, count, policy) == decision


counts = st.integers(1, 40)
milliseconds = st.sampled_from([0, 1, 100, 2500, 3_600_000])


def policy_of(attempts, delays):
    written = [f"{delay}ms" for delay in delays]
    return RetryPolicy.model_validate({"attempts": attempts or "unlimited", "delays": written})


@seed(6)
@settings(max_examples=300, deadline=None, database=None)
@given(
    st.none() | counts,
    st.lists(milliseconds, min_size=1, max_size=4),
    st.none() | st.floats(0, 200_000),
    counts,
)
def test_a_failing_job_dies_at_its_last_attempt_and_never_returns_early(
    attempts, delays, asked, number
):
    decision = decide(asking(asked), number, policy_of(attempts, delays))
    if attempts and number >= attempts:
        assert decision == dead("attempts_used_up")
        return
    wanted = delays[min(number, len(delays)) - 1] / 1000 if asked is None else asked
    assert min(wanted, MAX_RETRY_DELAY) * 0.9999 - 1e-6 <= decision.delay <= 1.25 * wanted + 0.1
    assert decision.action is (Action.POSTPONE if decision.delay else Action.RERUN)
    assert decision.delay or number <= 10


@seed(6)
@settings(max_examples=200, deadline=None, database=None)
@given(
    st.sampled_from([Outage("down", "home"), Outage("down", "other"), Busy(), Claimed(), Lost()]),
    st.none() | counts,
    counts,
)
def test_an_interruption_neither_ends_a_job_nor_spins(trouble, attempts, count):
    action = decide(trouble, count, policy_of(attempts, [0])).action
    assert action not in (Action.DEAD_LETTER, Action.ACKNOWLEDGE)
    assert action is not Action.CHARGE or isinstance(trouble, Lost)
    assert action is not Action.RERUN or count < 10
