"""`enlist demo` and `enlist dev`, which run on private servers."""

import sys
from functools import partial

import click
import uvloop

from enlist.cli.options import console_option, definitions_option, json_option
from enlist.cli.output import print_json, say
from enlist.local.servers import private_servers
from enlist.runtime import logs
from enlist.settings import DEV_FILE

STARTING = "Starting private PostgreSQL and RabbitMQ servers..."


@click.command()
@json_option
def demo(as_json: bool) -> None:
    """Run a shop on private servers, kill a worker, and audit the tables."""
    from enlist.local.demo import run_shop

    tell = partial(say, err=as_json)
    tell(STARTING)
    with private_servers() as (postgres, rabbitmq):
        audit = uvloop.run(run_shop(postgres.url, rabbitmq.url, postgres.folder.parent, tell))
    if as_json:
        print_json({**audit._asdict(), "passed": audit.passed})
    else:
        say("\nA query of the tables found:")
        for name, count in audit._asdict().items():
            say(f"  {name.replace('_', ' '):<10}{count:>5}")
        verdict = "passed: nothing was lost or repeated" if audit.passed else "FAILED"
        say(f"The audit {verdict}.", fg="green" if audit.passed else "red")
    sys.exit(0 if audit.passed else 1)


@click.command()
@definitions_option
@console_option
def dev(definitions: str | None, http: str) -> None:
    """Private servers, a worker that reloads, and the console, until Ctrl-C.

    Other commands in this folder find the servers. Their data stays in .enlist/.
    """
    from enlist.console.app import serving
    from enlist.local.dev import Development

    logs.configure()
    development = Development(definitions, http, serving, say)
    say(STARTING)
    with private_servers(DEV_FILE.parent) as servers:
        uvloop.run(development.run(servers))
