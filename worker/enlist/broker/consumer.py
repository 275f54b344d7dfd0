"""Consuming: a connection that mends itself, and a window of deliveries that can change size."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import anyio
import tenacity
from aio_pika.abc import AbstractConnection
from aiormq.abc import AbstractChannel, ChannelFrame, DeliveredMessage
from pamqp.commands import Basic

from enlist.broker import properties, topology
from enlist.broker.connection import close, connect, reaching
from enlist.errors import EnlistError

log = logging.getLogger("enlist")

ANSWER_SECONDS = 20


@dataclass(slots=True, eq=False)
class Subscription:
    queue: str
    prefetch: int
    is_fixed: bool  # on a dead queue or on another system's, whose messages are never returned
    is_active: bool = True
    held: int = 0


@dataclass(slots=True, eq=False)
class Delivery:
    link: "Link"
    subscription: Subscription
    tag: int
    is_redelivered: bool
    body: bytes
    properties: Basic.Properties
    arrived_at: float

    def acknowledge(self) -> None:
        """On the channel that delivered it. If that is gone, the redelivery finds the receipt."""
        self.link.settle(self, self.link.done)

    def give_back(self) -> None:
        self.link.settle(self, self.link.returned)


class Link:
    """One channel, and the deliveries that only it can settle."""

    def __init__(self, channel: AbstractChannel, deliver: Callable[[Delivery], None]) -> None:
        self.channel, self.deliver = channel, deliver
        self.subscriptions: dict[str, Subscription] = {}
        self.unsettled: dict[int, Delivery] = {}
        self.done: list[int] = []
        self.returned: list[int] = []
        self.is_open = True
        self._last_tag, self._made, self._has_gap = 0, 0, False
        self._wake = asyncio.Event()
        channel.on_consumer_cancel_callbacks.add(self._on_cancel)

    def _on_cancel(self, _: Any) -> None:
        self.is_open = False  # the queue was deleted; a new connection declares it again

    async def _on_message(self, message: DeliveredMessage) -> None:
        # aiormq cancels this callback when the channel closes, so it only hands the message on.
        frame: Any = message.delivery
        tag, subscription = frame.delivery_tag, self.subscriptions[frame.consumer_tag]
        self._has_gap |= tag != self._last_tag + 1
        self._last_tag = tag
        subscription.held += 1
        self.unsettled[tag] = delivery = Delivery(
            self,
            subscription,
            tag,
            frame.redelivered,
            message.body,
            message.header.properties,
            time.monotonic(),
        )
        self.deliver(delivery)

    async def subscribe(self, queue: str, prefetch: int, is_fixed: bool = False) -> None:
        self._made += 1
        self.subscriptions[tag := f"enlist-{self._made}"] = Subscription(queue, prefetch, is_fixed)
        await self.channel.basic_qos(prefetch_count=prefetch)
        await self.channel.basic_consume(queue, self._on_message, consumer_tag=tag)

    async def unsubscribe(self, everything: bool) -> None:
        for tag, subscription in list(self.subscriptions.items()):
            if subscription.is_active and (everything or not subscription.is_fixed):
                await self.channel.basic_cancel(tag)
                subscription.is_active = False
            elif not (subscription.is_active or subscription.held):
                del self.subscriptions[tag]

    def settle(self, delivery: Delivery, tags: list[int]) -> None:
        if self.unsettled.pop(delivery.tag, None):
            delivery.subscription.held -= 1
            tags.append(delivery.tag)
            self._wake.set()

    async def flush(self) -> None:
        # One frame may acknowledge all the tags before the first that is unsettled, but only
        # while every tag has passed through here: one that did not would be lost with them.
        limit = 0 if self._has_gap else next(iter(self.unsettled), self._last_tag + 1)
        earlier = [tag for tag in self.done if tag < limit]
        frames = [
            *(Basic.Reject(tag, requeue=True) for tag in self.returned),
            *([Basic.Ack(max(earlier), multiple=True)] if earlier else []),
            *(Basic.Ack(tag) for tag in self.done if tag >= limit),
        ]
        self.done.clear()
        self.returned.clear()
        if frames and not self.channel.is_closed:
            await self.channel.write_queue.put(ChannelFrame.marshall(self.channel.number, frames))  # type: ignore[attr-defined]

    async def keep_flushing(self) -> None:
        while True:
            await self._wake.wait()
            self._wake.clear()
            await self.flush()


class Consumer:
    """Feeds `deliver` from the job queues, from their dead queues and from foreign queues."""

    def __init__(
        self,
        urls: str,
        queues: list[str],
        foreign: list[str],
        prefetch: int,
        deliver: Callable[[Delivery], None],
    ) -> None:
        properties.tolerate()
        self._urls, self._queues, self._foreign = urls, queues, foreign
        self._prefetch, self._deliver = prefetch, deliver
        self._connection: AbstractConnection | None = None
        self._flusher: asyncio.Task[None] | None = None
        self.link: Link | None = None

    @property
    def is_connected(self) -> bool:
        return bool(self.link and self.link.is_open and not self.link.channel.is_closed)

    async def connect(self) -> None:
        await self.close()
        self._connection = connection = await connect(self._urls, "consumer")
        async with reaching(self._urls, ANSWER_SECONDS):
            fixed = [topology.dead_queue(queue) for queue in self._queues]
            for queue in self._queues:
                await topology.declare_queue(connection, queue)
            for queue in self._foreign:
                # Another system may have declared it, with arguments of its own.
                if await topology.count(connection, queue) is None:
                    await topology.declare_queue(connection, queue)
                has_dead = await topology.count(connection, topology.dead_queue(queue)) is not None
                fixed += [queue, topology.dead_queue(queue)] if has_dead else [queue]
            assert connection.transport
            channel = await connection.transport.connection.channel(publisher_confirms=False)
            self.link = link = Link(channel, self._deliver)
            self._flusher = asyncio.create_task(link.keep_flushing())
            for queue in fixed:
                await link.subscribe(queue, self._prefetch, is_fixed=True)

    async def reconnect(self) -> None:
        def report(state: tenacity.RetryCallState) -> None:
            if state.outcome and state.attempt_number % 10 == 1:
                log.warning("%s. Trying again.", str(state.outcome.exception()).rstrip("."))

        log.warning("Lost the connection to RabbitMQ, or one of its queues. Connecting again.")
        await tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(EnlistError),
            wait=tenacity.wait_random_exponential(0.1, max=2),
            before_sleep=report,
        )(self.connect)
        log.info("Consuming again.")

    async def _talk(self, action: Callable[[Link], Any]) -> None:
        """A failure closes the link, which `is_connected` then shows."""
        if link := self.link:
            try:
                async with reaching(self._urls, ANSWER_SECONDS):
                    await action(link)
            except EnlistError:
                link.is_open = False

    async def widen(self, window: int) -> None:
        """Subscribe until each job queue may have `window` deliveries out.

        A subscription's prefetch cannot change, so the window grows by further subscriptions.
        """
        known = list(self.link.subscriptions.values()) if self.link else []
        inherited = sum(s.held for s in known if not s.is_active)
        for queue in self._queues:
            room = (
                window
                - inherited
                - sum(s.prefetch for s in known if s.is_active and s.queue == queue)
            )
            if room > 0:
                await self._talk(lambda link: link.subscribe(queue, room))  # noqa: B023

    async def pause(self, everything: bool = False) -> None:
        """Take no more from the job queues. What has been delivered can still be settled."""
        await self._talk(lambda link: link.unsubscribe(everything))

    async def close(self) -> None:
        link, connection, self.link, self._connection = self.link, self._connection, None, None
        if self._flusher:
            self._flusher.cancel()
        if link:
            link.is_open = False
            with anyio.move_on_after(2, shield=True):
                await link.flush()
                # Its answer shows that the broker has read the acknowledgements before it.
                await asyncio.wait([asyncio.ensure_future(link.channel.close())])
        if connection:
            await close(connection)
