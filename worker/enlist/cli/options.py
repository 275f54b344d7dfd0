"""The options that commands share."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import click
import uvloop

from enlist.settings import Settings, load_settings

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
definitions_option = click.option("--definitions", metavar="FOLDER", help="The folder of packages.")
console_option = click.option(
    "--http", metavar="HOST:PORT", default="127.0.0.1:8420", show_default=True, help="The console."
)


def with_settings(command: Callable[..., Any]) -> Callable[..., None]:
    """Add the flags that override settings, and pass the command its `settings` first.

    Ctrl-C cancels an `async` command, so that it can roll back and clean up.
    """

    @click.option("--broker-url", metavar="URL", help="RabbitMQ.")
    @click.option("--database-url", metavar="URL", help="The home database.")
    @definitions_option
    @functools.wraps(command)
    def wrapper(**options: Any) -> None:
        given = {f.name: options.pop(f.name) for f in fields(Settings) if f.name in options}
        if inspect.iscoroutine(running := command(load_settings(**given), **options)):
            uvloop.run(running)

    return wrapper
