"""The keys that say how a file is read. A `ValueError` here continues a sentence about the key."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, NonNegativeInt, model_validator

from enlist.model.fields import Model

_NAME = r'(?:[^\W\d][\w$]*|"(?:[^"\0]|"")+")'


def _table(name: str) -> str:
    if not re.fullmatch(rf"{_NAME}(?:\.{_NAME})?", name):
        raise ValueError('must be a fixed name as in SQL, such as shop.sales or shop."Big Sales"')
    return name


def _columns(columns: Any) -> Any:
    names = list(columns.values()) if isinstance(columns, dict) else columns
    if not isinstance(names, list) or not all(isinstance(name, str | None) for name in names):
        raise ValueError("must be a list of the table's columns, or map headers to them")
    filled = list(filter(None, names))
    if len(set(filled)) < len(filled) or not (filled or isinstance(columns, dict)):
        raise ValueError("must name at least one column, and none twice")
    return columns


def _delimiter(text: str) -> str:
    text = text.replace("\\t", "\t")  # YAML reads the escape only inside double quotes
    if len(text) != 1 or text in '"\r\n\0':
        raise ValueError('must be one character, such as ";" or "\\t" for a tab')
    return text


def _encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("names no text encoding. Try utf-8, cp1252 or utf-16") from None
    return name


TableName = Annotated[str, AfterValidator(_table)]


class LoadOptions(Model):
    columns: Annotated[
        list[str | None] | dict[str, str | None] | None, BeforeValidator(_columns)
    ] = None
    """The table's columns in the file's order, or by the file's headers. null skips one."""
    delimiter: Annotated[str, AfterValidator(_delimiter)] | None = None
    encoding: Annotated[str, AfterValidator(_encoding)] = "utf-8"
    date_order: Literal["dmy", "mdy"] | None = None
    decimal: Literal[".", ","] | None = None
    rejects: TableName | None = None
    """A table for bad rows, created if it is missing."""
    max_rejects: NonNegativeInt = 1000

    @model_validator(mode="after")
    def _has_a_place_for_rejects(self) -> Self:
        if self.max_rejects and "max_rejects" in self.model_fields_set and not self.rejects:
            raise ValueError('"max_rejects" needs "rejects". Name a table for the bad rows')
        return self
