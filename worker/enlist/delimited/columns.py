"""How a column's cells become values that PostgreSQL can read in only one way.

Cells are handled a block at a time, joined by NUL, which no value can hold. Only a block with an
unusual cell is read cell by cell.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import filterfalse
from typing import NamedTuple

from enlist.delimited.faults import FileFault, place, quoted

Cells = Sequence[str]
# The values, ready for COPY, and the reason for each distinct cell that has none.
Converted = tuple[Cells, dict[str, str]]


class Bad(NamedTuple):
    reason: str
    # The cell may well be meant this way, though the column cannot hold it.
    plausible: bool = False


class Text:
    """Text stays as it is, and so does any type that is left to PostgreSQL to read."""

    def __init__(self, name: str, limit: int | None = None) -> None:
        self.name, self.limit = name, limit

    def clean(self, delimiter: str) -> str:
        """A pattern for the cells that COPY may be given just as the file has them."""
        count = "*+" if self.limit is None else f"{{0,{self.limit}}}+"
        doubled = r'(?:""[^"\r\0]*+)*' if self.limit is None else ""
        return rf'(?:[^"{delimiter}\r\n\0]{count}|"[^"\r\0]{count}{doubled}")'

    def convert(self, cells: Cells, delimiter: str) -> Converted:
        bad = {}
        # PostgreSQL would cut off surplus spaces in silence.
        if self.limit is not None and max(map(len, cells)) > self.limit:
            reason = f"longer than the column's {self.limit} characters"
            bad = {cell: reason for cell in cells if len(cell) > self.limit}
        text = "\0".join(cells)
        if any(special in text for special in f'"\r\n\\{delimiter}'):
            cells = ('"' + text.replace('"', '""').replace("\0", '"\0"') + '"').split("\0")
        return cells, bad


class Word(Text):
    """A boolean or a UUID. As with a number, spaces around it do not count."""

    def clean(self, delimiter: str) -> str:
        return r'(?:[\w-]*+|"[\w-]*+")'

    def convert(self, cells: Cells, delimiter: str) -> Converted:
        return super().convert(list(map(str.strip, cells)), delimiter)


class Typed(ABC):
    """A column with two readings. A key chooses, or else the cells that allow only one."""

    key: str
    choices: tuple[str, str]
    expected: str
    # Cells that surely decide nothing, so that looking ahead can pass them at C speed.
    silent: re.Pattern[str]

    def __init__(self, name: str, reading: str | None) -> None:
        self.name, self.reading = name, reading
        self._stated = reading is not None
        self._witness = ""

    @abstractmethod
    def plain(self) -> str:
        """A pattern for the cells that need no rewriting, given what is known so far."""

    @abstractmethod
    def rewrite(self, text: str) -> str | None:
        """Rewrite a block whose cells all have a usual form and agree with the reading."""

    @abstractmethod
    def parse(self, cell: str, reading: str) -> str | Bad | None:
        """The value under one reading, or None if the cell does not have its form."""

    def clean(self, delimiter: str) -> str:
        return f'(?:{self.plain()}||"{self.plain()}"|"")'

    def convert(
        self, cells: Cells, line_of: Callable[[str], int], look_ahead: Callable[["Typed"], None]
    ) -> Converted:
        text = "\0" + "\0".join(cells)
        if all_match(self.plain(), text):
            return cells, {}
        if "\0 " in text or " \0" in text:
            text = "\0" + "\0".join(map(str.strip, cells))
        if rewritten := self.rewrite(text):
            return rewritten[1:].split("\0"), {}
        values, bad = dict.fromkeys(cells, ""), {}
        for cell in filter(str.strip, values):
            outcomes, ambiguous = self._weigh(cell, line_of)
            if ambiguous and not self.reading:
                look_ahead(self)
                if not self.reading:
                    raise self._unsettled(
                        cell, line_of, "no cell of the column shows which is meant"
                    )
            first, second = outcomes.values()
            outcome = outcomes[self.reading] if self.reading else first or second
            if isinstance(outcome, str):
                values[cell] = outcome
            else:
                stated = f' with {self.key}: "{self.reading}"' * self._stated
                bad[cell] = outcome.reason if outcome else f"not {self.expected}{stated}"
        return [values[cell] for cell in cells], bad

    def observe(self, cells: Cells, line_of: Callable[[str], int]) -> None:
        for cell in filterfalse(self.silent.fullmatch, dict.fromkeys(cells)):
            if self.reading:
                return
            self._weigh(cell, line_of)

    def _weigh(
        self, cell: str, line_of: Callable[[str], int]
    ) -> tuple[dict[str, str | Bad | None], bool]:
        """Learn from a cell. Gives its outcome under each reading, and whether both may hold."""
        outcomes = {reading: self.parse(cell.strip(), reading) for reading in self.choices}
        good = [reading for reading, value in outcomes.items() if isinstance(value, str)]
        if self._stated or not good:
            return outcomes, False
        if len(good) == 2 or any(isinstance(o, Bad) and o.plausible for o in outcomes.values()):
            return outcomes, len(set(outcomes.values())) == 2
        if not self.reading:
            self.reading, self._witness = good[0], f"{quoted(cell)} on line {line_of(cell)}"
        elif self.reading != good[0]:
            # Not a mere bad row: letting the first win would be a guess about all the others.
            raise self._unsettled(cell, line_of, f"this cell contradicts {self._witness}")
        return outcomes, False

    def _unsettled(self, cell: str, line_of: Callable[[str], int], why: str) -> FileFault:
        return FileFault(
            f"{place(line_of(cell), self.name, cell)}: there are two ways to read the column, and "
            f'{why}. Set "{self.key}" to "{self.choices[0]}" or "{self.choices[1]}".'
        )


def all_match(pattern: str, text: str) -> bool:
    """Whether every cell, each led by a NUL, is empty or matches."""
    return not re.search(rf"\0(?!{pattern}(?![^\0]))[^\0]", text, re.ASCII)


Column = Text | Typed
