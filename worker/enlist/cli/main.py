"""The `enlist` command."""

import importlib
import sys

import click

from enlist.errors import EnlistError

# Each command, the module here that defines a function of its name, and its line in `--help`,
# which so imports none of them. The modules leave what is slow to import (pydantic, aiohttp, rich)
# until a command needs it.
COMMANDS = {
    "demo": ("local", "Run a shop, kill a worker, and audit the tables."),
    "dev": ("local", "Run private servers, a worker that reloads, and the console."),
    "init": ("init", "Write a starter enlist.toml and definitions/."),
    "migrate": ("worker", "Create or upgrade the schema, and declare the queues."),
    "check": ("packages", "Validate packages, and draw their transactions."),
    "run": ("packages", "Make one attempt at a package here, with no broker."),
    "worker": ("worker", "Run jobs until SIGTERM or Ctrl-C."),
    "submit": ("submit", "Submit one job, or one for each line of a file."),
    "job": ("jobs", "Show a job's state, result and failed attempts."),
    "cancel": ("jobs", "Stop a job that is waiting."),
    "status": ("status", "Show queues, workers, dead letters and transactions in doubt."),
    "dead": ("dead", "Inspect, replay and discard dead letters."),
    "console": ("console", "Serve the web console."),
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, line) for name, (_, line) in COMMANDS.items()])

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:  # click would exit with 1, which means that the job failed
            sys.exit(130)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = importlib.import_module(f"enlist.cli.{COMMANDS[cmd_name][0]}")
        command: click.Command = getattr(module, cmd_name)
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
        from enlist.redaction import presentable

        click.echo(presentable(str(error), 1_000_000), err=True)
        sys.exit(error.exit_code)
