"""Publishing that reports success only for what the broker has stored."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from aio_pika.abc import AbstractConnection

from enlist.broker import topology
from enlist.broker.confirms import ChannelClosed, Confirms, Refused
from enlist.broker.connection import close, connect, open_channel, reaching, unreachable
from enlist.errors import Unreachable
from enlist.job import Message

T = TypeVar("T")

# A broker that crashes just after creating a quorum queue forgets it, confirmed messages and all.
NEW_QUEUE_SECONDS = 1


class Publisher:
    """Has a connection of its own, since a memory alarm blocks any connection that publishes."""

    def __init__(self, urls: str, timeout: float, purpose: str = "publisher") -> None:
        self._urls, self._timeout, self._purpose = urls, timeout, purpose
        self._connection: AbstractConnection | None = None
        self._channel: Confirms | None = None
        self._opening, self._declaring = asyncio.Lock(), asyncio.Lock()
        self._declared: set[tuple[str, float | None]] = set()

    @property
    def _is_connected(self) -> bool:
        transport = self._connection and self._connection.transport
        return bool(transport and not transport.connection.is_closed)

    async def _open(self) -> AbstractConnection:
        async with self._opening:
            if not (self._connection and self._is_connected):
                self._channel, self._declared = None, set()
                self._connection = await connect(self._urls, self._purpose)
            return self._connection

    async def _open_channel(self, connection: AbstractConnection) -> Confirms:
        async with self._opening:
            if not (self._channel and self._channel.is_open):
                self._channel = Confirms(*await open_channel(connection, True), self._timeout)
            return self._channel

    async def _give_up(self, connection: AbstractConnection | None, cause: object) -> None:
        """Close a connection that has failed, unless another has taken its place."""
        if connection in (None, self._connection):
            await self.close()
        if isinstance(cause, TimeoutError):
            why = f"no confirmation in {self._timeout:g}s; it may be short of memory or disk"
            raise unreachable(self._urls, why) from None

    async def ask(self, question: Callable[[AbstractConnection], Awaitable[T]]) -> T:
        """Use the connection for a moment, as the functions of `topology` do."""
        connection = None
        try:
            async with reaching(self._urls, self._timeout):
                connection = await self._open()
                return await question(connection)
        except Unreachable as error:
            await self._give_up(connection, error.__cause__)
            raise

    async def declare(self, queue: str, delay: float | None = None) -> None:
        """Declare a job queue or, with `delay`, one of its retry queues."""
        if (queue, delay) in self._declared:
            return
        name = queue if delay is None else topology.retry_queue(queue, delay)
        async with self._declaring:
            if (queue, delay) in self._declared:
                return
            is_new = await self.ask(lambda connection: topology.count(connection, name)) is None
            if delay is None:
                await self.ask(lambda connection: topology.declare_queue(connection, queue))
            else:
                await self.ask(lambda c: topology.declare_retry_queue(c, queue, delay))
            if is_new:
                await asyncio.sleep(NEW_QUEUE_SECONDS)
            self._declared.add((queue, delay))

    async def send_jobs(
        self, messages: list[Message], queue: str, delay: float | None = None
    ) -> None:
        """Store every message in the queue, or in its retry queue for `delay`, or raise."""
        for message in messages:
            message.routing_key = queue if delay is None else topology.retry_queue(queue, delay)
        for _ in range(2):  # the queue may have been deleted since it was declared
            await self.declare(queue, delay)
            refusals = await self.publish(messages)
            if not any(refusals):
                return
            messages = [m for m, refusal in zip(messages, refusals, strict=True) if refusal]
        raise next(refusal for refusal in refusals if refusal)

    async def publish(self, messages: Sequence[Message]) -> list[Refused | None]:
        """Each message's fate: None if stored. Raises `Unreachable` if a fate is unknown."""
        channel = self._channel
        if not (channel and channel.is_open and self._is_connected):
            channel = await self.ask(self._open_channel)
        connection = self._connection
        try:
            fates = await channel.send(messages)
        except OSError as error:
            await self._give_up(connection, error)
            raise unreachable(self._urls, error) from error
        except ChannelClosed as refusal:
            # Only sending each message alone can tell which one did it.
            if len(messages) == 1:
                return [refusal]
            return [(await self.publish([message]))[0] for message in messages]
        if any(fates):
            self._declared.clear()
        return fates

    async def close(self) -> None:
        connection, self._connection, self._channel = self._connection, None, None
        if connection:
            await close(connection)
