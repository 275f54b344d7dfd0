"""The types that packages declare, exact JSON, and durations.

A value is converted only where nothing is lost; otherwise `ValueError` says why.
"""

import json
import math
import re
from collections.abc import Callable
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Any, NamedTuple, TypeAlias
from uuid import UUID

import msgspec

# A listed type ("int", "text[]"), another PostgreSQL type whose values travel as text
# ("sql:interval"), a row ({column: type}) or a list of rows ([{column: type}]).
Type: TypeAlias = "str | dict[str, Type] | list[Type]"


class Typed(NamedTuple):
    type: Type
    value: Any


NULL = Typed("text", None)


class Plain(str):
    """A scalar that was typed without quotes, so that only its declared type says what it is."""


_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,9})?", re.ASCII)
_JSON_SCALAR = re.compile(r"true|false|-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d{1,9})?", re.ASCII)
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

_decoder = msgspec.json.Decoder(float_hook=Decimal)
_encoder = msgspec.json.Encoder(
    decimal_format=lambda n: msgspec.Raw(as_text(n).encode()) if n.is_finite() else str(n),
    enc_hook=lambda value: _unlisted(value),
)


def _unlisted(value: object) -> object:
    if isinstance(value, str | UUID):  # subclasses, such as asyncpg's UUID
        return str(value)
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON")


def from_json(text: bytes | str) -> Any:
    """Every number keeps all its digits."""
    try:
        return _decoder.decode(text)
    except msgspec.ValidationError:  # an integer of more digits than Python's int reads
        return json.loads(
            text, parse_float=Decimal, parse_int=lambda n: int(n) if len(n) < 100 else Decimal(n)
        )


def to_json(value: object) -> bytes:
    return _encoder.encode(value)


def checked_json(value: object) -> bytes:
    """For users' values. Raises `ValueError` for one that JSON cannot hold."""
    try:
        text = to_json(value)
    except (TypeError, RecursionError) as error:
        raise ValueError(str(error)) from None
    if b"null" in text:  # which is what the encoder makes of NaN
        _refuse_non_finite(msgspec.to_builtins(value, enc_hook=str))
    return text


def _refuse_non_finite(value: object) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"JSON has no {value}; give it as text, or as None")
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            _refuse_non_finite(item)


def literal(value: Any) -> Any:
    """Read unquoted scalars that have no declared type as JSON would: `010` and `no` are text."""
    if isinstance(value, Plain):
        return from_json(str(value)) if _JSON_SCALAR.fullmatch(value) else str(value)
    if isinstance(value, list):
        return [literal(item) for item in value]
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    return value


def _decimal(value: Any) -> Decimal:
    if isinstance(value, float):
        value = repr(value)
    if isinstance(value, str) and _NUMBER.fullmatch(value):
        value = str(value)
    elif isinstance(value, bool) or not isinstance(value, int | Decimal):
        raise ValueError("must be a number, written like 1042 or 19.90")
    number = Decimal(value)
    exponent = number.as_tuple().exponent
    if not isinstance(exponent, int) or number.adjusted() >= 131072 or exponent < -16383:
        raise ValueError("is beyond the numbers that PostgreSQL holds; declare it as text")
    return number


def _int(value: Any) -> int:
    if type(value) is int and -(2**63) <= value < 2**63:
        return value
    number = _decimal(value)
    if not -(2**63) <= number < 2**63:
        raise ValueError("does not fit the 64 bits of an int; declare it as decimal")
    if number != int(number):
        raise ValueError("must be a whole number")
    return int(number)


def _float(value: Any) -> float:
    exact = _decimal(value)
    number = float(exact)
    if math.isinf(number) or (exact and not number):
        raise ValueError("does not fit a float; declare it as decimal")
    return number


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("must be text; put it in quotes")
    if "\0" in value:
        raise ValueError("holds a NUL character, which PostgreSQL cannot store")
    return str(value)


def _bool(value: Any) -> bool:
    if isinstance(value, bool):
        return value
    if isinstance(value, str) and value.lower() in _BOOLEANS:
        return _BOOLEANS[value.lower()]
    raise ValueError("must be true or false")


def _parsed(kind: type, parse: Callable[[str], Any], form: str, value: Any) -> Any:
    if isinstance(value, kind) and (kind is not date or not isinstance(value, datetime)):
        return value
    try:
        return parse(_text(value))
    except ValueError:
        raise ValueError(f"must be {form}") from None


