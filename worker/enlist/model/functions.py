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

_folder: Path | None = None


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
    global _folder
    folder = folder.resolve()
    if folder != _folder:
        if _folder:
            _forget(_folder)
        _folder = folder
        sys.path.append(str(folder))  # last, so that it can never hide a library from Enlist
    importlib.invalidate_caches()


def _is_in(module: object, folder: Path | None) -> bool:
    found = getattr(module, "__dict__", {})  # an entry of sys.modules may be None, or no module
    places = [found.get("__file__"), *found.get("__path__", [])]
    return any(place and Path(place).parent == folder for place in places)


def _forget(folder: Path) -> None:
    # By their first names: a subfolder's path cannot be read once its parent is gone.
    loaded = sys.modules.copy()
    own = {name for name in loaded if "." not in name and _is_in(loaded[name], folder)}
    for name in loaded:
        if name.partition(".")[0] in own:
            del sys.modules[name]
    sys.path[:] = [entry for entry in sys.path if entry != str(folder)]


def import_module(name: str, file: Path | None = None) -> types.ModuleType:
    """Raises `ValueError` with the cause, and the line in `file` if that is where it failed."""
    try:
        module = importlib.import_module(name)
    except (Exception, SystemExit) as error:
        first = name.partition(".")[0]
        is_foreign = first in sys.modules and not _is_in(sys.modules[first], _folder)
        if file and is_foreign and first != name:
            why = f'is in a folder named like the installed module "{first}". Rename the folder'
            raise ValueError(why, 1) from None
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
