"""A file, plain or gzipped, as blocks of text and then as rows."""

import csv
import gzip
import io
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import accumulate, chain
from pathlib import Path

from anyio.from_thread import check_cancelled

from enlist.delimited.faults import FileFault

# In characters. A block is small enough for one C call on it to hold the GIL for a millisecond,
# and to fit the socket's buffer, so that the server works on it while the next is prepared.
BLOCK = 2**16
MAX_ROW = 2**20
MAX_ROW_LINES = 2**16
WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # how .xlsx or .ods, and .xls, start


@dataclass
class Rows:
    """Row i has cells[starts[i]:starts[i + 1]], and spans lines[bounds[i]:bounds[i + 1]].

    The cells are in one list, since a list for each row would keep the garbage collector busy.
    """

    cells: list[str]
    starts: list[int]
    lines: list[str]
    bounds: Sequence[int]
    first_line: int

    def cells_of(self, row: int) -> list[str]:
        return self.cells[self.starts[row] : self.starts[row + 1]]

    def line(self, row: int) -> int:
        return self.first_line + self.bounds[row]

    def record(self, row: int) -> str:
        return "".join(self.lines[self.bounds[row] : self.bounds[row + 1]]).rstrip("\r\n")


class Source:
    """One pass over a file, in a worker thread. `line` is the first line not yet dealt with."""

    def __init__(self, path: Path, encoding: str) -> None:
        self.line = 1
        self._encoding, self._mark = encoding, "\ufeff"
        # The limit is the whole process's, so it is never lowered.
        csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW))
        with self._explained(), ExitStack() as files:
            raw = files.enter_context(path.open("rb"))
            if (start := raw.peek(4)).startswith(WORKBOOKS):
                raise FileFault("this is a workbook or a zip file. Save the sheet as CSV.")
            stream = gzip.GzipFile(fileobj=raw) if start.startswith(b"\x1f\x8b") else raw
            self._text = files.enter_context(io.TextIOWrapper(stream, encoding, newline=""))
            self.position: Callable[[], int] = raw.tell
            self.close = files.pop_all().close

    def read(self, size: int = BLOCK) -> str:
        """Whole lines: one more than fit in `size`, or nothing at the end of the file."""
        check_cancelled()
        with self._explained():
            text = self._text.read(size) + self._text.readline(MAX_ROW + 1)
        text, self._mark = text.removeprefix(self._mark), ""
        if len(text) > MAX_ROW:
            lines = split_lines(text)
            if len(lines[-1]) > MAX_ROW:
                raise _too_long(self.line + (len(lines) - 1))
        return text

    def parse(self, text: str, delimiter: str, padded: bool) -> Rows:
        """The rows that start in `text`, reading on if it ends inside quotes."""
        lines = split_lines(text)
        if padded or '"' in text:
            rows = self._parse_quoted(lines, delimiter, padded)
        else:  # much quicker than the csv module
            cells = delimiter.join([line.rstrip("\r\n") for line in lines]).split(delimiter)
            starts = [0, *accumulate([line.count(delimiter) + 1 for line in lines])]
            rows = Rows(cells, starts, lines, range(len(starts)), self.line)
        self.line = rows.line(-1)
        return rows

    def _parse_quoted(self, lines: list[str], delimiter: str, padded: bool) -> Rows:
        cells: list[str] = []
        starts, bounds, count = [0], [0], len(lines)
        rows = Rows(cells, starts, lines, bounds, self.line)

        def rest_of_row() -> Iterator[str]:
            self.line = rows.line(-1)
            size = sum(map(len, lines[bounds[-1] :]))
            while line := self.read(0):
                size += len(line)
                if size > MAX_ROW or len(lines) - bounds[-1] >= MAX_ROW_LINES:
                    raise _too_long(self.line)
                lines.append(line)
                yield line

        reader = csv.reader(
            chain(lines, rest_of_row()), delimiter=delimiter, skipinitialspace=padded, strict=True
        )
        try:
            while bounds[-1] < count:
                cells += next(reader)
                starts.append(len(cells))
                bounds.append(reader.line_num)
        except csv.Error as error:
            raise FileFault(
                f"line {rows.line(-1)}: a quoted cell is not closed, or has text after its closing "
                'quote. Inside quotes, write a quote as "".'
            ) from error
        return rows

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError as error:
            raise FileFault(
                f'the file is not {self._encoding} text. Set "encoding" to the one that it was '
                "saved in, such as cp1252 or utf-16."
            ) from error
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise FileFault(f"the gzip data is damaged or cut short ({error}).") from error
        except OSError as error:
            raise FileFault(f"the file cannot be read ({error.strerror}).") from error


def split_lines(text: str) -> list[str]:
    # str.splitlines would also break at form feeds and other characters that cells may hold.
    return io.StringIO(text, newline="").readlines()


def _too_long(line: int) -> FileFault:
    return FileFault(
        f"line {line}: the row is longer than the limit of {MAX_ROW:,} characters "
        f"or {MAX_ROW_LINES:,} lines. Look for a quote that is never closed."
    )
