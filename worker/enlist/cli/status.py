"""`enlist status`."""

from typing import TYPE_CHECKING, Any

import click

from enlist.cli.common import json_option, print_json, run_async, say, with_settings
from enlist.cli.tables import cell, connected, print_table
from enlist.errors import Unreachable

if TYPE_CHECKING:
    from enlist.settings import Settings


@click.command()
@json_option
@with_settings
def status(settings: "Settings", as_json: bool) -> None:
    """Show queues, workers, dead letters and transactions in doubt."""
    from enlist.client.status import status as read_status

    async def main() -> dict[str, Any]:
        async with connected(settings) as databases:
            return await read_status(settings, databases)

    found = run_async(main())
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
