"""A file, plain or gzipped, as blocks of text and then as rows."""

import csv
import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain, islice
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
    """Parsed rows. Row i spans lines[bounds[i]:bounds[i + 1]], and lines[0] is `first_line`."""

    cells: list[list[str]]
    bounds: list[int]
    lines: list[str]
    first_line: int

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
        rows = Rows([], [0], lines, self.line)
        cells, bounds, count = rows.cells, rows.bounds, len(lines)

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
            if '"' not in text:
                cells += islice(reader, count)
                bounds += range(1, count + 1)
            while bounds[-1] < count:
                cells.append(next(reader))
                bounds.append(reader.line_num)
        except csv.Error as error:
            raise FileFault(
                f"line {rows.line(-1)}: a quoted cell is not closed, or has text after its closing "
                'quote. Inside quotes, write a quote as "".'
            ) from error
        self.line = rows.line(-1)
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
