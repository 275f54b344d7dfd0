from contextlib import AbstractAsyncContextManager

from celery import Celery

from benchmarks.apps import shared
from benchmarks.contenders import PREFETCH
from benchmarks.workload import QUEUE

app = Celery(broker=shared.BROKER_URL)
app.conf.update(
    broker_transport_options={"confirm_publish": True},
    task_acks_late=True,
    task_default_queue=QUEUE,
    task_default_queue_type="quorum",
    task_ignore_result=True,
    worker_enable_remote_control=False,
    worker_prefetch_multiplier=PREFETCH,
)
place_order = app.task(shared.place_order)


def producer() -> AbstractAsyncContextManager[shared.Submit]:
    return shared.in_threads(lambda row: place_order.delay(**row))
