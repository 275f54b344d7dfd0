"""Consuming: a connection that mends itself, and a window of deliveries that can change size."""

import logging
from collections.abc import Callable
from typing import Any

import tenacity
from aio_pika.abc import AbstractConnection

from enlist.broker import properties, topology
from enlist.broker.connection import close, connect, open_channel, reaching
from enlist.broker.link import Delivery, Link
from enlist.errors import EnlistError

log = logging.getLogger("enlist")

ANSWER_SECONDS = 20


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
            self.link = link = Link(*await open_channel(connection, confirms=False), self._deliver)
            for queue in fixed:
                await link.subscribe(queue, self._prefetch, is_fixed=True)

    async def reconnect(self) -> None:
        def report(state: tenacity.RetryCallState) -> None:
            if state.outcome and state.attempt_number % 10 == 1:
                log.warning("%s. Trying again.", str(state.outcome.exception()).rstrip("."))

        log.warning("Lost the connection to RabbitMQ, or one of its queues. Connecting again.")
        await tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(Exception),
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
        await self._talk(Link.renew_silent)
        known = list(self.link.subscriptions.values()) if self.link else []
        inherited = sum(s.held for s in known if not (s.is_active or s.is_fixed))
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
        if link:
            link.flush()
            link.is_open = False
            # Its answer shows that the broker has read the acknowledgements before it.
            await close(link.channel)
        if connection:
            await close(connection)
