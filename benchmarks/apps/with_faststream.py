from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from faststream import AckPolicy, FastStream
from faststream.rabbit import Channel, QueueType, RabbitBroker, RabbitQueue

from benchmarks.apps import shared
from benchmarks.contenders import PREFETCH
from benchmarks.workload import QUEUE, Row

orders = shared.AsyncOrders()
queue = RabbitQueue(QUEUE, queue_type=QueueType.QUORUM, durable=True)
broker = RabbitBroker(
    shared.BROKER_URL,
    default_channel=Channel(prefetch_count=PREFETCH),
    # Spares it a log line and a validation for each message.
    logger=None,
    apply_types=False,
)
app = FastStream(broker, logger=None, on_startup=[orders.open])


@broker.subscriber(queue, ack_policy=AckPolicy.NACK_ON_ERROR, no_reply=True)
async def place_order(row: Row) -> None:
    await orders.place(**row)


@asynccontextmanager
async def producer() -> AsyncIterator[shared.Submit]:
    await broker.connect()
    await broker.declare_queue(queue)
    yield shared.in_tasks(lambda row: broker.publish(row, queue, persist=True))
    await broker.stop()
