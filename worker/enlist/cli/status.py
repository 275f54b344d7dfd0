"""`enlist status`."""

from typing import Any

import click

from enlist.cli.options import json_option, with_settings
from enlist.cli.output import cell, print_json, print_table, say
from enlist.errors import Unreachable
from enlist.settings import Settings
from enlist.store.schema import require_schema
from enlist.store.sessions import Databases


@click.command()
@json_option
@with_settings
async def status(settings: Settings, as_json: bool) -> None:
    """Show queues, workers, dead letters and transactions in doubt."""
    from enlist.client.status import status as read_status

    async with Databases(settings) as databases:
        await require_schema(databases.home)
        found = await read_status(settings, databases)
    (print_json if as_json else _print)(found)
    if found["broker_error"]:
        raise Unreachable(found["broker_error"])


def _print(found: dict[str, Any]) -> None:
    queues = [list(queue.values()) for queue in found["queues"]]
    print_table(["QUEUE", "READY", "RETRYING", "CONSUMERS"], queues)
    say()
    workers = [
        (w["name"], w["running"], w["concurrency"], w["started_at"], ", ".join(w["queues"]))
        for w in found["workers"]
    ]
    if workers:
        print_table(["WORKER", "RUNNING", "OF", "STARTED", "QUEUES"], workers)
    else:
        say("No worker is running. Start one with: enlist worker", fg="yellow")
    outbox, letters = found["outbox"], found["dead_letters"]
    oldest = f" (the oldest since {cell(outbox['oldest_due_at'])})" if outbox["due"] else ""
    say(f"\nOutbox: {outbox['due']:,} due{oldest}, {outbox['delayed']:,} delayed")
    say(f"Dead letters: {letters:,}" + " (see `enlist dead list`)" * bool(letters))
    say(f"Transactions in doubt: {len(found['in_doubt']):,}")
    doubts = [
        (d["id"], d["job_id"], d["outcome"], d["since"], ", ".join(d["participants"]))
        for d in found["in_doubt"]
    ]
    if doubts:
        print_table(["TRANSACTION", "JOB", "OUTCOME", "SINCE", "WAITS FOR"], doubts)
