"""Python in the definitions folder: `@enlist.package`, and the modules that tasks name."""

import importlib
import inspect
import sys
import traceback
import types
import typing
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, overload

from enlist.values import PYTHON_TYPES

F = TypeVar("F", bound=Callable[..., Any])

_folders: list[Path] = []


@overload
def package(function: F, /) -> F: ...
@overload
def package(**keys: Any) -> Callable[[F], F]: ...
def package(function: Any = None, /, **keys: Any) -> Any:
    """Make a function in the definitions folder a package of one task.

    The keywords are package keys. Its arguments after `ctx` are the parameters.
    """

    def mark(function: F) -> F:
        function.enlist_keys = keys  # type: ignore[attr-defined]
        return function

    return mark(function) if function else mark


def use_folder(folder: Path) -> None:
    """Make the folder's modules importable, in place of those of any folder used before."""
    folder = folder.resolve()
    if _folders and _folders != [folder]:
        old = str(_folders.pop())
        for name, module in list(sys.modules.items()):
            found = getattr(module, "__dict__", {})  # an entry may be None, or no module
            places = [found.get("__file__"), *found.get("__path__", [])]
            if any(place and Path(place).is_relative_to(old) for place in places):
                del sys.modules[name]
        sys.path[:] = [entry for entry in sys.path if entry != old]
    if not _folders:
        _folders.append(folder)
        sys.path.append(str(folder))  # last, so that it can never hide a library from Enlist
    importlib.invalidate_caches()


def import_module(name: str, file: Path | None = None) -> types.ModuleType:
    """Raises `ValueError` with the cause, and the line in `file` if that is where it failed."""
    try:
        module = importlib.import_module(name)
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [
            frame.lineno for frame in frames if file and Path(frame.filename) == file.resolve()
        ]
        line = lines[-1] if lines else getattr(error, "lineno", 1)
        raise ValueError(f"cannot be imported: {type(error).__name__}: {error}", line) from None
    if file and Path(module.__file__ or "").resolve() != file.resolve():
        raise ValueError(f'has the name of the installed module "{name}". Rename the file', 1)
    return module


def marked_functions(module: types.ModuleType) -> Iterator[tuple[str, Callable[..., Any]]]:
    for name, value in vars(module).items():
        is_own = inspect.isfunction(value) and value.__module__ == module.__name__
        if is_own and hasattr(value, "enlist_keys") and name == value.__name__:
            yield name, value


def arguments(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """A task function's arguments after `ctx`, with their annotations resolved."""
    try:
        found = list(inspect.signature(function).parameters.values())
        scope = getattr(inspect.unwrap(function), "__globals__", {})
        # Not those of `ctx` or the result, which may name types imported only for a checker.
        written = {p.name: p.annotation for p in found[1:] if p.annotation is not p.empty}
        hints = typing.get_type_hints(types.SimpleNamespace(__annotations__=written), scope)
    except Exception as error:
        raise ValueError(f"has a signature that cannot be read: {error}") from None
    if not found:
        raise ValueError('must take "ctx" as its first argument')
    return [p.replace(annotation=hints.get(p.name, Any)) for p in found[1:]]


def declared_type(annotation: Any) -> tuple[str | None, bool]:
    """The listed type that an annotation means, if any, and whether it allows None."""
    origin, members = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        others = [member for member in members if member is not type(None)]
        return declared_type(others[0])[0] if len(others) == 1 else None, others != list(members)
    if origin is list and members and members[0] in PYTHON_TYPES:
        return f"{PYTHON_TYPES[members[0]]}[]", False
    if (origin or annotation) in (dict, list, Any):
        return "json", False
    return PYTHON_TYPES.get(annotation), False


def parameters(function: Callable[..., Any]) -> tuple[dict[str, Any], set[str]]:
    """A marked function's `parameters` key, and the names of those that may be None."""
    declared, nullable = {}, set()
    for argument in arguments(function):
        kind, is_nullable = declared_type(argument.annotation)
        if not kind or argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD):
            raise ValueError(
                f'must annotate "{argument.name}" as int, Decimal, float, str, bool, date, '
                "datetime, UUID, dict, or a list of one of these"
            )
        default = {} if argument.default is argument.empty else {"default": argument.default}
        declared[argument.name] = {"type": kind, **default}
        if is_nullable:
            nullable.add(argument.name)
    return declared, nullable
