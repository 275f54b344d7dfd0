"""The queues of a job queue `q`: `q` itself, `q.dead`, and `q.retry.<delay>` for each delay.

No argument here is tunable, since a queue cannot be declared again with other arguments.
"""

import re
from typing import Any

from aio_pika.abc import AbstractConnection
from aiormq.exceptions import ChannelAccessRefused, ChannelNotFoundEntity, ChannelPreconditionFailed

from enlist.errors import InputError
from enlist.values import duration

# High enough that Enlist's own policy always decides first. RabbitMQ 4 takes -1 for no limit,
# but 3.13 would then drop a message at its first return.
DELIVERY_LIMIT = 2**31 - 1
CONSUMER_TIMEOUT_MS = 30 * 86400 * 1000


def dead_queue(queue: str) -> str:
    return f"{queue}.dead"


def retry_queue(queue: str, delay: float) -> str:
    return f"{queue}.retry.{duration(delay)}"


def _forwarding_to(queue: str) -> dict[str, Any]:
    return {
        "x-dead-letter-exchange": "",
        "x-dead-letter-routing-key": queue,
        "x-dead-letter-strategy": "at-least-once",
        "x-overflow": "reject-publish",  # without this the strategy is silently ignored
    }


async def _declare(connection: AbstractConnection, name: str, arguments: dict[str, Any]) -> None:
    try:
        # A refusal closes the channel, so each declaration has its own.
        async with connection.channel(publisher_confirms=False) as channel:
            arguments = {"x-queue-type": "quorum", **arguments}
            await channel.declare_queue(name, durable=True, arguments=arguments)
    except ChannelPreconditionFailed as error:
        difference = re.sub(r"^.*?PRECONDITION_FAILED - ", "", str(error))
        raise InputError(
            f'The queue "{name}" exists, but not as the quorum queue that Enlist needs: '
            f"{difference}. Nothing was changed. Choose another name with ENLIST_QUEUE, or drain "
            "and delete that queue and run: enlist migrate"
        ) from None
    except ChannelAccessRefused as error:
        # A producer that may only publish can still use a queue that `enlist migrate` made.
        if await count(connection, name) is None:
            raise InputError(
                f'Cannot declare the queue "{name}": {error}. Give this user the "configure" '
                "permission, or run `enlist migrate` as a user who has it."
            ) from None


async def declare_queue(connection: AbstractConnection, queue: str) -> None:
    # The target comes first: a message that finds none is held for minutes.
    patient = {"x-delivery-limit": DELIVERY_LIMIT, "x-consumer-timeout": CONSUMER_TIMEOUT_MS}
    await _declare(connection, dead_queue(queue), patient)
    await _declare(connection, queue, _forwarding_to(dead_queue(queue)) | patient)


async def declare_retry_queue(connection: AbstractConnection, queue: str, delay: float) -> None:
    arguments = {"x-message-ttl": round(delay * 1000), **_forwarding_to(queue)}
    await _declare(connection, retry_queue(queue, delay), arguments)


async def count(connection: AbstractConnection, queue: str) -> tuple[int, int] | None:
    """Ready messages and consumers, or None if there is no such queue."""
    try:
        async with connection.channel(publisher_confirms=False) as channel:
            found = (await channel.declare_queue(queue, passive=True)).declaration_result
    except ChannelNotFoundEntity:
        return None
    return found.message_count or 0, found.consumer_count or 0
