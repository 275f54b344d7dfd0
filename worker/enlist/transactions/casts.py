"""Chooses a statement's casts: each value is sent as its declared type and cast to it.

Left to inference, `:amount * 2` would turn 19.90 into 38. Two exceptions keep ordinary SQL
working, and the server is asked about both: text takes the type that a quoted literal would take
there, and an int narrows where a function wants `integer`.
"""

import re
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from typing import TypeVar

import asyncpg

from enlist.sql import Statement
from enlist.store.sessions import Session
from enlist.values import Type

T = TypeVar("T")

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
LISTED = {server: listed for listed, server in _SERVER_TYPES.items()}
LISTED |= {"int2": "int", "int4": "int", "varchar": "text", "name": "text", "json": "json"}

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


async def choose(
    session: Session, statement: Statement, readings: list[dict[str, Type]]
) -> tuple[dict[str, Type], list[str]]:
    """The first of `readings` that the server accepts, and a cast for each reference."""
    if in_transaction := session.is_in_transaction():
        await session.execute("SAVEPOINT enlist_binding")
    kinds, casts = await _first_accepted(
        readings, lambda kinds: _Negotiation(session, statement, kinds).settle()
    )
    if in_transaction:
        await session.execute("RELEASE enlist_binding")
    session.last_error = None
    return kinds, casts


async def _first_accepted(
    choices: Iterable[T], trial: Callable[[T], Awaitable[list[str]]]
) -> tuple[T, list[str]]:
    """If the server refuses all, the error is that of the first, which is the plainest."""
    errors = []
    for choice in choices:
        try:
            return choice, await trial(choice)
        except asyncpg.SyntaxOrAccessError as error:
            errors.append(error)
    raise errors[0]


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
        async def trial(candidate: tuple[tuple[str, ...], bool]) -> list[str]:
            casts = await self.probe(list(candidate[0]), candidate[1])
            if "::text[]" in casts:  # untyped, a list also passes where only jsonb will do
                await self.probe(casts)
            return casts

        _, casts = await _first_accepted(dict.fromkeys(self.candidates()), trial)
        # Only the ints that must narrow do: an id beyond 32 bits may stand in the same statement.
        for n, narrow in enumerate(casts):
            if re.match("::int8.*::int[24]", narrow):
                for wider in (re.sub("::int[24].*", "", narrow), narrow.replace("int2", "int4")):
                    with suppress(asyncpg.SyntaxOrAccessError):
                        casts = await self.probe([*casts[:n], wider, *casts[n + 1 :]])
                        break
        return casts
