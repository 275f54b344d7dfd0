"""Values as a checkpoint holds them. A resumed job must see just what the first attempt saw."""

from collections.abc import Callable
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

from enlist.values import Type, Typed, from_json, infer, to_json

_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "decimal": Decimal,
    "float": float,
    "date": date.fromisoformat,
    "timestamp": datetime.fromisoformat,
    "sql:timestamp": datetime.fromisoformat,
    "uuid": UUID,
}


def freeze(typed: Typed) -> list[Any]:
    """A form that JSON holds without loss, NaN included; `thaw` undoes it."""
    return [typed.type, _walk(*typed, lambda k, value: _tag(value) if k == "json" else str(value))]


def thaw(frozen: list[Any]) -> Typed:
    return Typed(frozen[0], _walk(frozen[0], frozen[1], _from_frozen))


def as_if_resumed(typed: Typed) -> Typed:
    """A value from user code, in the form that it will have after a checkpoint."""
    if type(typed.value) in (int, str, bool):
        return typed
    return thaw(from_json(to_json(freeze(typed))))


def read_moments(kind: Type, texts: Any) -> Any:
    """Dates or timestamps as PostgreSQL writes them in JSON. Timestamps come back in UTC."""
    return _walk(kind, texts, lambda base, text: _from_frozen(base, text, in_utc=True))


def _walk(kind: Type, value: Any, change: Callable[[str, Any], Any]) -> Any:
    if value is None:
        return None
    if isinstance(kind, dict):
        return {name: _walk(kind[name], item, change) for name, item in value.items()}
    if isinstance(kind, list):
        return [_walk(kind[0], item, change) for item in value]
    base = kind.removesuffix("[]")
    if base == "json":
        return change(base, value)
    if base not in _FROM_TEXT or base.startswith("sql:"):
        return value
    if isinstance(value, list):
        return [_walk(base, item, change) for item in value]
    return change(base, value)


def _tag(value: Any) -> Any:
    """Inside `json`, each value that JSON would blur becomes [type, text], and so must a list."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, dict):
        return {key: _tag(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return ["list", [_tag(item) for item in value]]
    kind = infer(value).type
    return _tag(from_json(to_json(value))) if kind == "json" else [kind, str(value)]


def _untag(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _untag(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_untag, value[1])] if value[0] == "list" else _from_frozen(*value)
    return value


def _from_frozen(kind: str, frozen: Any, in_utc: bool = False) -> Any:
    if kind == "json":
        return _untag(frozen)
    try:
        value = _FROM_TEXT[kind](frozen)
        return value.astimezone(UTC) if in_utc and kind == "timestamp" else value
    except (ValueError, OverflowError):  # infinity, or a day that Python lacks: it stays text
        return frozen
