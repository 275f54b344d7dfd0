"""Binds a package's statements to their values, and reads their rows back whole."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice, product
from typing import Any

import asyncpg
from asyncpg.prepared_stmt import PreparedStatement

from enlist.engine.freezing import read_moments
from enlist.errors import Conflict, TaskError
from enlist.sql import Statement, around
from enlist.store.sessions import Session
from enlist.transactions.casts import BASE_TYPE, LISTED, choose, server_type
from enlist.values import Type, Typed, as_text, checked_json, from_json, to_json

MAX_CACHED = 1000
MAX_READINGS = 125  # every mix of three empty lists
# A cast chosen for a column outlives a change of that column's type, and may then truncate.
CAST_SECONDS = 5

_MOMENTS = ("date", "timestamp", "date[]", "timestamp[]")


def as_iso(typed: Typed) -> Typed:
    """A date or timestamp as text; any other value as it is."""
    if typed.type not in _MOMENTS:
        return typed
    text = typed.value and from_json(to_json(typed.value))
    if isinstance(text, list):
        text = "{" + ",".join(f'"{item}"' if item else "NULL" for item in text) + "}"
    return Typed(f"sql:{server_type(typed.type)}", text)


def outgoing(typed: Typed) -> Typed:
    """asyncpg would send the first and the last day that Python has as -infinity and infinity."""
    if typed.type in _MOMENTS:
        items = typed.value if isinstance(typed.value, list) else [typed.value]
        if any(item and getattr(item, "year", 1) in (1, 9999) for item in items):
            return as_iso(typed)
    return typed


def _forms(typed: Typed) -> tuple[Type, ...]:
    """A list is an array or jsonb, as its statement needs: its items must not decide that."""
    kind, value = typed
    if type(value) is not list or not isinstance(kind, str):
        return (kind,)
    if kind != "json":
        return kind, "json"
    if all(item is None for item in value):
        return "json", "text[]", "int[]", "uuid[]", "date[]"
    return ("json",) if any(isinstance(item, list | dict) for item in value) else ("json", "text[]")


def _readings(values: dict[str, Typed]) -> list[dict[str, Type]]:
    """A form for each value. One statement's lists mostly need the same, so that is tried first."""
    forms = [_forms(typed) for typed in values.values()]
    ranks = range(max(map(len, forms)))
    found = [tuple(each[min(rank, len(each) - 1)] for each in forms) for rank in ranks]
    found += [kinds for kinds in islice(product(*forms), MAX_READINGS) if kinds not in found]
    return [dict(zip(values, kinds, strict=True)) for kinds in found]


def to_server(typed: Typed) -> Any:
    kind, value = typed
    if value is None or (isinstance(kind, str) and not kind.startswith("json")):
        return value
    if kind == "json[]":
        return [to_server(Typed("json", item)) for item in value]
    return checked_json(value).decode()


def _from_server(kind: Type, value: Any) -> Any:
    if value is None:
        return None
    if kind in _MOMENTS:
        return read_moments(kind, from_json(value) if str(kind).endswith("[]") else value)
    if kind in ("json", "json[]"):
        return [_from_server(kind, v) for v in value] if type(value) is list else from_json(value)
    return value


def _needs_text(kind: Type) -> bool:
    """Whether asyncpg would lose some of such a value."""
    return kind in _MOMENTS or str(kind).startswith("sql:")


def _read_as(column: str, kind: Type, oid: int) -> str:
    if not _needs_text(kind):
        return column
    text = f"to_json({column}) #>> '{{}}'" if kind in _MOMENTS else f"{column}::text"
    # As text, a new type would go unnoticed. Looking up a type that is not there raises 42704.
    found = f"pg_typeof(coalesce({column}, NULL))::oid"
    changed = f"('enlist_column_has_changed_to_' || {found})::regtype::text"
    return f"CASE {found} WHEN {oid}::oid THEN {text} ELSE {changed} END"


