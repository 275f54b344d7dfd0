"""Just enough of PostgreSQL's lexer to split statements and find their `:name` references."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import NamedTuple

_LETTER = r"A-Za-z_\x80-\U0010ffff"
_NAME = rf"[{_LETTER}][{_LETTER}0-9]*"
_ESCAPED = r"'(?:[^'\\]++|\\.|'')*+'"
# A string goes on in the next one if only a line break and comments lie between them.
_GAP = r"(?:[ \t\f\v]|--[^\n\r]*+)*+[\n\r](?:[ \t\n\r\f\v]|--[^\n\r]*+)*+"
_TOKEN = re.compile(
    rf"""(?P<space>[ \t\n\r\f\v]+)
    | (?P<comment>--[^\n\r]*)
    | (?P<block>/\*)
    | (?P<string>[eE]{_ESCAPED}(?:{_GAP}{_ESCAPED})*+ | '(?:[^']++|'')*+' | "(?:[^"]++|"")*+")
    | (?P<unclosed>[eE]?' | ")
    | (?P<dollar>\$(?:{_NAME})?\$)
    | (?P<positional>\$[0-9A-Za-z_{{])
    | (?P<word>[{_LETTER}][{_LETTER}0-9$]*)
    | (?P<reference>:{_NAME}(?:\.{_NAME})*)
    | (?P<number>[0-9]+)
    | (?P<symbol>::|.)""",
    re.VERBOSE | re.DOTALL,
)
_BLOCK_EDGE = re.compile(r"/\*|\*/")
_QUERIES = {"select", "values", "table", "with", "insert", "update", "delete", "merge"}


class Token(NamedTuple):
    kind: str
    text: str
    start: int


def tokens(text: str) -> Iterator[Token]:
    """Every token but white space. Raises `ValueError` for a quote or comment left open."""
    position = 0
    while match := _TOKEN.match(text, position):
        kind, start, position = str(match.lastgroup), match.start(), match.end()
        if kind == "block":
            depth = 1
            while depth and (edge := _BLOCK_EDGE.search(text, position)):
                depth, position = depth + (1 if edge[0] == "/*" else -1), edge.end()
            kind = "unclosed" if depth else "comment"
        elif kind == "dollar":
            end = text.find(match[0], position)
            kind, position = "unclosed" if end < 0 else "string", end + len(match[0])
        if kind == "unclosed":
            raise ValueError(f"opens {match[0]} and never closes it: {text[start : start + 30]}")
        if kind != "space":
            yield Token(kind, text[start:position], start)


@dataclass(frozen=True, eq=False)
class Statement:
    """`parts` is the text around the references, so it has one item more than `references`."""

    text: str
    parts: tuple[str, ...]
    references: tuple[str, ...]
    words: tuple[str, ...]
    has_positional: bool

    def render(self, replacements: list[str]) -> str:
        return "".join(a + b for a, b in zip(self.parts, [*replacements, ""], strict=True))

    @cached_property
    def is_query(self) -> bool:
        return bool(self.words) and self.words[0] in _QUERIES

    @cached_property
    def selects_into(self) -> bool:
        return any(b == "into" and a not in ("insert", "merge") for a, b in pairwise(self.words))

    @cached_property
    def without_columns(self) -> "Statement":
        """For a SELECT whose rows nobody reads: it does the same work, and sends no values."""
        if self.selects_into or self.text[_main_clause(self.text) :][:6].lower() != "select":
            return self
        return parse(around(self.text, "SELECT", "AS MATERIALIZED"))[0]

    @cached_property
    def controls_transaction(self) -> bool:
        first, second, third = (*self.words, "", "", "")[:3]
        if first == "rollback":
            return "to" not in (second, third)
        if first == "prepare":
            return second == "transaction" and "as" not in self.words
        return first in ("begin", "start", "commit", "end", "abort")

    @cached_property
    def spoils_session(self) -> bool:
        """Whether it changes the session's prepared statements, which no reset can mend."""
        return bool(self.words) and self.words[0] in ("prepare", "deallocate", "discard")


def parse(text: str) -> list[Statement]:
    """Split a script as the server would, leaving out empty statements."""
    groups: list[list[Token]] = [[]]
    depth = blocks = 0
    for token in tokens(text):
        if token.kind == "comment":
            continue
        if token.text == ";" and not (depth or blocks):
            groups.append([])
            continue
        pending, word = groups[-1], token.text.lower()
        after = pending[-1].text.lower() if pending else ""
        depth = max(0, depth + (token.text == "(") - (token.text == ")"))
        # The semicolons in a function's BEGIN ATOMIC body do not end its CREATE. The body's own
        # END is the one that stands where a statement would.
        if (after, word) == ("begin", "atomic") and not depth and _creates_routine(pending):
            blocks += 1
        elif blocks and word == "end" and after in (";", "atomic"):
            blocks -= 1
        pending.append(token)
    return [_statement(text, group) for group in groups if group]


def _creates_routine(pending: list[Token]) -> bool:
    words = [t.text.lower() for t in pending[:4] if t.text.lower() not in ("or", "replace")]
    return words[:2] in (["create", "function"], ["create", "procedure"])


def _statement(text: str, found: list[Token]) -> Statement:
    start, end = found[0].start, found[-1].start + len(found[-1].text)
    parts, references, position = [], [], start
    for before, token in zip([None, *found], found, strict=False):
        # In `a[low:high]` the colon touches what precedes it; a reference stands apart.
        is_slice = (
            before is not None
            and before.start + len(before.text) == token.start
            and (before.kind != "symbol" or before.text in (")", "]"))
        )
        if token.kind == "reference" and not is_slice:
            parts.append(text[position : token.start])
            references.append(token.text[1:])
            position = token.start + len(token.text)
    return Statement(
        text[start:end],
        (*parts, text[position:end]),
        tuple(references),
        tuple(token.text.lower() for token in found if token.kind == "word"),
        any(token.kind == "positional" for token in found),
    )


@lru_cache(maxsize=4096)
def expression(text: str, test: bool = False) -> Statement:
    """The query that evaluates an expression; as a `test`, NULL is false."""
    if any(token.text == ";" for token in tokens(text)):
        raise ValueError("must be one SQL expression, without a semicolon")
    # The line break ends a trailing comment.
    return parse(f"SELECT ({text}\n){' IS TRUE' if test else ''}")[0]


def _main_clause(query: str) -> int:
    """Where a query's own SELECT, INSERT or the like starts, after any WITH clause."""
    depth, before = 0, ""
    for token in tokens(query) if query[:4].lower() == "with" else ():
        if not depth and (token.text.lower() in _QUERIES - {"with"} or before + token.text == ")("):
            return token.start
        depth, before = depth + (token.text == "(") - (token.text == ")"), token.text
    return 0


def around(query: str, select: str, declared: str = "AS") -> str:
    """`select` from a query's rows. A subquery would be plainer, but could not write."""
    start = _main_clause(query)
    earlier = f"{query[:start]}," if start else "WITH"
    return f"{earlier} enlist_rows {declared} ({query[start:]}\n) {select} FROM enlist_rows"


def quote_name(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def quote_text(text: str) -> str:
    """A literal for the few places where PostgreSQL takes no parameter."""
    return "E'" + text.replace("\\", "\\\\").replace("'", "''") + "'"
