"""The keys of `load`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from enlist.errors import TaskError


@dataclass(frozen=True)
class LoadOptions:
    # The table's columns in the file's order, or by the file's header names. None skips one.
    columns: Sequence[str | None] | Mapping[str, str | None] | None = None
    delimiter: str | None = None
    encoding: str = "utf-8"
    date_order: Literal["dmy", "mdy"] | None = None
    decimal: Literal[".", ","] | None = None
    rejects: str | None = None
    max_rejects: int = 1000

    def __post_init__(self) -> None:
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n\0'):
            raise TaskError('"delimiter" must be one character, such as ";" or "\\t" for a tab.')
        if self.date_order not in (None, "dmy", "mdy"):
            raise TaskError('"date_order" must be "dmy" or "mdy".')
        if self.decimal not in (None, ".", ","):
            raise TaskError('"decimal" must be "." or ",".')
