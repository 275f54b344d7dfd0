from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from taskiq import TaskiqEvents
from taskiq_aio_pika import AioPikaBroker, Queue

from benchmarks.apps import shared
from benchmarks.contenders import PREFETCH
from benchmarks.workload import QUEUE

orders = shared.AsyncOrders()
broker = AioPikaBroker(shared.BROKER_URL, qos=PREFETCH, task_queues=[Queue(name=QUEUE)])
broker.add_event_handler(TaskiqEvents.WORKER_STARTUP, orders.open)


@broker.task
async def place_order(order_id: int, sku: int, amount: str) -> None:
    await orders.place(order_id, sku, amount)


@asynccontextmanager
async def producer() -> AsyncIterator[shared.Submit]:
    await broker.startup()
    yield shared.in_tasks(lambda row: place_order.kiq(**row))
    await broker.shutdown()