def _timestamp(value: Any) -> datetime:
    form = "a timestamp such as 2026-03-25T14:30:00Z"
    moment: datetime = _parsed(datetime, datetime.fromisoformat, form, value)
    if moment.tzinfo is None:
        raise ValueError("has no time zone; end it with Z or an offset such as +01:00")
    if isinstance(value, str) and re.search(r"[.,]\d{6}0*[1-9]", value):
        raise ValueError("is finer than the microseconds that PostgreSQL holds; round it first")
    return moment


_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "int": _int,
    "decimal": _decimal,
    "float": _float,
    "text": _text,
    "bool": _bool,
    "date": lambda value: _parsed(date, date.fromisoformat, "a date such as 2026-03-25", value),
    "timestamp": _timestamp,
    "uuid": lambda value: _parsed(UUID, UUID, "a UUID", value),
    "json": literal,
}
TYPES = [*_CONVERTERS, *(f"{name}[]" for name in _CONVERTERS)]


def convert(type_name: str, value: Any) -> Any:
    """`value` as the listed type. The error's text continues a sentence about the value."""
    if value is None:
        return None
    if converter := _CONVERTERS.get(type_name):
        return converter(value)
    if not isinstance(value, list | tuple):
        raise ValueError("must be a list, written like [1, 2]")
    try:
        return [convert(type_name[:-2], item) for item in value]
    except ValueError as error:
        raise ValueError(f"has an item that {error}") from None


# A datetime is also a date, and a bool an int, so the order matters.
PYTHON_TYPES: dict[type, str] = {
    bool: "bool",
    int: "int",
    Decimal: "decimal",
    float: "float",
    str: "text",
    datetime: "timestamp",
    date: "date",
    UUID: "uuid",
}


def infer(value: Any) -> Typed:
    """Give a type to a value that has no declared one."""
    if value is None:
        return NULL
    if isinstance(value, list | tuple):
        value = list(value)
        kinds = {str(infer(item).type) for item in value if item is not None}
        if len(kinds) == 1 and kinds <= set(PYTHON_TYPES.values()):
            return Typed(f"{kinds.pop()}[]", value)
    if type(value) is int and not -(2**63) <= value < 2**63:
        return Typed("decimal", Decimal(value))
    if isinstance(value, datetime) and value.tzinfo is None:
        return Typed("sql:timestamp", value.isoformat())
    return Typed(next((t for k, t in PYTHON_TYPES.items() if isinstance(value, k)), "json"), value)


def part(whole: Typed, key: str | int) -> Typed:
    """A field of a row or of a JSON object, or an item of a list."""
    value = whole.value[key]
    if isinstance(whole.type, dict):
        return Typed(whole.type[str(key)], value)
    if isinstance(whole.type, list):
        return Typed(whole.type[0], value)
    return Typed(whole.type[:-2], value) if whole.type.endswith("[]") else infer(value)


def as_text(value: Any) -> str:
    """How a value reads inside a string."""
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, Decimal) and value.is_finite() and abs(value.adjusted()) < 100:
        return format(value, "f")  # asyncpg reads 10000 as 1E+4
    if isinstance(value, bool | list | dict) or value is None:
        return to_json(value).decode()
    return str(value)


def brief(value: Any) -> str:
    """A value as an error quotes it."""
    text = f'"{value[:80]}"' if isinstance(value, str) else as_text(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
_SPAN = re.compile(r"(\d{1,9}(?:\.\d{1,9})?) ?(ms|s|m|h|d) ?", re.ASCII)


def seconds(duration: object) -> float:
    """Read `90s`, `1h30m`, a `timedelta` or a number of seconds."""
    if isinstance(duration, timedelta):
        duration = duration.total_seconds()
    if isinstance(duration, int | float | Decimal) and not isinstance(duration, bool):
        if 0 <= duration < 1e10:
            return float(duration)
    elif isinstance(duration, str) and duration:
        if duration == "0":
            return 0
        if not _SPAN.sub("", duration):
            return seconds(sum(float(n) * _UNITS[unit] for n, unit in _SPAN.findall(duration)))
    raise ValueError("must be a duration with its unit, such as 500ms, 30s, 5m, 1h or 7d")


def duration(span: float) -> str:
    """The shortest exact spelling, which `seconds` reads back."""
    millis = round(span * 1000)
    unit = next(u for u, size in _UNITS.items() if millis % round(size * 1000) == 0)
    return f"{millis // round(_UNITS[unit] * 1000)}{unit}" if millis else "0s"
