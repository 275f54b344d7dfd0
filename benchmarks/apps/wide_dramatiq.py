from contextlib import AbstractAsyncContextManager

import dramatiq
from dramatiq.middleware import CurrentMessage

from benchmarks.apps import shared, wide, with_dramatiq
from benchmarks.apps.wide import SCENARIO
from benchmarks.workload import QUEUE, Row

with_dramatiq.place_order.broker.add_middleware(CurrentMessage())


# Its first retry would otherwise wait 15 s, where Enlist's and Taskiq's come at once.
@dramatiq.actor(queue_name=QUEUE, min_backoff=1)
def job(package: str, row: Row) -> None:
    attempt = CurrentMessage.get_current_message().options.get("retries", 0) + 1
    wide.run_blocking(package, row | {"attempt": attempt})
    for follow_up in wide.FOLLOW_UPS[package]:
        job.send(follow_up, row)


def producer() -> AbstractAsyncContextManager[shared.Submit]:
    return shared.in_threads(lambda row: job.send(SCENARIO.package_for(row), row | SCENARIO.values))
