"""Consuming: a connection that mends itself, and a window of deliveries that can change size."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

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
        self._links: dict[str, Link] = {}  # by queue
        self._replaced: list[Link] = []

    @property
    def is_connected(self) -> bool:
        links = self._links.values()
        return bool(links) and all(link.is_open and not link.channel.is_closed for link in links)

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
            self._links = {queue: await self._open(queue) for queue in self._queues + fixed}

    async def _open(self, queue: str) -> Link:
        assert self._connection
        channel, is_fixed = await open_channel(self._connection, False), queue not in self._queues
        link = Link(*channel, queue, is_fixed, self._deliver)
        if is_fixed:
            await link.subscribe(self._prefetch)
        return link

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

    async def _talk(self, request: Awaitable[None]) -> None:
        """A failure ends every link, which `is_connected` then shows."""
        try:
            async with reaching(self._urls, ANSWER_SECONDS):
                await request
        except EnlistError:
            for link in self._links.values():
                link.is_open = False

    async def _replace(self, link: Link) -> None:
        """RabbitMQ 3.13 leaves a channel deaf if its queue is deleted and at once declared again.

        It gives no sign, and keeps what it assigned to that channel until the channel closes.
        """
        # The new one first: another system's queue may be deleted with its last consumer.
        self._links[link.queue] = await self._open(link.queue)
        self._replaced.append(link)
        await link.unsubscribe()

    async def widen(self, window: int) -> None:
        """Subscribe until each job queue may have `window` deliveries out.

        A subscription's prefetch cannot change, so the window grows by further subscriptions.
        """
        for link in list(self._links.values()):
            if link.is_open and link.is_silent:
                await self._talk(self._replace(link))
            for old in [old for old in self._replaced if not old.is_holding]:
                self._replaced.remove(old)
                await old.close()
        links = [link for link in self._links.values() if not link.is_fixed]
        inherited = sum(
            s.held for link in links for s in link.subscriptions.values() if not s.is_active
        )
        for link in links:
            taken = sum(s.prefetch for s in link.subscriptions.values() if s.is_active)
            if link.is_open and (room := window - inherited - taken) > 0:
                await self._talk(link.subscribe(room))

    async def pause(self, everything: bool = False) -> None:
        """Take no more from the job queues. What has been delivered can still be settled."""
        for link in self._links.values():
            if link.is_open and (everything or not link.is_fixed):
                await self._talk(link.unsubscribe())

    async def close(self) -> None:
        links, connection = [*self._links.values(), *self._replaced], self._connection
        self._links, self._replaced, self._connection = {}, [], None
        await asyncio.gather(*(link.close() for link in links))
        if connection:
            await close(connection)