@dataclass(slots=True)
class Binding:
    """A statement as one session runs it."""

    statement: Statement
    kinds: dict[str, Type]
    casts: list[str]  # for each reference
    prepared: "PreparedStatement[asyncpg.Record]"
    columns: list[tuple[str, Type]]
    wrapping: list[str] = field(default_factory=list)  # how each column is read, if any needs it
    expires_at: float = 0

    def render(self, value_of: Callable[[str], str]) -> str:
        """The statement's text, given the SQL for each reference's value."""
        pairs = zip(self.statement.references, self.casts, strict=True)
        text = self.statement.render([f"({value_of(name)}{cast})" for name, cast in pairs])
        if not self.wrapping:
            return text
        names = ", ".join(f"c{n}" for n in range(len(self.columns)))
        return around(text, f"SELECT {', '.join(self.wrapping)}", f"({names}) AS")

    def sent(self, name: str, typed: Typed) -> Typed:
        """A value in the form that was chosen for it."""
        if type(typed.value) is not list or (kind := self.kinds[name]) == typed.type:
            return typed
        if kind == "text[]":
            return Typed(kind, [None if item is None else as_text(item) for item in typed.value])
        return Typed(kind, typed.value) if isinstance(kind, str) else typed

    def read(self, row: asyncpg.Record) -> list[Typed]:
        return [
            Typed(kind, _from_server(kind, value))
            for (_, kind), value in zip(self.columns, row, strict=True)
        ]


def _numbered(statement: Statement) -> Callable[[str], str]:
    names = list(dict.fromkeys(statement.references))
    return lambda name: f"${names.index(name) + 1}"


async def bind(
    session: Session,
    statement: Statement,
    values: dict[str, Typed],
    wants_rows: bool,
    expired: Binding | None = None,
) -> Binding:
    kinds, casts = await choose(session, statement, _readings(values)) if values else ({}, [])
    # Prepared anew, it would be planned anew for its next five runs, each copying its values.
    if expired and (expired.kinds, expired.casts) == (kinds, casts):
        expired.expires_at = time.monotonic() + CAST_SECONDS
        return expired
    numbered = _numbered(statement)
    pairs = zip(statement.references, casts, strict=True)
    prepared = await session.prepare(statement.render([f"({numbered(n)}{c})" for n, c in pairs]))
    binding = Binding(statement, kinds, casts, prepared, [])
    for column in prepared.get_attributes() if wants_rows else ():
        name, is_list = column.type.name.removesuffix("[]"), column.type.name.endswith("[]")
        if column.type.schema == "pg_catalog" and name in LISTED:
            kind = LISTED[name] + "[]" * is_list
        else:
            kind = f"sql:{await session.fetchval(BASE_TYPE, column.type.oid)}"
        binding.columns.append((column.name, kind))
    if any(_needs_text(kind) for _, kind in binding.columns):
        if not statement.is_query:
            raise TaskError("This statement returns a type that Enlist lacks. Have it return text.")
        for n, column in enumerate(prepared.get_attributes()):
            read = _read_as(f"c{n}", binding.columns[n][1], column.type.oid)
            binding.wrapping.append(f"{read} AS c{n}")
        binding.prepared = await session.prepare(binding.render(numbered))
    if {"text", "text[]"} & set(map(str, kinds.values())):
        binding.expires_at = time.monotonic() + CAST_SECONDS
    return binding


def _key(typed: Typed) -> object:
    if type(typed.type) is not str:
        return "row"
    return _forms(typed) if type(typed.value) is list else typed.type


async def execute(
    session: Session, statement: Statement, lookup: Callable[[str], Typed], wants_rows: bool
) -> tuple[Binding | None, list[asyncpg.Record], str]:
    """Run a statement. Returns its binding, its rows and its command tag."""
    session.is_spoiled |= statement.spoils_session
    if not (statement.references or wants_rows or statement.is_query):
        return None, [], await session.execute(statement.text)
    values = {name: outgoing(lookup(name)) for name in statement.references}
    key = (statement, wants_rows, *map(_key, values.values()))
    binding = known = session.statements.get(key)
    try:
        if binding is None or 0 < binding.expires_at < time.monotonic():
            if len(session.statements) >= MAX_CACHED:
                session.statements.clear()
            # The driver cannot decode every value, and must not fail on one that nobody wants.
            sent = statement if wants_rows else statement.without_columns
            binding = session.statements[key] = await bind(session, sent, values, wants_rows, known)
        arguments = [to_server(binding.sent(*pair)) for pair in values.items()]
        rows = await session.watched(binding.prepared.fetch(*arguments))
    except Exception as error:
        error.add_note(statement.text)
        # A table has changed since the casts were chosen, and a rerun chooses them again.
        if known and getattr(error, "sqlstate", None) in ("0A000", "42804", "42883", "42704"):
            session.statements.clear()
            raise Conflict(str(error)) from error
        raise
    return binding, rows, binding.prepared.get_statusmsg() or ""
