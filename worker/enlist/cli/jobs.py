"""`enlist job` and `enlist cancel`."""

import sys

import click

from enlist.cli.options import json_option, with_settings
from enlist.cli.output import print_json, say
from enlist.client.asynchronous import AsyncClient
from enlist.errors import InputError
from enlist.settings import Settings
from enlist.values import to_json


@click.command()
@click.argument("job_id", metavar="ID")
@json_option
@with_settings
async def job(settings: Settings, job_id: str, as_json: bool) -> None:
    """Show a job's state, result and failed attempts."""
    async with AsyncClient(settings=settings) as client:
        found = await client.job(job_id).status()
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
        "Result": None if found["result"] is None else to_json(found["result"]).decode(),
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
async def cancel(settings: Settings, job_id: str, as_json: bool) -> None:
    """Stop a job that is waiting. Exits 1 if it is too late."""
    async with AsyncClient(settings=settings) as client:
        state = await client.job(job_id).cancel()
    if as_json:
        print_json({"id": job_id, "state": state})
    else:
        say(f"Job {job_id} {_CANCELLED[state]}")
    sys.exit(0 if state == "cancelled" else 1)
