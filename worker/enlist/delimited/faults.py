"""What is wrong with a file, in words that are safe to print."""

from typing import NamedTuple

from enlist.errors import TaskError


class FileFault(TaskError):
    """The load cannot go on. The loader adds the file's name."""


class BadRow(NamedTuple):
    """Its fields are the columns of the rejects table."""

    line: int
    column_name: str | None
    value: str | None
    reason: str
    record: str

    def __str__(self) -> str:
        return f"{place(self.line, self.column_name, self.value)}: {printable(self.reason, 500)}"


def place(line: int, column: str | None, value: str | None) -> str:
    cell = "" if column is None else f", column {quoted(column)}, value {quoted(value or '')}"
    return f"line {line}{cell}"


def quoted(text: str) -> str:
    return f'"{printable(text, 80)}"'


def printable(text: str, limit: int) -> str:
    shown = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text[:limit])
    return shown + "..." * (len(text) > limit)
