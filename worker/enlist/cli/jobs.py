"""`enlist submit`, `enlist job` and `enlist cancel`."""

import sys
from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, Any, TextIO, TypeVar

import click

from enlist.cli.common import (
    json_option,
    print_json,
    read_assignments,
    run_async,
    say,
    with_settings,
)
from enlist.errors import EnlistError, InputError, JobFailed, PackageError

if TYPE_CHECKING:
    from enlist.client.asynchronous import AsyncClient, AsyncJob
    from enlist.client.batches import Batch
    from enlist.model.package import Package
    from enlist.settings import Settings

T = TypeVar("T")


def _with_client(settings: "Settings", use: Callable[["AsyncClient"], Awaitable[T]]) -> T:
    from enlist.client.asynchronous import AsyncClient

    async def main() -> T:
        async with AsyncClient(settings=settings) as client:
            return await use(client)

    return run_async(main())


def _local_package(settings: "Settings", name: str) -> "Package | None":
    """A producer need not have the definitions, nor the connections that they name."""
    if not settings.definitions.is_dir():
        return None
    import enlist.tasks  # noqa: F401
    from enlist.model.catalog import load_catalog

    try:
        return load_catalog(settings.definitions, None, only=[name])[name].package
    except PackageError:
        raise
    except InputError as error:
        say(f"Not checked against {settings.definitions}: {error}", fg="yellow", err=True)
        return None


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
    settings: "Settings",
    package: str,
    parameters: tuple[str, ...],
    job_id: str | None,
    file: TextIO | None,
    delay: str | None,
    wait: bool,
    as_json: bool,
) -> None:
    """Submit one job, or one for each line of a file."""
    local = _local_package(settings, package)
    given = read_assignments(parameters, local)
    is_chosen = click.get_current_context().params["queue"]
    queue = (not is_chosen and local and local.queue) or settings.queue
    if wait:
        settings.databases  # noqa: B018  (found missing before the job is sent, not after)
    if file:
        found = _submit_file(settings, file, package, local, given, job_id, queue, delay, wait)
        (print_json if as_json else _print_totals)(found)
        sys.exit(1 if found.get("failed") else 0)
    try:
        given = local.read_parameters(given) if local else given
    except EnlistError as error:
        raise InputError(str(error)) from None

    async def send(client: "AsyncClient") -> dict[str, Any]:
        sent = await client.submit(package, given, id=job_id, delay=delay, queue=queue)
        if not as_json:
            say(f"Submitted job {sent.id}" + f", to start in {delay}" * bool(delay) + ".")
        return {"package": package, **(await _ending(sent) if wait else {"id": sent.id})}

    found = _with_client(settings, send)
    if as_json:
        print_json(found)
    elif "error" in found:
        say(found["error"], fg="red")
    elif wait:
        say("Done." if found["result"] is None else f"Result: {_json(found['result'])}")
    sys.exit(1 if "error" in found else 0)


async def _ending(sent: "AsyncJob") -> dict[str, Any]:
    try:
        return {"id": sent.id, "state": "done", "result": await sent.result()}
    except JobFailed as error:
        return {"id": sent.id, "state": "failed", "error": str(error)}


