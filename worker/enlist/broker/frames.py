"""The few AMQP frames that pass for every message, read and written in bulk.

aiormq spends several task switches on each frame, which costs more than all the rest of a quick
job. So deliveries and confirmations are taken off the socket before it sees them. It keeps the
handshake, TLS, heartbeats, channels and everything else.
"""

import asyncio
import struct
import time
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from aiormq.connection import TCPTransportFactory, TLSTransportFactory, TransportFactory
from pamqp import frame as pamqp_frame
from pamqp.commands import Basic, Channel
from pamqp.header import ContentHeader
from pamqp.heartbeat import Heartbeat
from yarl import URL

from enlist.job import Message

METHOD, HEADER, BODY = 1, 2, 3
DELIVER, RETURN, ACK, NACK = (m.index for m in (Basic.Deliver, Basic.Return, Basic.Ack, Basic.Nack))
CLOSE = Channel.Close.index

_START = struct.Struct(">BHI")  # type, channel and size; the payload and one end byte follow
_CONTENT = struct.Struct(">HxxQ")  # class and body size; the properties follow
_END = b"\xce"

# Takes a method's index and its arguments, then its content's header and body if it has any.
Listener = Callable[[int, bytes, bytes, bytes], None]


class Tap(TransportFactory):
    """Stands between a connection's socket and aiormq."""

    def __init__(self) -> None:
        self.listeners: dict[int, Listener] = {}
        self._rest = b""
        self._passed_at = 0.0
        # By channel, the message that is arriving: its method, its header and its body's parts.
        self._arriving: dict[int, list[bytes]] = {}
        self._missing: dict[int, int] = {}

    async def create(
        self, url: URL, **options: Any
    ) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        plain = TLSTransportFactory() if url.scheme == "amqps" else TCPTransportFactory()
        reader, self._writer = await plain.create(url, **options)
        self._pass_on, reader.feed_data = reader.feed_data, self._feed  # type: ignore[method-assign, assignment]
        return reader, self._writer

    def write(self, data: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(data)

    def cut(self) -> None:
        self._writer.transport.abort()

    def _feed(self, data: bytes) -> None:
        data, position, others = self._rest + data, 0, []
        while position + 7 < len(data):
            kind, channel, size = _START.unpack_from(data, position)
            end = position + 7 + size
            if kind not in (METHOD, HEADER, BODY, 8):  # not AMQP, which aiormq will say
                end = len(data) - 1
            if end >= len(data):
                break
            is_ours = channel in self.listeners
            if not (is_ours and self._take(channel, kind, data[position + 7 : end])):
                others.append(data[position : end + 1])
            position = end + 1
        self._rest = data[position:]
        # A busy broker sends no heartbeats, and aiormq must not take the silence for its death.
        if others or time.monotonic() - self._passed_at > 1:
            self._passed_at = time.monotonic()
            self._pass_on(b"".join(others) or (Heartbeat.value if self.listeners else b""))

    def _take(self, channel: int, kind: int, payload: bytes) -> bool:
        if kind == METHOD:
            index = int.from_bytes(payload[:4])
            if index in (DELIVER, RETURN):
                self._arriving[channel] = [payload]
                return True
            if index in (ACK, NACK, CLOSE):
                self.listeners[channel](index, payload[4:], b"", b"")
            return index in (ACK, NACK)
        self._arriving[channel].append(payload)
        if kind == HEADER:
            self._missing[channel] = _CONTENT.unpack_from(payload)[1]
        else:
            self._missing[channel] -= len(payload)
        if not self._missing[channel]:
            method, header, *parts = self._arriving.pop(channel)
            self.listeners[channel](int.from_bytes(method[:4]), method[4:], header, b"".join(parts))
        return True


def read_properties(header: bytes) -> Basic.Properties:
    content = ContentHeader()
    content.unmarshal(header)
    return content.properties


def _framed(kind: int, channel: int, payload: bytes) -> bytes:
    return _START.pack(kind, channel, len(payload)) + payload + _END


@lru_cache(maxsize=256)
def _publish(channel: int, exchange: str, routing_key: str) -> bytes:
    return pamqp_frame.marshal(Basic.Publish(0, exchange, routing_key, mandatory=True), channel)


def _properties(message_id: str, headers: dict[str, Any] | None) -> bytes:
    return Basic.Properties("application/json", None, headers, 2, message_id=message_id).marshal()


# Without headers, only the id at the end differs from one message to the next.
_BEFORE_ID = _properties("-", None)[:-2]


def plain_id(header: bytes) -> str | None:
    """The message id, if the properties are just what `publication` writes without headers."""
    if not header.startswith(_BEFORE_ID, _CONTENT.size):
        return None
    return header[_CONTENT.size + len(_BEFORE_ID) + 1 :].decode(errors="backslashreplace")


def publication(channel: int, frame_max: int, message: Message) -> bytes:
    """A persistent, mandatory message."""
    body, id, step = message.body, message.id.encode(), frame_max - 8
    found = (
        _properties(message.id, message.headers)
        if message.headers
        else _BEFORE_ID + bytes([len(id)]) + id
    )
    return b"".join(
        [
            _publish(channel, message.exchange, message.routing_key),
            _framed(HEADER, channel, _CONTENT.pack(Basic.frame_id, len(body)) + found),
            *[_framed(BODY, channel, body[n : n + step]) for n in range(0, len(body), step)],
        ]
    )


def acknowledgement(channel: int, tag: int, multiple: bool = False) -> bytes:
    return _framed(METHOD, channel, struct.pack(">IQ?", ACK, tag, multiple))
