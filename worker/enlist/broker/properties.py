"""Reads whatever other clients put in a message's properties.

pamqp raises on text that is not UTF-8 and on timestamps finer than milliseconds, which ends the
whole connection at each redelivery. `tolerate` replaces those decoders, process-wide.
"""

import base64
from collections.abc import Callable
from typing import Any

from pamqp import commands, decode

from enlist.redaction import printable
from enlist.values import as_text

MAX_DEPTH = 16
MAX_HEADER_BYTES = 100_000  # all the properties must fit one frame of 128 KiB

# The broker's own notes, and the two headers that would route extra copies.
_NOT_COPIED = ("x-death", "x-first-death-", "x-last-death-", "x-delivery-count", "x-acquired-count")


def _short_text(data: bytes) -> tuple[int, str]:
    return data[0] + 1, data[1 : data[0] + 1].decode(errors="backslashreplace")


def _timestamp(data: bytes) -> tuple[int, Any]:
    try:
        return decode.timestamp(data)
    except (ValueError, OverflowError, OSError):
        return 8, int.from_bytes(data[:8])


def _table(data: bytes) -> tuple[int, Any]:
    end, position, table = 4 + int.from_bytes(data[:4]), 4, {}
    try:
        while position < end:
            size, name = _short_text(data[position : position + 256])
            used, table[name] = decode.embedded_value(data[position + size : end])
            position += size + used
    except (ValueError, ArithmeticError, RecursionError):
        # The table states its length, so the properties after it can still be read.
        table["x-enlist-unreadable"] = base64.b64encode(data[position:end]).decode()
    return end, table


def tolerate() -> None:
    decoders: dict[str, Callable[[bytes], Any]] = {"timestamp": _timestamp, "table": _table}
    decode.METHODS.update(decoders, shortstr=_short_text)
    decode.TABLE_MAPPING.update({b"T": _timestamp, b"F": _table})


def plain(value: Any, depth: int = 0) -> Any:
    """A value that JSON, PostgreSQL and AMQP all hold, and that another pass leaves as it is."""
    if depth > MAX_DEPTH:
        return "..."
    if isinstance(value, dict):
        return {plain(name): plain(item, depth + 1) for name, item in value.items()}
    if isinstance(value, list):
        return [plain(item, depth + 1) for item in value]
    if isinstance(value, bytes | bytearray):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, str):
        return printable(value) if "\0" in value else value
    return value if value is None or (isinstance(value, int) and value < 2**63) else as_text(value)


def describe(properties: commands.Basic.Properties) -> dict[str, Any]:
    """The properties that are set, as JSON."""
    return {name: plain(value) for name, value in properties if value not in (None, "")}


def copyable(headers: dict[str, Any] | None) -> dict[str, Any]:
    """The headers that a copy of the message may carry, smallest first while they fit."""
    kept, room = {}, MAX_HEADER_BYTES
    for name, value in sorted(plain(headers or {}).items(), key=lambda item: len(str(item))):
        if not name.startswith(_NOT_COPIED) and name not in ("CC", "BCC"):
            room -= _encoded_size({name: value})
            if room > 0:
                kept[name] = value
    return kept


def _encoded_size(value: Any) -> int:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    return 9 + (sum(map(_encoded_size, value)) if type(value) is list else len(str(value).encode()))
