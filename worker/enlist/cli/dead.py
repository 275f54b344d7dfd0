"""`enlist dead`: list, show, export, replay, discard and restore."""

import functools
import sys
from collections.abc import Awaitable, Callable
from datetime import datetime
from typing import Any, BinaryIO

import click

from enlist.cli import dead_text
from enlist.cli.options import json_option, with_settings
from enlist.cli.output import print_json, progress_bars, say
from enlist.cli.selection import FILTERS, NUMBER, require_named, take_selection
from enlist.client import letters
from enlist.client import replay as replaying
from enlist.client.parameters import edit_by_name
from enlist.client.wording import counted
from enlist.errors import InputError
from enlist.job import MAX_BODY_BYTES
from enlist.settings import Settings
from enlist.store import letter_search
from enlist.store.letter_search import Selection
from enlist.store.schema import require_schema
from enlist.store.sessions import Database, Databases

Action = Callable[..., Awaitable[None]]

SHOWN = 5

dry_run_option = click.option(
    "--dry-run", is_flag=True, help="Say what would happen, and change nothing."
)
state_option = click.option(
    "--state",
    type=click.Choice(["open", "discarded", "replayed"]),
    help="Letters in this state.  [default: open]",
)


@click.group()
def dead() -> None:
    """Inspect, replay and discard dead letters."""


def _command(name: str, *options: Callable[[Any], Any]) -> Callable[[Action], click.Command]:
    """Make a command of an action that takes the settings, the home database and a selection."""

    def register(action: Action) -> click.Command:
        @with_settings
        @functools.wraps(action)
        async def command(settings: Settings, **given: Any) -> None:
            selection = take_selection(name, given)
            async with Databases(settings) as databases:
                await require_schema(databases.home)
                async with databases.home.session() as db:
                    await require_named(db, name, selection)
                await action(settings, databases.home, selection, **given)

        for option in reversed([*FILTERS, *options, json_option]):
            command = option(command)
        return dead.command(name)(command)

    return register


@_command(
    "list",
    state_option,
    click.option("--each", is_flag=True, help="List letters, not groups; --group implies it."),
    click.option("--limit", type=NUMBER, metavar="N", default=100, help="Lines.  [default: 100]"),
)
async def list_(
    _: Settings, home: Database, selection: Selection, each: bool, limit: int, as_json: bool
) -> None:
    """Group dead letters by package, task and error."""
    async with home.session() as db:
        if each or selection.group:
            found = await letter_search.latest(db, selection, limit)
            total, _highest = await letter_search.extent(db, selection)
            return print_json(found) if as_json else dead_text.print_letters(found, total)
        groups = await letter_search.groups(db, selection, limit)
    return print_json(groups) if as_json else dead_text.print_groups(groups, selection.state)


@_command(
    "show",
    state_option,
    click.option("--limit", type=NUMBER, metavar="N", help=f"Letters.  [default: {SHOWN}]"),
)
async def show(
    _: Settings, home: Database, selection: Selection, limit: int | None, as_json: bool
) -> None:
    """Show parameters, attempts, errors and committed work."""
    if not (limit or as_json or selection.jobs or selection.letters):
        limit = SHOWN
    shown = 0
    async for letter in letters.stream(home, selection):
        if shown == limit:
            return click.echo("More letters match. Show them with --limit.", err=True)
        found = await letters.describe(home, letter)
        print_json(found) if as_json else dead_text.print_letter(found, letter.body)
        shown += 1
    return None if shown else click.echo("No dead letters match.", err=True)


@_command("export", state_option)
async def export(_: Settings, home: Database, selection: Selection, as_json: bool) -> None:
    """Print dead letters as JSON Lines, with their exact bytes."""
    async for letter in letters.stream(home, selection):
        print_json(letters.exported(letter))


@_command(
    "replay",
    click.option("--set", "pairs", metavar="NAME=VALUE", multiple=True, help="Edit a parameter."),
    click.option("--unset", metavar="NAME", multiple=True, help="Remove a parameter."),
    click.option("--body", type=click.File("rb"), help="Send this file in place of the body."),
    click.option("--new-id", is_flag=True, help="Send it as a new job, with a random id."),
    click.option("--resume", is_flag=True, help="Keep committed work, and retry handled failures."),
    click.option("--from-start", is_flag=True, help="Forget checkpoints, and repeat their work."),
    click.option("--limit", type=NUMBER, metavar="N", help="Replay only the oldest N."),
    click.option("--rate", type=float, metavar="N", help="At most N a second."),
    dry_run_option,
)
async def replay(
    settings: Settings,
    home: Database,
    selection: Selection,
    pairs: tuple[str, ...],
    unset: tuple[str, ...],
    body: BinaryIO | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Send dead letters again. Exits 2 if any had to be left."""
    edit = edit_by_name(settings, pairs, unset) if pairs or unset else None
    options = replaying.Options(edit, body.read(MAX_BODY_BYTES + 1) if body else None, **flags)
    report = None
    try:
        with progress_bars() as show_progress:
            async for report in replaying.replay(home, selection, options):
                show_progress("Replaying", report.replayed, report.wanted)
    finally:  # after Ctrl-C or an outage, too, say how far it got
        if report:
            print_json(vars(report)) if as_json else dead_text.print_report(report)
    if report and report.left:
        sys.exit(InputError.exit_code)


@_command("discard", dry_run_option)
async def discard(
    _: Settings, home: Database, selection: Selection, dry_run: bool, as_json: bool
) -> None:
    """Put dead letters aside; `restore` undoes it."""
    count, at = await letters.discard(home, selection, dry_run)
    text = f"{'Would discard' if dry_run else 'Discarded'} {counted(count, 'dead letter')}."
    if count and not dry_run:
        text += f" To undo it: enlist dead restore --discarded-at {at.isoformat()}"
    print_json({"discarded": count, "dry_run": dry_run}) if as_json else say(text)


@_command(
    "restore",
    click.option(
        "--discarded-at",
        "closed_at",
        type=datetime.fromisoformat,
        metavar="TIME",
        help="Those of one discard, which prints this time.",
    ),
    dry_run_option,
)
async def restore(
    _: Settings, home: Database, selection: Selection, dry_run: bool, as_json: bool
) -> None:
    """Bring discarded letters back."""
    count = await letters.restore(home, selection, dry_run)
    text = f"{'Would restore' if dry_run else 'Restored'} {counted(count, 'dead letter')}."
    print_json({"restored": count, "dry_run": dry_run}) if as_json else say(text)
