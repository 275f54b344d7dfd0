"""What this worker has done: read by the metrics, the heartbeat and `--burst`."""

import time
from bisect import bisect_left
from collections import Counter, defaultdict

DURATION_BOUNDS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 300, 1800)
NEAR_RETRY_SECONDS = 5


class Tally:
    def __init__(self) -> None:
        # By package and outcome: done, retried, dead or duplicate.
        self.outcomes: Counter[tuple[str, str]] = Counter()
        # By package: the done jobs in each bucket of DURATION_BOUNDS and beyond, and their time.
        self.buckets: dict[str, list[int]] = defaultdict(lambda: [0] * (len(DURATION_BOUNDS) + 1))
        self.seconds: dict[str, float] = defaultdict(float)
        self.settled = 0
        self.retries_until = 0.0

    def count(
        self, package: str, outcome: str, seconds: float | None = None, jobs: int = 1
    ) -> None:
        """`seconds` is for each job."""
        self.outcomes[package, outcome] += jobs
        self.settled += jobs
        if seconds is not None:
            self.buckets[package][bisect_left(DURATION_BOUNDS, seconds)] += jobs
            self.seconds[package] += seconds * jobs

    def total(self, *outcomes: str) -> int:
        return sum(count for (_, outcome), count in self.outcomes.items() if outcome in outcomes)

    def expect_retry(self, delay: float) -> None:
        """A burst waits for a retry that is nearly due."""
        if delay <= NEAR_RETRY_SECONDS:
            self.retries_until = max(self.retries_until, time.monotonic() + delay + 0.5)
