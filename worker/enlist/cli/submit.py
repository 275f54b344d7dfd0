"""`enlist submit`."""

import pickle
import sys
import tempfile
from collections.abc import Iterator
from typing import Any, TextIO

import click
import uvloop

from enlist.cli.options import json_option, with_settings
from enlist.cli.output import print_json, progress_bars, say
from enlist.client.asynchronous import AsyncClient, AsyncJob
from enlist.client.batches import Batch, batches
from enlist.client.lines import read_lines
from enlist.client.parameters import local_package, read_assignments
from enlist.client.wording import counted
from enlist.errors import EnlistError, InputError, JobFailed, PackageError
from enlist.job import Message, digest_of
from enlist.settings import Settings
from enlist.values import to_json


@click.command()
@click.argument("package")
@click.argument("parameters", nargs=-1, metavar="[NAME=VALUE]...")
@click.option("--id", "job_id", help='The id. With --from, a pattern: "order-{order_id}".')
@click.option(
    "--from",
    "file",
    type=click.File(encoding="utf-8-sig", errors="surrogateescape"),
    metavar="FILE.jsonl",
    help='A job for each line: its parameters, or {"id": ..., "parameters": ...}. - is stdin.',
)
@click.option("--delay", metavar="5m", help="Start no sooner than this.")
@click.option("--queue", help="The queue, if not the package's or the default.")
@click.option("--wait", is_flag=True, help="Wait for the result; exit 1 if the job fails.")
@json_option
@with_settings
def submit(
    settings: Settings,
    package: str,
    parameters: tuple[str, ...],
    job_id: str | None,
    file: TextIO | None,
    delay: str | None,
    wait: bool,
    as_json: bool,
) -> None:
    """Submit one job, or one for each line of a file."""
    try:
        local = local_package(settings, package)
    except PackageError:
        raise
    except InputError as error:
        say(f"Not checked against {settings.definitions}: {error}", fg="yellow", err=True)
        local = None
    given = read_assignments(parameters, local)
    is_chosen = click.get_current_context().params["queue"]
    queue = (not is_chosen and local and local.queue) or settings.queue
    if wait:
        settings.databases  # noqa: B018  (found missing before the job is sent, not after)
    if file:
        lines = read_lines(file, package, local, given, job_id)
        totals = _submit_lines(settings, package, lines, queue, delay, wait)
        (print_json if as_json else _print_totals)({"package": package, **totals})
        sys.exit(1 if totals.get("failed") else 0)
    try:
        given = local.read_parameters(given) if local else given
    except EnlistError as error:
        raise InputError(str(error)) from None

    async def send() -> dict[str, Any]:
        async with AsyncClient(settings=settings) as client:
            sent = await client.submit(package, given, id=job_id, delay=delay, queue=queue)
            if not as_json:
                say(f"Submitted job {sent.id}" + f", to start in {delay}" * bool(delay) + ".")
            return await _ending(sent) if wait else {"id": sent.id}

    found = uvloop.run(send())
    if as_json:
        print_json({"package": package, **found})
    elif "error" in found:
        say(found["error"], fg="red")
    elif wait:
        result = found["result"]
        say("Done." if result is None else f"Result: {to_json(result).decode()}")
    sys.exit(1 if "error" in found else 0)


async def _ending(sent: AsyncJob) -> dict[str, Any]:
    try:
        return {"id": sent.id, "state": "done", "result": await sent.result()}
    except JobFailed as error:
        return {"id": sent.id, "state": "failed", "error": str(error)}


def _submit_lines(
    settings: Settings,
    package: str,
    lines: Iterator[tuple[Message, bool]],
    queue: str,
    delay: str | None,
    wait: bool,
) -> dict[str, int]:
    """Every line is checked before any is sent. The jobs wait on disk, so memory stays flat."""
    totals = {"submitted": 0, "without_id": 0}

    def checked() -> Iterator[Message]:
        for message, has_id in lines:
            totals["submitted"] += 1
            totals["without_id"] += not has_id
            yield message

    def spooled(doing: str) -> Iterator[Batch]:
        done = 0
        spool.seek(0)
        show_progress(doing, done, totals["submitted"])
        while spool.peek(1):
            yield (batch := pickle.load(spool))
            done += len(batch.messages)
            show_progress(doing, done, totals["submitted"])

    async def send() -> None:
        async with AsyncClient(settings=settings) as client:
            await client.send(spooled("Submitting"))
            if not wait:
                return
            totals["failed"] = 0
            for message in (m for batch in spooled("Waiting") for m in batch.messages):
                found = await _ending(AsyncJob(client, message.id, digest_of(message.body)))
                if "error" in found:
                    totals["failed"] += 1
                    say(found["error"], fg="red", err=True)

    with tempfile.TemporaryFile() as spool:
        with progress_bars() as show_progress:
            for batch in batches(package, checked(), queue, delay):
                pickle.dump(batch, spool)
                show_progress("Checking", totals["submitted"], None)
        try:
            with progress_bars() as show_progress:
                uvloop.run(send())
        except InputError:  # a setting or the queue is wrong, which shows before any job is sent
            raise
        except BaseException:
            risk = f"{totals['without_id']:,} have no id, and could run twice"
            again = risk if totals["without_id"] else "each has an id, so none will run twice"
            say(f"Some jobs may have been submitted. If you run this again: {again}.", err=True)
            raise
    return totals


def _print_totals(totals: dict[str, Any]) -> None:
    say(f"Submitted {counted(totals['submitted'], 'job')}.")
    if "failed" in totals:
        say(f"{totals['submitted'] - totals['failed']:,} done, {totals['failed']:,} failed.")
