"""Parameters as a person types them, for a new job or as an edit of a dead one."""

import functools
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from enlist.errors import InputError, suggest
from enlist.job import Job, read_body
from enlist.settings import Settings
from enlist.values import Plain, from_json, literal

if TYPE_CHECKING:
    from enlist.model.package import Package

Edit = Callable[[Job], dict[str, Any]]  # gives the parameters to send


def local_package(settings: Settings, name: str) -> "Package | None":
    """A producer or an operator need not have the definitions, nor the connections they name."""
    if not settings.definitions.is_dir():
        return None
    import enlist.tasks  # noqa: F401  # registers the kinds of task
    from enlist.model.catalog import load_catalog

    return load_catalog(settings.definitions, None, only=[name])[name].package


def _package_if_sound(settings: Settings, name: str) -> "Package | None":
    with suppress(InputError):
        return local_package(settings, name)
    return None


def read_assignments(pairs: Iterable[str], package: "Package | None" = None) -> dict[str, Any]:
    """Read `name=value`. Values stay text, for their types to read; lists and `json` are JSON."""
    values: dict[str, Any] = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not (name and equals) or name in values:
            raise InputError(f'Write each parameter once, as name=value; "{pair}" is not.')
        declared = package and package.parameters.get(name)
        kind = declared.type if declared else None
        values[name] = text
        if kind == "json" or (kind != "text" and (text == "null" or text.startswith(("[", "{")))):
            try:
                values[name] = from_json(text)
            except (ValueError, ArithmeticError, RecursionError) as error:
                if kind:
                    raise InputError(
                        f'"{name}" must be JSON, such as \'["a", 1]\': {error}'
                    ) from None
    return values


def edit_by_name(settings: Settings, pairs: Collection[str], removed: Collection[str]) -> Edit:
    """Set each `name=value`, remove some parameters, and keep the others."""
    read_assignments(pairs)  # a malformed pair is refused once, not for each letter
    find = functools.cache(functools.partial(_package_if_sound, settings))

    def edit(job: Job) -> dict[str, Any]:
        package = find(job.package)
        given = read_assignments(pairs, package)
        known = {*job.parameters, *(package.parameters if package else ())}
        if unknown := min(set(removed) - known, default=None):
            cure = suggest(unknown, known, "Replay it without --unset.")
            raise InputError(f'It has no parameter "{unknown}" to remove. {cure}')
        kept = {name: value for name, value in job.parameters.items() if name not in removed}
        if package:
            typed = package.read_parameters(kept | given)
            return kept | {name: typed[name] for name in given}
        # With no package, only the old value shows the type.
        for name, _, text in (pair.partition("=") for pair in pairs):
            if isinstance(old := kept.get(name), str):
                given[name] = text
            elif old is not None and given[name] == text:
                given[name] = literal(Plain(text))
        return kept | given

    return edit


def edit_as_json(settings: Settings, text: str) -> Edit:
    """Replace all the parameters."""

    def edit(job: Job) -> dict[str, Any]:
        try:
            parameters = read_body(text.encode())
        except ValueError as error:
            raise InputError(f"The parameters cannot be read: {error}.") from None
        if type(parameters) is not dict:
            raise InputError("The parameters must be a JSON object of names and values.")
        if package := _package_if_sound(settings, job.package):
            package.read_parameters(parameters)
        return parameters

    return edit
