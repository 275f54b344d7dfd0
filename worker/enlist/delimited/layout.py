"""Where a file's rows start, what parts their cells, and which column each cell fills."""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from enlist.delimited.columns import Column, Typed
from enlist.delimited.faults import FileFault, quoted
from enlist.delimited.options import LoadOptions
from enlist.delimited.source import split_lines
from enlist.delimited.table import Table
from enlist.errors import suggest

# A file of one column has no separator, so "1,5" is one cell. The unit separator stands for none.
DELIMITERS = "\x1f,;\t|"
HEADER_ROWS = 100
MAX_CELLS = 16_384


@dataclass(frozen=True)
class Layout:
    delimiter: str
    padded: bool  # A space follows each separator.
    skip: int  # Lines above the first row of data.
    width: int
    columns: dict[int, Column]
    unnamed: list[int]  # Cells under an empty header, which must be empty too.

    @property
    def copy_delimiter(self) -> str:
        # An unusual separator might also occur in a rewritten number or date.
        return self.delimiter if self.delimiter in DELIMITERS else ","


class Candidate(NamedTuple):
    cells: list[str]
    delimiter: str
    end: int


def find_layout(head: str, table: Table, options: LoadOptions) -> Layout:
    """Read the layout from the start of the file."""
    rows = list(_candidates(head, options.delimiter or DELIMITERS))
    unnamed: list[int] = []
    if isinstance(options.columns, Sequence):
        targets = [name and _field(name, table) for name in options.columns]
        header = _first_row(rows, targets, options)
    else:
        header, targets, unnamed = _match_header(rows, table, options.columns or {})
    for name, field in table.fields.items():
        if targets.count(name) > 1:
            raise FileFault(f'two columns of the file fill {quoted(name)}. Use "columns".')
        if field.required and name not in targets:
            raise FileFault(f"the file lacks {quoted(name)}, which is NOT NULL and has no default.")
    columns = {
        at: table.fields[name].column(options, header.delimiter)
        for at, name in enumerate(targets)
        if name
    }
    if not columns:
        raise FileFault('"columns" leaves nothing to load.')
    for row in rows:
        if row.delimiter == header.delimiter and _is_data_above(row, header, columns):
            raise FileFault(
                f"line {row.end}: a row of data stands above the header. Move or remove it."
            )
    padded = len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:])
    return Layout(header.delimiter, padded, header.end, len(targets), columns, unnamed)


def _candidates(head: str, delimiters: str) -> Iterator[Candidate]:
    lines = split_lines(head)
    for delimiter in delimiters:
        reader = csv.reader(lines, delimiter=delimiter)
        for cells in islice((row for row in reader if "".join(row).strip()), HEADER_ROWS):
            if len(cells) <= MAX_CELLS:
                yield Candidate(cells, delimiter, reader.line_num)


def _key(name: str) -> str:
    return re.sub(r'[\s_"-]', "", unicodedata.normalize("NFKC", name[:500]).casefold())


def _field(name: str, table: Table) -> str:
    alike = [field for field in table.fields if _key(field) == _key(name)]
    if name in table.fields or len(alike) == 1:
        return name if name in table.fields else alike[0]
    nearest = suggest(name, table.fields, f"It has {', '.join(table.fields)}.")
    raise FileFault(
        f"table {quoted(table.name)} has no column {quoted(name)}. {nearest} "
        'Use "columns" to rename or skip a column of the file.'
    )


def _match_header(
    rows: list[Candidate], table: Table, columns: dict[str, str | None]
) -> tuple[Candidate, list[str | None], list[int]]:
    """The header, the column that each of its cells fills, and which cells have no name."""
    renamed = {_key(name): to and _field(to, table) for name, to in columns.items()}
    header = _header(rows, set(map(_key, table.fields)) | set(renamed), table)
    keys = list(map(_key, header.cells))
    targets = [
        renamed.get(key) if key in renamed or not key else _field(cell, table)
        for key, cell in zip(keys, header.cells, strict=True)
    ]
    for name, to in columns.items():
        if to and _key(name) not in keys:
            raise FileFault(f'"columns" names {quoted(name)}, which the header lacks.')
    return header, targets, [at for at, key in enumerate(keys) if not key and key not in renamed]


def _header(rows: list[Candidate], known: set[str], table: Table) -> Candidate:
    """The row that names the most columns. Titles above it may name a few by chance."""

    def rank(row: Candidate) -> tuple[int, int, int]:
        keys = set(map(_key, row.cells)) - {""}
        return len(keys & known), len(keys), -row.end

    if not rows:
        raise FileFault("the file is empty: it has no header.")
    if not rank(best := max(rows, key=rank))[0]:
        raise FileFault(
            f"none of the first {HEADER_ROWS} rows names a column of {quoted(table.name)}; the "
            f'first starts {quoted(rows[0].cells[0])}. Set "columns", "delimiter" or "encoding".'
        )
    return best


def _first_row(rows: list[Candidate], names: list[str | None], options: LoadOptions) -> Candidate:
    """With a list of columns, a file needs no header. Without one, no line is skipped."""
    keys = {at: _key(name) for at, name in enumerate(names) if name}
    for row in rows:
        found = list(map(_key, row.cells))
        if keys and set(keys.values()) <= set(found):
            if len(found) != len(names) or any(found[at] != key for at, key in keys.items()):
                raise FileFault(f'line {row.end}: the header differs from the list in "columns".')
            return row
    fitting = [row for row in rows if len(row.cells) == len(names)]
    if options.delimiter or not rows or len(names) == 1:
        return Candidate([], options.delimiter or DELIMITERS[0], 0)
    counts = Counter(row.delimiter for row in fitting)
    best = [delimiter for delimiter, count in counts.items() if count == max(counts.values())]
    if len(best) != 1:
        raise FileFault(
            f'no one separator gives {len(names)} cells a row. Mend "columns" or set "delimiter".'
        )
    return next(row for row in fitting if row.delimiter == best[0])._replace(end=0)


def _is_data_above(row: Candidate, header: Candidate, columns: dict[int, Column]) -> bool:
    """As when a sheet was sorted with its header. Skipped as a title, the row would be lost."""
    width, filled = len(header.cells), sum(map(bool, row.cells))
    if row.end >= header.end or len(row.cells) != width or 2 * filled <= width:
        return False
    readable = [
        any(isinstance(column.parse(cell, reading), str) for reading in column.choices)
        for at, column in columns.items()
        if isinstance(column, Typed) and (cell := row.cells[at].strip())
    ]
    # With only text to go by, a title is a row that is not full, or that stands apart.
    return all(readable) if readable else filled == width > 1 and row.end == header.end - 1
