"""Turns one YAML file, or one marked function, into a `Package`, collecting every mistake.

After a mistake it reads on with what was most likely meant, or without the faulty key, so that
the rest is checked too and nothing is blamed for another line's fault.
"""

import hashlib
import inspect
import re
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from enlist.errors import nearest
from enlist.model import functions
from enlist.model.fields import Model
from enlist.model.package import Package
from enlist.model.task import KINDS, Container, Source, Task
from enlist.model.wording import explain, keys_of, unknown_key
from enlist.model.yaml import MAX_FILE_BYTES, Malformed, Mapping, read_yaml
from enlist.values import to_json

M = TypeVar("M", Package, Task)

_MAY_BE_EMPTY = {"description", "parameters", "variables", "returns", "on_error", "with"}
_MAKE_VARIABLES = {"parameters", "variables", "into", "rows", "count", "set", "as"}


class Broken(Container):
    """Stands in for a task of no readable kind, so that what is in and around it is checked."""

    tasks: list[Task] = []


def read_text(path: Path) -> str:
    """Raises `ValueError`, whose text continues a sentence about the file."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError("is larger than 1 MiB. Split it, or load its data from a file")
        if not path.is_file():
            raise ValueError("is not an ordinary file")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise ValueError("is not UTF-8 text. Save it as UTF-8") from None
    except OSError as error:
        raise ValueError(f"cannot be read: {error.strerror}") from None


class Reader:
    def __init__(self, path: Path, mistakes: list[str]) -> None:
        self.path, self.mistakes = path, mistakes
        self.misread: set[int] = set()  # lines that YAML does not read as they were meant
        self.doubtful: set[str] = set()

    def complain(self, line: int, message: str) -> None:
        self.mistakes.append(f"{self.path}:{line}: {message}")

    def yaml_package(self) -> Package | None:
        found: list[tuple[int, str]] = []
        document = None
        try:
            document = read_yaml(read_text(self.path), found)
            if not isinstance(document, Mapping):
                raise Malformed(1, 'a package is a mapping with a list of "tasks".')
        except Malformed as error:
            found.append((error.line, error.message))
        except ValueError as error:
            found.append((1, f"the file {error}."))
        for line, message in found:
            self.complain(line, message)
            self.misread.add(line)
        return self._package(self.path.stem, document) if isinstance(document, Mapping) else None

    def function_package(self, function: Callable[..., Any]) -> Package | None:
        name, line = function.__name__, inspect.unwrap(function).__code__.co_firstlineno
        try:
            declared, nullable = functions.parameters(function)
        except ValueError as error:
            self.complain(line, f'package "{name}" {error}.')
            return None
        given: dict[str, Any] = function.enlist_keys  # type: ignore[attr-defined]
        keys = {key: value for key, value in given.items() if value is not None}
        is_bare = "returns" not in keys
        returns = keys.setdefault("returns", ["result_" if "result" in declared else "result"])
        call = {"python": f"{function.__module__}:{name}", "with": {n: f"${n}" for n in declared}}
        keys.setdefault("description", inspect.getdoc(function))
        keys |= {"parameters": declared, "tasks": [{"name": name[:64], **call, "into": returns}]}
        if package := self._package(name, keys, line):
            package.returns_bare = is_bare
            for parameter in nullable & package.parameters.keys():
                package.parameters[parameter]._is_nullable = True
        return package

    def _package(self, name: str, written: dict[str, Any], line: int = 1) -> Package | None:
        written = _copy(written, line)
        if "name" in written:
            why = 'a package has no "name": its name is its file\'s. Remove that key.'
            self.complain(written.lines["name"], why)
            del written["name"]
        if package := self._build(Package, written, ""):
            package.name = name
            package._source = package.source._replace(doubtful=frozenset(self.doubtful))
        return package

    def _tasks(self, items: list[Any], line: int) -> list[Task]:
        lines = getattr(items, "lines", {})
        tasks = [self._task(item, lines.get(n, line)) for n, item in enumerate(items)]
        taken: Counter[str] = Counter()
        for task, item in zip(tasks, items, strict=True):
            if not task.name:
                # Named by content: after an edit, an old checkpoint must not fit it.
                base = f"{task.kind}_{hashlib.sha256(to_json(item)).hexdigest()[:6]}"
                taken[base] += 1
                task.name = base if taken[base] == 1 else f"{base}_{taken[base]}"
        return tasks

    def _task(self, written: Any, line: int) -> Task:
        if not isinstance(written, dict):
            self.complain(line, 'a task is a mapping, such as "- name: ..." with "sql: ..." below.')
            return Broken()
        written = _copy(written, line)
        name = str(written["name"]) if isinstance(written.get("name"), str) else ""
        subject = f'task "{name}"' if name else "this task"
        kinds = _kinds(written)
        if not kinds:
            cure = f"Give it one of these keys: {', '.join(sorted(KINDS))}."
            self.complain(written.line, f"{subject} does nothing. {cure}")
        elif len(kinds) > 1:
            why = f'{subject} has both "{kinds[0]}" and "{kinds[1]}". Make two tasks.'
            self.complain(written.lines[kinds[1]], why)
        task = self._build(KINDS[kinds[0]], written, f"{subject}: ") if len(kinds) == 1 else None
        if task is None:
            self.doubtful.update(["item"] if "tasks" in written else [])
            for key in written.keys() - keys_of(Broken):
                self._drop(written, key)
            task = self._build(Broken, written, f"{subject}: ") or Broken()
        task.name = name  # even a faulty one, which edges may use
        return task

    def _build(self, model: type[M], values: Mapping, subject: str) -> M | None:
        """Mends `values` as it goes. None if a key that the model needs is faulty."""
        faulty = self._check_keys(model, values, subject)
        for key in ("tasks", "on_error"):
            if isinstance(items := values.get(key), list) and not any(map(_is_read, items)):
                values[key] = self._tasks(items, values.lines[key])
        told: set[tuple[int, Any]] = set()
        while True:
            try:
                built = model.model_validate(values)
            except ValidationError as invalid:
                errors = invalid.errors()
            else:
                faulty |= {key for key in values if self._is_misread(values, key)}
                built._source = Source(str(self.path), values.line, values.lines, frozenset(faulty))
                return built
            for error in errors:
                key, line = str(next(iter(error["loc"]), "")), _line(values, error["loc"])
                # Each member of a union has its own complaint about one value.
                is_distinct = error["type"] in ("extra_forbidden", "missing", "value_error")
                if key not in faulty and (is_distinct or (line, key) not in told):
                    self.complain(line, subject + explain(model, error))
                told.add((line, key))
            keys = {str(error["loc"][0]) for error in errors if error["loc"]}
            if not keys & values.keys():
                return None
            for key in keys & values.keys():
                self._drop(values, key)
            faulty |= keys

    def _check_keys(self, model: type[Model], values: Mapping, subject: str) -> set[str]:
        """Corrects misspelt keys and drops empty ones. Returns those that could not be saved."""
        known, faulty = keys_of(model), set()
        for key in list(values):
            line = values.lines[key]
            if key not in known:
                self.complain(line, subject + unknown_key(key, known))
                value = values.pop(key)
                if (meant := nearest(key, known)) and meant not in values:
                    # It is only a guess, so a value that does not fit there is no new mistake.
                    values[meant], values.lines[meant] = value, line
                    faulty.add(meant)
                else:
                    self._doubt(value)
            elif values[key] is None:
                del values[key]
                if key not in _MAY_BE_EMPTY:
                    self.complain(line, f'{subject}"{key}" is empty. Give it a value.')
                    faulty.add(key)
        return faulty

    def _is_misread(self, owner: Any, key: str | int) -> bool:
        if not self.misread or owner.lines[key] in self.misread:
            return bool(self.misread)
        return any(self._is_misread(owner[key], k) for k in getattr(owner[key], "lines", ()))

    def _drop(self, values: Mapping, key: str) -> None:
        value = values.pop(key)
        if key in _MAKE_VARIABLES or key not in KINDS.keys() | keys_of(Broken):
            self._doubt(value)

    def _doubt(self, value: Any) -> None:
        """Take the words of an unreadable value as variables that may exist."""
        if isinstance(value, dict | list):
            for item in [*value, *value.values()] if isinstance(value, dict) else value:
                self._doubt(item)
        elif isinstance(value, str):
            self.doubtful.update(re.findall(r"\w+", value))


def _is_read(item: Any) -> bool:
    return isinstance(item, Task)


def _copy(written: dict[str, Any], line: int) -> Mapping:
    """An alias may share the original, and a function's keywords have no lines of their own."""
    copy = Mapping(written)
    copy.line = getattr(written, "line", line)
    copy.lines = dict.fromkeys(written, copy.line) | getattr(written, "lines", {})
    return copy


def _kinds(written: Mapping) -> list[str]:
    """The keys that say what a task does; failing those, the one that was most likely meant."""
    if kinds := [key for key in written if key in KINDS and key != "tasks"]:
        return kinds
    known = [*KINDS, *keys_of(Broken), *_MAKE_VARIABLES, "with"]
    meant = [key if key in known else nearest(key, known) for key in written]
    return sorted((key for key in meant if key in KINDS), key="tasks".__eq__)[:1]


def _line(written: Any, steps: Iterable[str | int]) -> int:
    line: int = written.line
    for step in steps:
        if step in getattr(written, "lines", ()):
            line = written.lines[step]
            written = written.get(step) if isinstance(step, str) else None
    return line
