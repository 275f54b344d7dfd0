"""Reads YAML into dicts and lists that know their lines, leaving every scalar as text."""

import re
from dataclasses import dataclass, field
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from enlist.values import Plain

MAX_FILE_BYTES = 2**20
MAX_DEPTH = 64
MAX_VALUES = 100_000  # counted with every alias written out
CHARACTERS_PER_VALUE = 50  # or aliases of one long text would multiply it without bound

_UNQUOTED = re.compile(r"(?:[:,\[{-]\s+|[\[{,])(:[^\W\d][\w.]*)")


class Mapping(dict[str, Any]):
    line = 1
    lines: dict[Any, int]


class Sequence(list[Any]):
    line = 1
    lines: dict[Any, int]


class Folded(str):
    """A scalar whose line breaks YAML has turned into spaces; `source` still has them."""

    source = ""


class Malformed(Exception):
    def __init__(self, line: int, message: str) -> None:
        self.line, self.message = line, message


@dataclass
class _Reader:
    text: str
    mistakes: list[tuple[int, str]]
    anchors: dict[str, tuple[Any, int, int]] = field(default_factory=dict)
    values: int = 0
    deepest: int = 0

    def document(self) -> Any:
        self.events = iter(YAML(typ="safe", pure=True).parse(self.text))
        found = []
        for event in self.events:
            if isinstance(event, events.NodeEvent):
                value = self.node(event, 0)
                found += [] if value is None else [value]
                if len(found) > 1:
                    raise Malformed(_line(event), 'a file holds one package; remove the "---".')
        return found[0] if found else None

    def node(self, event: Any, depth: int) -> Any:
        before, outer, self.deepest = self.values, self.deepest, depth
        self.values += 1
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self.anchors:
                raise Malformed(_line(event), f"*{event.anchor} names no finished &anchor above.")
            value, size, height = self.anchors[event.anchor]
            self.values, self.deepest = self.values + size, depth + height
        elif event.tag not in (None, "tag:yaml.org,2002:str"):
            raise Malformed(_line(event), 'a value that starts with "!" must be put in quotes.')
        elif isinstance(event, events.ScalarEvent):
            value = self.scalar(event)
            self.values += len(event.value) // CHARACTERS_PER_VALUE
        elif depth <= MAX_DEPTH:
            is_list = isinstance(event, events.SequenceStartEvent)
            value = self.sequence(depth) if is_list else self.mapping(depth)
            value.line = _line(event)
        if self.deepest > MAX_DEPTH:
            raise Malformed(_line(event), f"nested more than {MAX_DEPTH} deep; use child packages.")
        if self.values > MAX_VALUES:
            raise Malformed(
                _line(event),
                f"more than {MAX_VALUES:,} values, counting aliases; use loops or child packages.",
            )
        if event.anchor and not isinstance(event, events.AliasEvent):
            self.anchors[event.anchor] = value, self.values - before, self.deepest - depth
        self.deepest = max(outer, self.deepest)
        return value

    def scalar(self, event: Any) -> Any:
        text, start, end = event.value, event.start_mark, event.end_mark
        if re.search(r"[\0\ud800-\udfff]", text):
            raise Malformed(_line(event), "a NUL or half a surrogate pair is not text; remove it.")
        is_plain = not event.style and event.tag is None
        if is_plain and re.match(r":[^\W\d]", text):
            self.mistakes.append((_line(event), _quote_it(text.split()[0])))
        if is_plain and re.match(r"[ \t]+#(>|-[ ']|# )", self.text[end.index : end.index + 40]):
            why = 'YAML reads " #" as a comment and drops the rest of the line. Use a | block.'
            self.mistakes.append((end.line + 1, why))
        if start.line != end.line and event.style != "|":
            folded = Folded(text)
            folded.source = self.text[start.index : end.index]
            return folded
        if is_plain:
            return None if text in ("", "~", "null", "Null", "NULL") else Plain(text)
        return text

    def sequence(self, depth: int) -> Sequence:
        items = Sequence()
        items.lines = {}
        while not isinstance(event := next(self.events), events.SequenceEndEvent):
            items.lines[len(items)] = _line(event)
            items.append(self.node(event, depth + 1))
        return items

    def mapping(self, depth: int) -> Mapping:
        items = Mapping()
        items.lines = {}
        merged: list[Any] = []
        while not isinstance(event := next(self.events), events.MappingEndEvent):
            key, line = self.node(event, depth + 1), _line(event)
            value = self.node(next(self.events), depth + 1)
            if not isinstance(key, str):
                source = self.text.splitlines()[line - 1]
                raise Malformed(line, _hint(source) or "a key must be text; put it in quotes.")
            if key == "<<":
                merged += value if isinstance(value, list) else [value]
            elif key in items:
                why = f'the key "{key}" is already on line {items.lines[key]}. Keep one of the two.'
                self.mistakes.append((line, why))
            else:
                items[str(key)], items.lines[str(key)] = value, line
        for other in merged:
            if not isinstance(other, Mapping):
                raise Malformed(_line(event), '"<<" takes an alias of a mapping.')
            for key in [key for key in other if key not in items]:
                items[key], items.lines[key] = other[key], other.lines[key]
        return items


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _quote_it(reference: str) -> str:
    return (
        f"a value that starts with {reference} must be put in quotes. "
        f"Outside SQL, a variable is written ${reference[1:]}."
    )


def _hint(line: str) -> str | None:
    if "\t" in line:
        return "YAML takes no tabs here; use spaces."
    if "\xa0" in line:
        return "this line has a no-break space; replace it with a plain one."
    if re.search(r"[\[{,:]\s*\$\{", line):
        return "inside [] or {}, a value with ${...} must be put in quotes."
    found = _UNQUOTED.search(line)
    return _quote_it(found[1]) if found else None


def read_yaml(text: str, mistakes: list[tuple[int, str]]) -> Any:
    """Adds to `mistakes` what it can read past, and raises `Malformed` for the rest."""
    try:
        return _Reader(text, mistakes).document()
    except MarkedYAMLError as error:
        line = (error.problem_mark or error.context_mark).line + 1
        above, source = [*["", *text.split("\n")][line - 1 : line + 1], "", ""][:2]
        if "\xa0" in above and not _hint(source):  # the parser notices that one line late
            line, source = line - 1, above
        cure = 'Check the indentation, and quote any value that holds ": " or " #".'
        raise Malformed(line, _hint(source) or f"not YAML: {error.problem}. {cure}") from None
    except (YAMLError, ValueError, OverflowError, AssertionError) as error:
        line = text.count("\n", 0, getattr(error, "position", 0)) + 1
        raise Malformed(line, f"not YAML: {str(error).splitlines()[0]}. Remove it.") from None
