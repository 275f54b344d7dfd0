"""What the commands share: options, `name=value` arguments, the event loop, and output."""

import functools
from collections.abc import Callable, Coroutine, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from enlist.errors import InputError

if TYPE_CHECKING:
    from enlist.model.package import Package

T = TypeVar("T")

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")

_SETTINGS = {
    "definitions": "The folder of packages.",
    "database_url": "The home database.",
    "broker_url": "RabbitMQ.",
}


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Add the flags that override settings, and pass the command its `settings` first."""

    @functools.wraps(command)
    def wrapper(**options: Any) -> None:
        from dataclasses import fields

        from enlist.settings import Settings, load_settings

        given = {f.name: options.pop(f.name) for f in fields(Settings) if f.name in options}
        command(load_settings(**given), **options)

    for key, text in _SETTINGS.items():
        metavar = "URL" if key.endswith("url") else "FOLDER"
        wrapper = click.option(f"--{key.replace('_', '-')}", metavar=metavar, help=text)(wrapper)
    return wrapper


def run_async(main: Coroutine[Any, Any, T]) -> T:
    """Ctrl-C cancels it, so that it can roll back and clean up."""
    import uvloop

    return uvloop.run(main)


def read_assignments(pairs: Iterable[str], package: "Package | None" = None) -> dict[str, Any]:
    """Read `name=value`. Values stay text, for their types to read; lists and `json` are JSON."""
    from enlist.values import from_json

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


def print_json(value: object) -> None:
    """One line, with every digit, and with nothing in it that could steer a terminal."""
    import re

    from enlist.values import to_json

    text = to_json(value).decode()
    click.echo(
        re.sub(r"[\x7f-\x9f\u2028-\u202e\u2066-\u2069]", lambda m: f"\\u{ord(m[0]):04x}", text)
    )


def say(text: str = "", **style: Any) -> None:
    """Print text that may be a user's."""
    from enlist.settings import printable

    click.secho(printable(text), **style)
