"""A channel in confirm mode, and what the broker has said of each message sent on it."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from aiormq.abc import AbstractChannel
from pamqp.commands import Basic, Channel

from enlist.broker import frames
from enlist.errors import EnlistError
from enlist.job import Message
from enlist.redaction import presentable


class Refused(EnlistError):
    """The broker is there, and will not take this message."""

    exit_code = 3


class Declined(Refused):
    """Its queue is full or has no leader, which passes."""


class ChannelClosed(Refused):
    """One of the messages in flight made the broker close the channel."""


@dataclass(slots=True)
class _Wave:
    messages: Sequence[Message]
    fates: list[Refused | None]
    unanswered: int
    landed: "asyncio.Future[Exception | None]"
    deadline: float

    def land(self, error: Exception | None = None) -> None:
        if not self.landed.done():
            self.landed.set_result(error)


def _where(message: Message) -> str:
    return f'exchange "{message.exchange}" with routing key "{message.routing_key}"'


class Confirms:
    def __init__(self, channel: AbstractChannel, tap: frames.Tap, timeout: float) -> None:
        self._number, self._tap, self._timeout = channel.number, tap, timeout
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._frame_max = channel.connection.connection_tune.frame_max or 2**17
        self._sent = 0
        self._pending: dict[int, tuple[_Wave, int]] = {}
        # A return names no tag. Messages that are alike in all this can stand for each other.
        self._returned: Counter[tuple[str | None, str | None, str | None, bytes]] = Counter()
        self.is_open = True
        tap.listeners[channel.number] = self._hear
        self._closing = channel.closing
        self._closing.add_done_callback(
            lambda _: self._end(ConnectionError("the connection was closed"))
        )

    async def send(self, messages: Sequence[Message]) -> list[Refused | None]:
        data = [frames.publication(self._number, self._frame_max, message) for message in messages]
        landed, deadline = self._loop.create_future(), self._loop.time() + self._timeout
        wave = _Wave(messages, [None] * len(messages), len(messages), landed, deadline)
        self._pending.update({self._sent + 1 + n: (wave, n) for n in range(len(messages))})
        self._sent += len(messages)
        self._tap.write(b"".join(data))
        self._timer = self._timer or self._loop.call_at(deadline, self._watch)
        if error := await landed:
            raise error
        return wave.fates

    def _watch(self) -> None:
        """One timer follows the oldest wave: one for each would slow a single submit down."""
        self._timer = None
        if oldest := next(iter(self._pending.values()), None):
            if oldest[0].deadline <= self._loop.time():
                self._end(TimeoutError())
            else:
                self._timer = self._loop.call_at(oldest[0].deadline, self._watch)

    def _hear(self, index: int, arguments: bytes, header: bytes, body: bytes) -> None:
        if index == frames.RETURN:  # its confirmation follows
            route, message_id = Basic.Return(), frames.read_properties(header).message_id
            route.unmarshal(arguments)
            self._returned[message_id, route.exchange, route.routing_key, body] += 1
        elif index == frames.CLOSE:
            close = Channel.Close()
            close.unmarshal(arguments)
            self._end(
                ChannelClosed(f"RabbitMQ refused the message: {presentable(str(close.reply_text))}")
            )
        else:
            last, is_multiple = int.from_bytes(arguments[:8]), arguments[8] & 1
            for tag in [t for t in self._pending if t <= last] if is_multiple else [last]:
                if tag in self._pending:
                    self._answer(*self._pending.pop(tag), is_stored=index == frames.ACK)

    def _answer(self, wave: _Wave, n: int, is_stored: bool) -> None:
        message = wave.messages[n]
        likeness = message.id, message.exchange, message.routing_key, message.body
        if not is_stored:
            wave.fates[n] = Declined(
                f"RabbitMQ did not store a message for {_where(message)}. Is the queue full?"
            )
        elif self._returned and likeness in self._returned:
            self._returned[likeness] -= 1
            if not self._returned[likeness]:
                del self._returned[likeness]
            wave.fates[n] = Refused(
                f"No queue is bound to {_where(message)}. Declare and bind one."
            )
        wave.unanswered -= 1
        if not wave.unanswered:
            wave.land()

    def _end(self, error: Exception) -> None:
        self.is_open = False
        if self._timer:
            self._timer.cancel()
        if self._tap.listeners.get(self._number) == self._hear:
            del self._tap.listeners[self._number]
        for wave, _ in self._pending.values():
            wave.land(error)
        self._pending.clear()
