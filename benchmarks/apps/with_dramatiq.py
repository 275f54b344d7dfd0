from contextlib import AbstractAsyncContextManager

import dramatiq
from dramatiq.brokers.rabbitmq import RabbitmqBroker

from benchmarks.apps import shared
from benchmarks.workload import QUEUE

# Dramatiq names no queue type, and so gets the virtual host's default: quorum.
dramatiq.set_broker(RabbitmqBroker(url=shared.BROKER_URL, confirm_delivery=True))
place_order = dramatiq.actor(shared.place_order, queue_name=QUEUE)


def producer() -> AbstractAsyncContextManager[shared.Submit]:
    return shared.in_threads(lambda row: place_order.send(**row))
