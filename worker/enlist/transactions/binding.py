"""Binds a package's statements: each value is sent as its declared type and cast to it.

Left to inference, `:amount * 2` would turn 19.90 into 38. Two exceptions keep ordinary SQL
working, and the server is asked about both: text takes the type that a quoted literal would take
there, and an int narrows where a function wants `integer`.
"""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import asyncpg
from asyncpg.prepared_stmt import PreparedStatement

from enlist.errors import Conflict, TaskError
from enlist.sql import Statement, main_clause
from enlist.store.sessions import Session
from enlist.values import Type, Typed, from_json, thaw, to_json

MAX_CACHED = 1000
# A cast chosen for a column outlives a change of that column's type, and may then truncate.
CAST_SECONDS = 5

_MOMENTS = ("date", "timestamp", "date[]", "timestamp[]")

_SERVER_TYPES = {
    "int": "int8",
    "decimal": "numeric",
    "float": "float8",
    "text": "text",
    "bool": "bool",
    "date": "date",
    "timestamp": "timestamptz",
    "uuid": "uuid",
    "json": "jsonb",
}
_LISTED = {server: listed for listed, server in _SERVER_TYPES.items()}
_LISTED |= {"int2": "int", "int4": "int", "varchar": "text", "name": "text", "json": "json"}

# A domain's own name would do, but a cast to it truncates where an assignment would raise.
BASE_TYPE = """
    WITH RECURSIVE types AS (
        SELECT oid, typbasetype FROM pg_type WHERE oid = $1
        UNION SELECT t.oid, t.typbasetype FROM pg_type t JOIN types ON t.oid = types.typbasetype)
    SELECT format_type(oid, -1) FROM types WHERE typbasetype = 0
"""


def server_type(kind: Type) -> str:
    """PostgreSQL's name for a type."""
    if not isinstance(kind, str):
        return "jsonb"
    if kind.startswith("sql:"):
        return kind[4:]
    return _SERVER_TYPES[kind.removesuffix("[]")] + "[]" * kind.endswith("[]")


def sent_as(kind: Type) -> str:
    """The type in which a value travels."""
    name = server_type(kind)
    return "text" if str(kind).startswith("sql:") else name.replace("jsonb", "text")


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


def to_server(typed: Typed) -> Any:
    kind, value = typed
    if value is None or (isinstance(kind, str) and not kind.startswith("json")):
        return value
    if kind == "json[]":
        return [to_server(Typed("json", item)) for item in value]
    return to_json(value).decode()


def _from_server(kind: Type, value: Any) -> Any:
    if value is None:
        return None
    if kind in _MOMENTS:
        return thaw([kind, from_json(value) if str(kind).endswith("[]") else value]).value
    if kind in ("json", "json[]"):
        return [_from_server(kind, v) for v in value] if type(value) is list else from_json(value)
    return value


def _read_as(column: str, kind: Type) -> str:
    """The SQL that reads a column whole: as text, where asyncpg would lose some of it."""
    if kind in _MOMENTS:
        return f"to_json({column}) #>> '{{}}'"
    return f"{column}::text" if str(kind).startswith("sql:") else column


@dataclass(slots=True)
class Binding:
    """A statement as one session runs it."""

    statement: Statement
    casts: list[str]  # for each reference
    prepared: "PreparedStatement[asyncpg.Record]"
    columns: list[tuple[str, Type]]
    is_wrapped: bool = False
    expires_at: float = 0

    def render(self, value_of: Callable[[str], str]) -> str:
        """The statement's text, given the SQL for each reference's value."""
        pairs = zip(self.statement.references, self.casts, strict=True)
        text = self.statement.render([f"({value_of(name)}{cast})" for name, cast in pairs])
        return _as_text(text, self.columns) if self.is_wrapped else text

    def read(self, row: asyncpg.Record) -> list[Typed]:
        return [
            Typed(kind, _from_server(kind, value))
            for (_, kind), value in zip(self.columns, row, strict=True)
        ]


def _as_text(query: str, columns: list[tuple[str, Type]]) -> str:
    names = [f"c{n}" for n in range(len(columns))]
    read = [f"{_read_as(n, kind)} AS {n}" for n, (_, kind) in zip(names, columns, strict=True)]
    start = main_clause(query) if query[:4].lower() == "with" else 0
    return (
        f"{query[:start] + ',' if start else 'WITH'} enlist_result ({', '.join(names)}) AS "
        f"({query[start:]}\n) SELECT {', '.join(read)} FROM enlist_result"
    )


def _numbered(statement: Statement) -> Callable[[str], str]:
    names = list(dict.fromkeys(statement.references))
    return lambda name: f"${names.index(name) + 1}"


