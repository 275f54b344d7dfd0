"""A channel that consumes one queue, and the deliveries that only it can settle."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from aiormq.abc import AbstractChannel
from pamqp import frame as pamqp_frame
from pamqp.commands import Basic

from enlist.broker import frames
from enlist.broker.connection import close

# Acknowledgements are gathered for a moment; for longer, when enough other jobs are at hand.
GATHER_SECONDS = 0.001
DEEP_GATHER_SECONDS = 0.01
DEEP = 64
SILENT_SECONDS = 10


@dataclass(slots=True, eq=False)
class Subscription:
    prefetch: int
    is_active: bool = True
    held: int = 0


@dataclass(slots=True, eq=False)
class Delivery:
    link: "Link"
    subscription: Subscription
    tag: int
    is_redelivered: bool
    body: bytes
    header: bytes
    arrived_at: float

    @property
    def properties(self) -> Basic.Properties:
        """Decoded on each use; most jobs never need them."""
        return frames.read_properties(self.header)

    @property
    def headers(self) -> dict[str, Any]:
        return {} if frames.plain_id(self.header) else self.properties.headers or {}

    @property
    def message_id(self) -> str | None:
        return frames.plain_id(self.header) or self.properties.message_id

    def acknowledge(self) -> None:
        """On the channel that delivered it. If that is gone, the redelivery finds the receipt."""
        self.link.settle(self, self.link.done)

    def give_back(self) -> None:
        self.link.settle(self, self.link.returned)


async def _never_called(_: object) -> None:
    """aiormq wants a callback, though the tap takes every delivery first."""


class Link:
    def __init__(
        self,
        channel: AbstractChannel,
        tap: frames.Tap,
        queue: str,
        is_fixed: bool,
        deliver: Callable[[Delivery], None],
    ) -> None:
        self.channel, self._tap, self.queue, self._deliver = channel, tap, queue, deliver
        # A dead queue or another system's, whose messages are never returned.
        self.is_fixed = is_fixed
        self.subscriptions: dict[bytes, Subscription] = {}
        self.done: list[int] = []
        self.returned: list[int] = []
        self.is_open = True
        self._unsettled: dict[int, None] = {}  # in the order of their tags
        self._made, self._heard_at = 0, time.monotonic()
        self._flush: asyncio.TimerHandle | None = None
        tap.listeners[channel.number] = self._hear
        # The broker cancels a subscription when its queue is deleted; reconnecting declares it.
        channel.on_consumer_cancel_callbacks.add(self._end)
        self._closing = channel.closing
        self._closing.add_done_callback(self._end)

    @property
    def is_holding(self) -> bool:
        return bool(self._unsettled)

    @property
    def is_silent(self) -> bool:
        return not self._unsettled and time.monotonic() - self._heard_at > SILENT_SECONDS

    def _end(self, _: object = None) -> None:
        self.is_open = False

    def _hear(self, index: int, arguments: bytes, header: bytes, body: bytes) -> None:
        if index != frames.DELIVER:
            return self._end()
        start = arguments[0] + 1
        subscription = self.subscriptions[arguments[1:start]]
        tag, is_redelivered = (
            int.from_bytes(arguments[start : start + 8]),
            bool(arguments[start + 8] & 1),
        )
        subscription.held += 1
        self._heard_at = now = time.monotonic()
        self._unsettled[tag] = None
        return self._deliver(Delivery(self, subscription, tag, is_redelivered, body, header, now))

    async def subscribe(self, prefetch: int) -> None:
        self._made += 1
        tag = f"enlist-{self._made}"
        self.subscriptions[tag.encode()] = Subscription(prefetch)
        await self.channel.basic_qos(prefetch_count=prefetch)
        await self.channel.basic_consume(self.queue, _never_called, consumer_tag=tag)

    async def unsubscribe(self) -> None:
        for tag, subscription in list(self.subscriptions.items()):
            if subscription.is_active:
                await self.channel.basic_cancel(tag.decode())
                subscription.is_active = False
            elif not subscription.held:
                del self.subscriptions[tag]

    async def close(self) -> None:
        self.flush()
        self.is_open = False
        # Its answer shows that the broker has read the acknowledgements before it.
        await close(self.channel)

    def settle(self, delivery: Delivery, tags: list[int]) -> None:
        if delivery.tag in self._unsettled:
            del self._unsettled[delivery.tag]
            delivery.subscription.held -= 1
            tags.append(delivery.tag)
            if not self._flush:
                wait = DEEP_GATHER_SECONDS if len(self._unsettled) > DEEP else GATHER_SECONDS
                self._flush = asyncio.get_running_loop().call_later(wait, self.flush)

    def flush(self) -> None:
        # Every tag passes through here in order, so one frame may acknowledge all those before
        # the first that is unsettled. The returns go first, or it would cover them too.
        limit, number = next(iter(self._unsettled), float("inf")), self.channel.number
        earlier = [tag for tag in self.done if tag < limit]
        data = [
            *(
                pamqp_frame.marshal(Basic.Reject(tag, requeue=True), number)
                for tag in self.returned
            ),
            *([frames.acknowledgement(number, max(earlier), multiple=True)] if earlier else []),
            *(frames.acknowledgement(number, tag) for tag in self.done if tag > limit),
        ]
        self.done.clear()
        self.returned.clear()
        self._flush = None
        if data and self.is_open:
            self._tap.write(b"".join(data))
