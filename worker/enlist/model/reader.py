"""Turns one YAML file, or one marked function, into a `Package`, collecting every mistake."""

import hashlib
import inspect
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from enlist.errors import suggest
from enlist.model import functions
from enlist.model.fields import Model, as_list
from enlist.model.package import Consume, Declaration, Package, RetryPolicy, Schedule
from enlist.model.task import KINDS, Container, Source, Task
from enlist.model.yaml import MAX_FILE_BYTES, Malformed, read_yaml
from enlist.values import brief, to_json

M = TypeVar("M", bound=Model)

_LOADER_KEYS = ("name", "returns_bare")
_INNER: dict[Any, type[Model]] = {
    "retry": RetryPolicy,
    "schedule": Schedule,
    "consume": Consume,
    "parameters": Declaration,
    "variables": Declaration,
}
_EXPECTED = {
    "dict_type": "a mapping of keys and values",
    "model_type": "a mapping of keys and values",
    "list_type": "a list, each item starting with -",
    "string_type": "text; put it in quotes",
    "bool_parsing": "true or false",
    "bool_type": "true or false",
    "int_parsing": "a whole number",
    "too_short": "a list of at least one item",
}


class Broken(Container):
    """Stands in for a task that could not be read, so that its neighbours can be checked."""

    assigns: list[str] = []

    def writes(self) -> Iterable[str]:
        return self.assigns