class _Negotiation:
    """Finds casts that the server accepts. An empty cast leaves a text untyped."""

    def __init__(self, session: Session, statement: Statement, kinds: dict[str, Type]) -> None:
        self.session, self.statement = session, statement
        self.kinds = [kinds[name] for name in statement.references]
        self.in_transaction = session.is_in_transaction()

    def candidates(self) -> Iterator[tuple[tuple[str, ...], bool]]:
        """Casts, and whether one name's untyped texts are one parameter, as GROUP BY needs."""
        parts = self.statement.parts
        is_alone = [a.rstrip()[-1:] + b.lstrip()[:1] == "()" for a, b in pairwise(parts)]
        for is_typed in ([False] * len(is_alone), is_alone, [True] * len(is_alone)):
            casts = [self.cast(*pair) for pair in zip(self.kinds, is_typed, strict=True)]
            for narrow in ("", r"::int4\1", r"::int2\1"):
                narrowed = tuple(re.sub(r"^::int8(.*)", rf"\g<0>{narrow}", cast) for cast in casts)
                yield from ((narrowed, False), (narrowed, "" in narrowed))

    @staticmethod
    def cast(kind: Type, is_typed: bool) -> str:
        sent, real = sent_as(kind), server_type(kind)
        if kind in ("text", "text[]") and not is_typed:
            return ""
        return f"::{sent}" if sent == real else f"::{sent}::{real}"

    async def probe(self, casts: list[str], is_shared: bool = False) -> list[str]:
        """The casts with the untyped ones filled in. Raises if the server refuses them."""
        names = self.statement.references
        keys = [names[n] if cast or is_shared else n for n, cast in enumerate(casts)]
        numbers = [list(dict.fromkeys(keys)).index(key) + 1 for key in keys]
        values = [f"(${n}{cast})" for n, cast in zip(numbers, casts, strict=True)]
        try:
            inferred = (await self.session.prepare(self.statement.render(values))).get_parameters()
        except asyncpg.SyntaxOrAccessError as error:
            if self.in_transaction:
                await self.session.execute("ROLLBACK TO enlist_binding")
            found = re.search(r"\$(\d+)", str(error)) if error.sqlstate == "42P18" else None
            if not found or casts[n := numbers.index(int(found[1]))]:
                raise
            return await self.probe([*casts[:n], f"::{self.kinds[n]}", *casts[n + 1 :]], is_shared)
        settled = list(casts)
        for n in (n for n, cast in enumerate(casts) if not cast):
            oid, kind = inferred[numbers[n] - 1].oid, self.kinds[n]
            name = "text" if oid == 25 else await self.session.fetchval(BASE_TYPE, oid)
            # A list takes only another list's type: as text, it would be its literal.
            is_recast = name != kind and (kind == "text" or name.endswith("[]"))
            settled[n] = f"::{kind}::{name}" if is_recast else f"::{kind}"
        return settled

    async def settle(self) -> list[str]:
        errors: list[Exception] = []
        for candidate, is_shared in dict.fromkeys(self.candidates()):
            try:
                casts = await self.probe(list(candidate), is_shared)
                break
            except asyncpg.SyntaxOrAccessError as error:
                errors.append(error)
        else:
            raise errors[0]
        # Only the ints that must narrow do: an id beyond 32 bits may stand in the same statement.
        for n, narrow in enumerate(casts):
            if re.match("::int8.*::int[24]", narrow):
                for wider in (re.sub("::int[24].*", "", narrow), narrow.replace("int2", "int4")):
                    with suppress(asyncpg.SyntaxOrAccessError):
                        casts = await self.probe([*casts[:n], wider, *casts[n + 1 :]])
                        break
        return casts


async def bind(
    session: Session, statement: Statement, kinds: dict[str, Type], wants_rows: bool
) -> Binding:
    casts: list[str] = []
    if kinds:
        negotiation = _Negotiation(session, statement, kinds)
        if negotiation.in_transaction:
            await session.execute("SAVEPOINT enlist_binding")
        casts = await negotiation.settle()
        if negotiation.in_transaction:
            await session.execute("RELEASE enlist_binding")
        session.last_error = None
    numbered = _numbered(statement)
    pairs = zip(statement.references, casts, strict=True)
    prepared = await session.prepare(statement.render([f"({numbered(n)}{c})" for n, c in pairs]))
    binding = Binding(statement, casts, prepared, [])
    if {"text", "text[]"} & set(map(str, kinds.values())):
        binding.expires_at = time.monotonic() + CAST_SECONDS
    for column in prepared.get_attributes() if wants_rows else ():
        name, is_list = column.type.name.removesuffix("[]"), column.type.name.endswith("[]")
        if column.type.schema == "pg_catalog" and name in _LISTED:
            kind = _LISTED[name] + "[]" * is_list
        else:
            kind = f"sql:{await session.fetchval(BASE_TYPE, column.type.oid)}"
        binding.is_wrapped |= _read_as("", kind) != ""
        binding.columns.append((column.name, kind))
    if binding.is_wrapped:
        if not statement.is_query:
            raise TaskError("This statement returns a type that Enlist lacks. Have it return text.")
        binding.prepared = await session.prepare(binding.render(numbered))
    return binding


async def execute(
    session: Session, statement: Statement, lookup: Callable[[str], Typed], wants_rows: bool
) -> tuple[Binding | None, list[asyncpg.Record], str]:
    """Run a statement. Returns its binding, its rows and its command tag."""
    session.is_spoiled |= statement.spoils_session
    if not (statement.references or wants_rows or statement.is_query):
        return None, [], await session.execute(statement.text)
    values = {name: outgoing(lookup(name)) for name in statement.references}
    key = (statement, wants_rows, *[t if type(t) is str else "row" for t, _ in values.values()])
    binding = known = session.statements.get(key)
    try:
        if binding is None or 0 < binding.expires_at < time.monotonic():
            if len(session.statements) >= MAX_CACHED:
                session.statements.clear()
            kinds = {name: typed.type for name, typed in values.items()}
            binding = session.statements[key] = await bind(session, statement, kinds, wants_rows)
        rows = await session.watched(binding.prepared.fetch(*map(to_server, values.values())))
    except Exception as error:
        error.add_note(statement.text)
        # A table has changed since the casts were chosen, and a rerun chooses them again.
        if known and getattr(error, "sqlstate", None) in ("0A000", "42804", "42883", "42704"):
            session.statements.clear()
            raise Conflict(str(error)) from error
        raise
    return binding, rows, binding.prepared.get_statusmsg() or ""
