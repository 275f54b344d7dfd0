"""`enlist check` and `enlist run`."""

import logging
import shlex
import sys
from datetime import UTC, datetime
from pathlib import Path
from textwrap import indent
from typing import TYPE_CHECKING
from uuid import uuid4
from zoneinfo import ZoneInfo

import click
import uvloop

from enlist.cli.options import json_option, with_settings
from enlist.cli.output import print_json, progress_bars, say
from enlist.cli.tree import draw
from enlist.client.parameters import read_assignments
from enlist.client.wording import counted
from enlist.errors import InputError
from enlist.runtime import logs
from enlist.settings import Settings
from enlist.values import to_json

if TYPE_CHECKING:
    from enlist.model.package import Schedule
    from enlist.runtime.once import Report


@click.command()
@click.argument("chosen", nargs=-1, metavar="[PACKAGE|FILE]...")
@click.option("--schema", is_flag=True, help="Print the JSON Schema of a package file instead.")
@json_option
@with_settings
def check(settings: Settings, chosen: tuple[str, ...], schema: bool, as_json: bool) -> None:
    """Validate packages, and draw their transactions."""
    from enlist.model.outline import outline
    from enlist.model.schema import json_schema
    from enlist.tasks import load_packages

    if schema:
        return print_json(json_schema())
    files = list(dict.fromkeys(Path(one) for one in chosen if Path(one).is_file()))
    names = [one for one in chosen if Path(one) not in files]
    plans = [
        plan
        for plan in load_packages(settings, only=names or None, files=files).values()
        if not chosen or plan.package.name in names or Path(plan.package.source.file) in files
    ]
    if as_json:
        return print_json([outline(plan.root) for plan in plans])
    for plan in plans:
        click.echo(draw(outline(plan.root)))
        if schedule := plan.package.schedule:
            say(f'Scheduled "{schedule.cron}" in {schedule.timezone}; {_next_tick(schedule)}.')
        say()
    return say(f"{counted(len(plans), 'package')}, no mistakes.")


def _next_tick(schedule: "Schedule") -> str:
    from enlist.runtime.schedules import ticks_after

    tick = next(ticks_after(schedule, datetime.now(UTC)))
    return f"next on {tick.astimezone(ZoneInfo(schedule.timezone)):%A %Y-%m-%d at %H:%M:%S}"


@click.command()
@click.argument("package")
@click.argument("parameters", nargs=-1, metavar="[NAME=VALUE]...")
@click.option("--id", "job_id", help="The job's id. The same id goes on from its checkpoints.")
@click.option("--resume", is_flag=True, help="Keep committed work, and try handled failures again.")
@click.option("--from-start", is_flag=True, help="Forget the checkpoints, and repeat their work.")
@json_option
@with_settings
def run(
    settings: Settings,
    package: str,
    parameters: tuple[str, ...],
    job_id: str | None,
    resume: bool,
    from_start: bool,
    as_json: bool,
) -> None:
    """Make one attempt at a package here, with no broker."""
    from enlist.runtime.attempts import Runner
    from enlist.runtime.once import run_once
    from enlist.tasks import load_packages

    if (resume or from_start) and job_id is None:
        raise InputError("--resume and --from-start need the --id of the run that failed.")
    logs.configure(settings.log_format == "json", logging.WARNING)
    catalog = load_packages(settings, only=[package])
    given = read_assignments(parameters, catalog[package].package)
    job_id = str(uuid4()) if job_id is None else job_id
    with progress_bars(of_bytes=True) as on_progress:
        runner = Runner(settings, catalog, on_progress=on_progress)
        report = uvloop.run(
            run_once(runner, package, given, job_id, resume=resume, from_start=from_start)
        )
    # A database's URL may hold a password, so only this flag is repeated.
    folder = click.get_current_context().params["definitions"]
    flags = ["--id", job_id, *(["--definitions", folder] if folder else [])]
    again = shlex.join(["enlist", "run", package, *parameters, *flags])
    (_print_as_json if as_json else _print)(report, again)
    sys.exit(1 if report.attempt.failure else 0)


def _print_as_json(report: "Report", again: str) -> None:
    found = {
        "id": report.job.id,
        "package": report.job.package,
        "state": "done",
        "was_done": report.was_done,
        "result": report.result,
        "repeated": report.repeated,
    }
    if failure := report.attempt.failure:
        found |= {"state": "failed", "task": failure.task, "error": failure.error}
        found |= {"detail": failure.detail, "resume": again}
    print_json(found | {"tree": report.attempt.tree()})


def _print(report: "Report", again: str) -> None:
    for path in report.repeated:
        say(f'Forgot that "{path}" had committed.')
    if tree := report.attempt.tree():
        click.echo(draw(tree) + "\n")
    if report.has_sent:
        say("Its messages wait in the outbox, for a worker to send them.")
    if not (failure := report.attempt.failure):
        state = "was done before; nothing ran" if report.was_done else "is done"
        say(f"Job {report.job.id} {state}.")
        if report.result is not None:
            say(f"Result: {to_json(report.result).decode()}")
        return
    where = f' in "{failure.task}"' if failure.task else ""
    say(f"Failed{where}: {failure.error}", fg="red")
    if failure.detail:
        say(indent(failure.detail.rstrip(), "    "))
    if tree:  # else it was refused before any task ran, and the error names the cure
        say(f"\nTo go on from here: {again}")
        if report.has_standing_failure:
            say("Tasks ran on after a failure, so it stands. Add --resume to try that task again.")
