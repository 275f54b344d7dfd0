"""Puts pydantic's errors into the words of someone who is writing a package."""

import typing
from typing import Any

from pydantic_core import ErrorDetails

from enlist.errors import suggest
from enlist.model.fields import Model
from enlist.values import brief

_EXPECTED = {
    "dict_type": "a mapping of keys and values",
    "model_type": "a mapping of keys and values",
    "list_type": "a list, each item starting with -",
    "string_type": "text; put it in quotes",
    "bool_parsing": "true or false",
    "bool_type": "true or false",
    "int_parsing": "a whole number",
    "int_type": "a whole number",
    "too_short": "a list of at least one item",
}


def keys_of(model: type[Model]) -> list[str]:
    return [field.alias or name for name, field in model.model_fields.items() if not field.exclude]


def unknown_key(key: str, known: list[str]) -> str:
    cure = suggest(key, known, f"The keys here are: {', '.join(known)}.")
    return f"unknown key {brief(key)}. {cure}"


def explain(model: type[Model], error: ErrorDetails) -> str:
    steps, kind = error["loc"], error["type"]
    if kind == "value_error" and steps[-1:] == ("[key]",):
        steps = steps[:-2]
    # A union adds the name of the member that failed, such as "list[any]".
    path = [s for s in steps if isinstance(s, str) and s != "str" and "[" not in s]
    key = ".".join(path)
    if kind == "extra_forbidden":
        fields = {field.alias or name: field for name, field in model.model_fields.items()}
        inner = _model_in(fields[str(steps[0])].annotation) or model
        return unknown_key(str(steps[-1]), keys_of(inner))
    if kind == "missing":
        return f'"{key}" is missing. Add it.'
    if kind == "value_error":
        text = str(error["ctx"]["error"])
        return (f'"{key}" {text}' if key else text) + ("" if text.endswith("?") else ".")
    if kind == "literal_error":
        choices = str(error["ctx"]["expected"]).replace("'", '"')
        cure = suggest(str(error["input"]), choices.split('"')[1::2])
        return f'"{key}" is {brief(error["input"])}, but must be {choices}. {cure}'.rstrip()
    if kind in _EXPECTED:
        return f'"{key}" must be {_EXPECTED[kind]}.'
    return f'"{key}" {error["msg"].replace("Input should", "must")}.'


def _model_in(annotation: Any) -> type[Model] | None:
    if isinstance(annotation, type) and issubclass(annotation, Model):
        return annotation
    return next(filter(None, map(_model_in, typing.get_args(annotation))), None)
