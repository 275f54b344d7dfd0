"""Blocks of a file, turned into CSV that COPY reads in only one way. Runs in a worker thread."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from enlist.delimited.columns import Cells, Typed
from enlist.delimited.faults import BadRow
from enlist.delimited.layout import Layout
from enlist.delimited.source import Rows, Source


@dataclass
class Batch:
    """Row `kept[i]` of `rows` became `records[i]`. A clean block is one record, without `rows`."""

    records: list[str]
    rows: Rows | None = None
    kept: Sequence[int] = ()
    bad: Sequence[BadRow] = ()


class Batches:
    """One pass over the rows of a file."""

    def __init__(self, open_source: Callable[[], Source], layout: Layout) -> None:
        self._open_source, self._layout = open_source, layout
        self._delimiter = layout.copy_delimiter
        self.source = self._open()
        self._ahead: Source | None = None
        self._latest_clean = "", 0

    def close(self) -> None:
        self.source.close()
        if self._ahead:
            self._ahead.close()

    def next_batch(self) -> Batch | None:
        if not (text := self.source.read()):
            return None
        if not self._is_clean(text):
            return self._convert(text)
        self._latest_clean = text, self.source.line
        self.source.line += text.count("\n")
        return Batch([text.replace("\r", "")[:-1]])

    def parse_again(self) -> Batch:
        """Take the clean block that was just read apart after all."""
        text, self.source.line = self._latest_clean
        return self._convert(text)

    def _open(self) -> Source:
        source = self._open_source()
        for _ in range(self._layout.skip):
            source.read(0)
        source.line += self._layout.skip
        return source

    def _is_clean(self, text: str) -> bool:
        layout, delimiter = self._layout, re.escape(self._delimiter)
        if (
            layout.padded
            or layout.delimiter != self._delimiter
            or len(layout.columns) < layout.width
        ):
            return False
        # Before PostgreSQL 18, a line of \. ends the data, and the rest is dropped in silence.
        if layout.width == 1 and "\\." in text:
            return False
        cells = delimiter.join(column.clean(delimiter) for column in layout.columns.values())
        row = rf'(?![ \t"{delimiter}]*+[\r\n]){cells}\r?\n'
        return bool(re.fullmatch(f"(?>{row})*", text, re.ASCII))

    def _convert(self, text: str) -> Batch:
        layout = self._layout
        rows = self.source.parse(text, layout.delimiter, layout.padded)
        kept, cells, bad = self._sift(rows)
        values = []
        for at, column in layout.columns.items() if kept else ():
            if isinstance(column, Typed):
                line_of = partial(_line_of, rows, kept, cells[at])
                converted, reasons = column.convert(cells[at], line_of, self._look_ahead)
            else:
                converted, reasons = column.convert(cells[at], self._delimiter)
            values.append(converted)
            for row, cell in zip(kept, cells[at], strict=True) if reasons else ():
                if cell in reasons and row not in bad:
                    bad[row] = bad_row(rows, row, reasons[cell], column.name, cell)
        records = list(map(self._delimiter.join, zip(*values, strict=True)))
        if bad:
            records = [record for row, record in zip(kept, records, strict=True) if row not in bad]
            kept = [row for row in kept if row not in bad]
        return Batch(records, rows, kept, [bad[row] for row in sorted(bad)])

    def _sift(self, rows: Rows) -> tuple[Sequence[int], list[Cells], dict[int, BadRow]]:
        """Drop empty rows, set misshapen ones aside, and give the others' cells by column."""
        layout, width, count = self._layout, self._layout.width, len(rows.starts) - 1
        is_regular = rows.starts == list(range(0, count * width + 1, width))
        if is_regular and "\0" not in "".join(rows.lines):
            cells: list[Cells] = [rows.cells[at::width] for at in range(width)]
            # If one column has no gaps, no row is empty.
            if any(all(map(str.strip, column)) for column in cells) and not any(
                any(cells[at]) for at in layout.unnamed
            ):
                return range(count), cells, {}
        kept, bad = [], {}
        for index, row in enumerate(map(rows.cells_of, range(count))):
            if not (text := "".join(row).strip(" \t")):
                continue
            if len(row) != width:
                reason = f"the row has {len(row)} cell{'s' * (len(row) > 1)}, not {width}"
                cure = ": put quotes around a cell that holds the separator"
                bad[index] = bad_row(rows, index, reason + cure * (len(row) > width))
            elif layout.unnamed and (stray := [at for at in layout.unnamed if row[at].strip()]):
                reason = f'cell {stray[0] + 1} has no header: name it, or set columns: {{"": null}}'
                bad[index] = bad_row(rows, index, reason)
            elif "\0" in text and (nul := [at for at in layout.columns if "\0" in row[at]]):
                reason = "holds a NUL character, which PostgreSQL cannot store"
                bad[index] = bad_row(rows, index, reason, layout.columns[nul[0]].name, row[nul[0]])
            else:
                kept.append(index)
        return kept, list(zip(*map(rows.cells_of, kept), strict=True)), bad

    def _look_ahead(self, needed: Typed) -> None:
        """Go on with a second pass, which serves all columns, until this one is decided."""
        layout = self._layout
        self._ahead = self._ahead or self._open()
        while not needed.reading and (text := self._ahead.read()):
            rows = self._ahead.parse(text, layout.delimiter, layout.padded)
            kept, cells, _ = self._sift(rows)
            for at, column in layout.columns.items():
                if kept and isinstance(column, Typed) and not column.reading:
                    column.observe(cells[at], partial(_line_of, rows, kept, cells[at]))


def _line_of(rows: Rows, kept: Sequence[int], cells: Cells, cell: str) -> int:
    return rows.line(kept[cells.index(cell)])


def bad_row(
    rows: Rows, row: int, reason: str, column: str | None = None, value: str | None = None
) -> BadRow:
    return BadRow(rows.line(row), column, value, reason, rows.record(row))
