"""Connecting to RabbitMQ."""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aio_pika
import anyio
from aio_pika.abc import AbstractConnection
from aiormq.abc import AbstractChannel
from aiormq.exceptions import AMQPError
from yarl import URL

from enlist.broker.frames import Tap
from enlist.errors import Unreachable
from enlist.redaction import address, presentable
from enlist.settings import broker_urls

CONNECT_SECONDS = 10
HEARTBEAT_SECONDS = 10

# What the drivers raise when a connection or a channel has gone.
GONE = (AMQPError, OSError, EOFError, StopAsyncIteration, RuntimeError)

# Enlist reports each of the drivers' failures itself, once and with its cure.
for name in ("aiormq", "aio_pika"):
    logging.getLogger(name).setLevel(logging.CRITICAL)


def unreachable(urls: str, why: object) -> Unreachable:
    where = " or ".join(map(address, broker_urls(urls)))
    return Unreachable(
        f"Cannot reach RabbitMQ at {where}: {presentable(str(why)) or 'it did not answer in time'}"
    )


@asynccontextmanager
async def reaching(urls: str, timeout: float) -> AsyncIterator[None]:
    """Bound a conversation with the broker, and turn its failure into `Unreachable`."""
    try:
        async with asyncio.timeout(timeout):
            yield
    except GONE as error:
        raise unreachable(urls, error) from error
    except (asyncio.CancelledError, Exception) as error:
        # aiormq fails a closed connection's calls with a bare Exception, or cancels them.
        task = asyncio.current_task()
        if type(error) not in (Exception, asyncio.CancelledError) or not task or task.cancelling():
            raise
        raise unreachable(urls, "the connection was closed") from None


async def connect(urls: str, purpose: str) -> AbstractConnection:
    """Connect to the first node that answers. The connection does not mend itself."""
    for text in broker_urls(urls):
        url = URL(text)
        options = {"heartbeat": str(HEARTBEAT_SECONDS), "name": f"enlist {purpose}", **url.query}
        try:
            async with reaching(text, CONNECT_SECONDS):
                connection = aio_pika.Connection(url.with_query(options))
                connection.kwargs["transport_factory"] = Tap()
                await connection.connect()
                return connection
        except Unreachable as error:
            why = error.__cause__ or "the connection was closed"
    raise unreachable(urls, why)


async def open_channel(
    connection: AbstractConnection, confirms: bool
) -> tuple[AbstractChannel, Tap]:
    """A channel for messages in bulk, and the tap on which to listen to it."""
    assert isinstance(connection, aio_pika.Connection)
    if not connection.transport:
        raise ConnectionError("the connection was closed")
    plain = connection.transport.connection
    # aiormq would count on from the highest number in use, and in the end pass the broker's limit.
    number = next(n for n in itertools.count(1) if n not in plain.channels)
    channel = await plain.channel(number, publisher_confirms=confirms)
    return channel, connection.kwargs["transport_factory"]


async def close(closable: AbstractConnection | AbstractChannel) -> None:
    """Never waits long: a blocked or silent broker does not answer a goodbye."""
    closing = asyncio.ensure_future(closable.close())
    closing.add_done_callback(lambda task: task.cancelled() or task.exception())
    with anyio.CancelScope(shield=True):
        await asyncio.wait([closing], timeout=2)
        if isinstance(closable, aio_pika.Connection) and not closing.done():
            # Left under way, aio-pika's close would keep the program from ever ending.
            closable.kwargs["transport_factory"].cut()
            await asyncio.wait([closing], timeout=2)