def _submit_file(
    settings: "Settings",
    file: TextIO,
    package: str,
    local: "Package | None",
    shared: dict[str, Any],
    ids: str | None,
    queue: str,
    delay: str | None,
    wait: bool,
) -> dict[str, Any]:
    """Every line is checked before any is sent. The jobs wait on disk, so memory stays flat."""
    import pickle
    import tempfile

    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from enlist.client.asynchronous import AsyncJob
    from enlist.client.batches import batches
    from enlist.client.lines import read_lines
    from enlist.job import Message, digest_of

    totals: dict[str, Any] = {"package": package, "submitted": 0, "without_id": 0}
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    is_shown = sys.stderr.isatty()
    bar = Progress(*columns, console=Console(stderr=True), transient=True, disable=not is_shown)
    line = bar.add_task("Checking", total=None)

    def checked() -> Iterator[Message]:
        for message, has_id in read_lines(file, package, local, shared, ids):
            totals["submitted"] += 1
            totals["without_id"] += not has_id
            yield message

    def spooled(doing: str) -> Iterator["Batch"]:
        bar.reset(line, description=doing, total=totals["submitted"])
        spool.seek(0)
        while spool.peek(1):
            yield (batch := pickle.load(spool))
            bar.advance(line, len(batch.messages))

    async def send(client: "AsyncClient") -> None:
        await client.send(spooled("Submitting"))
        if wait:
            totals["failed"] = 0
            for message in (m for batch in spooled("Waiting") for m in batch.messages):
                found = await _ending(AsyncJob(client, message.id, digest_of(message.body)))
                if "error" in found:
                    totals["failed"] += 1
                    say(found["error"], fg="red", err=True)

    with bar, tempfile.TemporaryFile() as spool:
        for batch in batches(package, checked(), queue, delay):
            pickle.dump(batch, spool)
            bar.advance(line, len(batch.messages))
        try:
            _with_client(settings, send)
        except InputError:  # a setting or the queue is wrong, which shows before any job is sent
            raise
        except BaseException:
            bar.stop()
            risk = f"{totals['without_id']:,} have no id, and could run twice"
            again = risk if totals["without_id"] else "each has an id, so none will run twice"
            say(f"Some jobs may have been submitted. If you run this again: {again}.", err=True)
            raise
    return totals


def _print_totals(totals: dict[str, Any]) -> None:
    count = totals["submitted"]
    say(f"Submitted {count:,} job{'s' * (count != 1)}.")
    if "failed" in totals:
        say(f"{count - totals['failed']:,} done, {totals['failed']:,} failed.")


def _json(value: object) -> str:
    from enlist.values import to_json

    return to_json(value).decode()


@click.command()
@click.argument("job_id", metavar="ID")
@json_option
@with_settings
def job(settings: "Settings", job_id: str, as_json: bool) -> None:
    """Show a job's state, result and failed attempts."""
    found = _with_client(settings, lambda client: client.job(job_id).status())
    if not found:
        raise InputError(
            f"Nothing is known of job {job_id}. It still waits on a queue for its first attempt, "
            "its receipt has been pruned, or it was never submitted."
        )
    if as_json:
        return print_json(found)
    facts = {
        "Job": job_id,
        "Package": found["package"],
        "State": found["state"],
        "Since": found["changed_at"] and found["changed_at"].isoformat(timespec="seconds"),
        "Due": found["due_at"] and found["due_at"].isoformat(timespec="seconds"),
        "Result": None if found["result"] is None else _json(found["result"]),
        "Reason": found["reason"],
        "Error": found["error"],
        "Committed": ", ".join(c["path"][1:] for c in found["checkpoints"] if c["state"] == "done"),
    }
    for name, value in facts.items():
        if value:
            say(f"{name + ':':<11}{value}")
    for attempt in found["attempts"]:
        where = f' in "{attempt["task"]}"' if attempt["task"] else ""
        say(f"Attempt {attempt['attempt']} failed{where} at {attempt['at']}: {attempt['error']}")
    is_by_hand = {attempt.get("worker") for attempt in found["attempts"]} == {"enlist run"}
    if is_by_hand and found["state"] == "waiting" and not found["due_at"]:
        say("`enlist run` queues no retry. To go on, run or submit the job again with its --id.")
    return None


_CANCELLED = {
    "cancelled": "is cancelled, and will not run.",
    "running": "is running, so it cannot be cancelled. Nothing was changed.",
    "done": "is done, so it cannot be cancelled. Nothing was changed.",
    "dead": "is a dead letter. Nothing was changed; to drop it, use: enlist dead discard",
}


@click.command()
@click.argument("job_id", metavar="ID")
@json_option
@with_settings
def cancel(settings: "Settings", job_id: str, as_json: bool) -> None:
    """Stop a job that is waiting. Exits 1 if it is too late."""
    state = _with_client(settings, lambda client: client.job(job_id).cancel())
    if as_json:
        print_json({"id": job_id, "state": state})
    else:
        say(f"Job {job_id} {_CANCELLED[state]}")
    sys.exit(0 if state == "cancelled" else 1)
