"""The `enlist` command."""

import importlib
import sys

import click

from enlist.errors import EnlistError

# Each command, and the module here that defines a function of its name.
COMMANDS = {
    "demo": "local",
    "dev": "local",
    "init": "init",
    "migrate": "worker",
    "check": "packages",
    "run": "packages",
    "worker": "worker",
    "submit": "jobs",
    "job": "jobs",
    "cancel": "jobs",
    "status": "status",
    "dead": "dead",
    "console": "console",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:  # click would exit with 1, which means that the job failed
            sys.exit(130)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = getattr(
            importlib.import_module(f"enlist.cli.{COMMANDS[cmd_name]}"), cmd_name
        )
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="enlist")
def enlist() -> None:
    """Run jobs from RabbitMQ so that each takes effect in PostgreSQL exactly once.

    Exit codes: 0 done, 1 the job failed, 2 bad input, 3 a server is unreachable.
    """


def main() -> None:
    try:
        enlist(prog_name="enlist")
    except EnlistError as error:
        from enlist.settings import presentable

        click.echo(presentable(str(error), 1_000_000), err=True)
        sys.exit(error.exit_code)