def read_text(path: Path) -> str:
    """Raises `ValueError`, whose text continues a sentence about the file."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError("is larger than 1 MiB. Split it, or load its data from a file")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise ValueError("is not UTF-8 text. Save it as UTF-8") from None
    except OSError as error:
        raise ValueError(f"cannot be read: {error.strerror}") from None


def _keys(model: type[Model]) -> list[str]:
    names = [field.alias or name for name, field in model.model_fields.items()]
    return [name for name in names if model is not Package or name not in _LOADER_KEYS]


class Reader:
    def __init__(self, path: Path, mistakes: list[str]) -> None:
        self.path, self.mistakes = path, mistakes

    def complain(self, line: int, message: str) -> None:
        self.mistakes.append(f"{self.path}:{line}: {message}")

    def yaml_package(self) -> Package | None:
        found: list[tuple[int, str]] = []
        document = None
        try:
            document = read_yaml(read_text(self.path), found)
            if not isinstance(document, dict):
                raise Malformed(1, 'a package is a mapping with a list of "tasks".')
        except Malformed as error:
            found.append((error.line, error.message))
        except ValueError as error:
            found.append((1, f"the file {error}."))
        for line, message in found:
            self.complain(line, message)
        if not isinstance(document, dict):
            return None
        return self._package(self.path.stem, document, self._source(document))

    def function_package(self, function: Callable[..., Any]) -> Package | None:
        source = Source(str(self.path), inspect.unwrap(function).__code__.co_firstlineno)
        name, keys = function.__name__, dict(function.enlist_keys)  # type: ignore[attr-defined]
        declared: dict[str, Any] = {}
        try:
            for argument in functions.arguments(function):
                kind, is_nullable = functions.declared_type(argument.annotation)
                if not kind or argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD):
                    raise ValueError(
                        f'must annotate "{argument.name}" as int, Decimal, float, str, bool, date, '
                        "datetime, UUID, dict, or a list of one of these"
                    )
                default = (
                    {} if argument.default is argument.empty else {"default": argument.default}
                )
                declared[argument.name] = {"type": kind, **default}, is_nullable
        except ValueError as error:
            self.complain(source.line, f'package "{name}" {error}.')
            return None
        returns = keys.setdefault("returns", ["result"])
        keys["parameters"] = {name: keys for name, (keys, _) in declared.items()}
        call = {"python": f"{function.__module__}:{name}", "with": {n: f"${n}" for n in declared}}
        keys["tasks"] = [{"name": name[:64], **call, "into": returns}]
        keys.setdefault("description", inspect.getdoc(function))
        is_bare = "returns" not in function.enlist_keys  # type: ignore[attr-defined]
        if is_bare:
            keys["returns"] = keys["tasks"][0]["into"] = [
                "result_" if "result" in declared else "result"
            ]
        if package := self._package(name, keys, source):
            package.returns_bare = is_bare
            for parameter, declaration in package.parameters.items():
                declaration._is_nullable = declared[parameter][1]
        return package

    def _source(self, written: Any, line: int = 1) -> Source:
        return Source(
            str(self.path), getattr(written, "line", line), getattr(written, "lines", None)
        )

    def _package(self, name: str, written: dict[str, Any], source: Source) -> Package | None:
        values = self._with_tasks(written, source)
        for key in _LOADER_KEYS:
            if values.pop(key, None) is not None:
                why = f'"{key}" is not a key of a package, whose name is its file\'s. Remove it.'
                self.mistakes.append(f"{source.at(key)}: {why}")
        package = self._validate(Package, values, written, source, "")
        if package:
            package.name, package._source = name, source
        return package

    def _with_tasks(self, written: dict[str, Any], source: Source) -> dict[str, Any]:
        values = {key: value for key, value in written.items() if value is not None}
        for key in ("tasks", "on_error"):
            if isinstance(items := values.get(key), list):
                lines = getattr(items, "lines", {})
                values[key] = [
                    self._task(item, lines.get(n, source.line)) for n, item in enumerate(items)
                ]
                taken: dict[str, int] = {}
                for task, item in zip(values[key], items, strict=True):
                    if not task.name:
                        # Named by content: after an edit, an old checkpoint must not fit it.
                        base = f"{task.kind}_{hashlib.sha256(to_json(item)).hexdigest()[:6]}"
                        taken[base] = taken.get(base, 0) + 1
                        task.name = base if taken[base] == 1 else f"{base}_{taken[base]}"
        return values

    def _task(self, written: Any, line: int) -> Task:
        source = self._source(written, line)
        if not isinstance(written, dict):
            self.complain(line, 'a task is a mapping, such as "- name: ..." with "sql: ..." below.')
            return Broken.model_construct(tasks=[])
        values = self._with_tasks(written, source)
        name = written["name"] if isinstance(written.get("name"), str) else ""
        subject = f'task "{name}"' if name else "this task"
        kinds = [key for key in written if key in KINDS]
        if len(kinds) > 1 and "tasks" in kinds:
            kinds.remove("tasks")
        task = None
        if len(kinds) == 1:
            task = self._validate(KINDS[kinds[0]], values, written, source, f"{subject}: ")
        elif kinds:
            self.complain(
                line, f'{subject} has both "{kinds[0]}" and "{kinds[1]}". Make two tasks.'
            )
        else:
            near = [(key, suggest(key, KINDS)) for key in written if key not in _keys(Task)]
            key, cure = next((pair for pair in near if pair[1]), (None, None))
            what = f'has the unknown key "{key}"' if key else "does nothing"
            cure = cure or f"Give it one of these keys: {', '.join(sorted(KINDS))}."
            self.mistakes.append(f"{source.at(key)}: {subject} {what}. {cure}")
        if task is None:
            targets = [as_list(values.get(key)) for key in ("into", "rows", "count", "set")]
            assigns = [str(n) for names in targets if isinstance(names, list | dict) for n in names]
            task = Broken.model_construct(name=name, tasks=[], assigns=assigns)
        task._source = source
        return task

    def _validate(
        self, model: type[M], values: dict[str, Any], written: Any, source: Source, subject: str
    ) -> M | None:
        try:
            return model.model_validate(values)
        except ValidationError as invalid:
            errors = invalid.errors()
        for error in errors:
            line, inner = source.line, written
            for step in error["loc"]:
                line = getattr(inner, "lines", {}).get(step, line)
                inner = inner[step] if step in getattr(inner, "lines", {}) else None
            self.complain(line, subject + _explain(model, error, written))
        # Without the faulty keys the rest can still be checked, unless one of them is essential.
        for key, *below in [error["loc"] for error in errors if error["loc"]]:
            if key in ("parameters", "variables") and below and isinstance(values.get(key), dict):
                kept = {
                    n: d for n, d in values[key].items() if n != below[0] or "[key]" not in below
                }
                values[key] = kept | {below[0]: "json"} if below[0] in kept else kept
            else:
                values.pop(str(key), None)
        try:
            return model.model_validate(values)
        except ValidationError:
            return None


def _explain(model: type[Model], error: ErrorDetails, written: dict[str, Any]) -> str:
    path = [str(step) for step in error["loc"] if isinstance(step, str) and step != "[key]"]
    key, kind = ".".join(path[:-1] if "[key]" in error["loc"] else path), error["type"]
    if kind == "extra_forbidden":
        if len(path) > 1:
            annotation: Any = model.model_fields[path[0]].annotation
            model = _INNER.get(path[0], annotation)
        cure = suggest(path[-1], _keys(model), f"The keys here are: {', '.join(_keys(model))}.")
        return f"unknown key {brief(path[-1])}. {cure}"
    if kind == "missing":
        return f'"{key}" is {"empty" if key in written else "missing"}. Give it a value.'
    if kind == "value_error":
        text = str(error["ctx"]["error"])
        return (f'"{key}" {text}' if key else text) + ("" if text.endswith("?") else ".")
    if kind == "literal_error":
        choices = str(error["ctx"]["expected"]).replace("'", '"')
        cure = suggest(str(error["input"]), choices.split('"')[1::2])
        return f'"{key}" is {brief(error["input"])}, but must be {choices}. {cure}'.rstrip()
    if kind in _EXPECTED:
        return f'"{key}" must be {_EXPECTED[kind]}.'
    return f'"{key}": {error["msg"]}.'
