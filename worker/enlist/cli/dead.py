"""`enlist dead`: list, show, export, replay, discard and restore."""

import functools
import sys
from collections.abc import Awaitable, Callable
from dataclasses import replace
from datetime import datetime
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from enlist.cli import dead_text
from enlist.cli.common import (
    json_option,
    print_json,
    read_assignments,
    run_async,
    say,
    with_settings,
)
from enlist.cli.tables import cell, connected, counted
from enlist.errors import InputError

if TYPE_CHECKING:
    from enlist.job import Job
    from enlist.settings import Settings
    from enlist.store.letter_search import Selection
    from enlist.store.sessions import Database

Action = Callable[..., Awaitable[None]]

NUMBER = click.IntRange(1, 2**63 - 1)
SHOWN = 5

_SELECTORS = [
    click.argument("jobs", nargs=-1, metavar="[JOB_ID]..."),
    click.option("--letter", "letters", type=NUMBER, metavar="N", multiple=True, help="By number."),
    click.option("--group", metavar="ID", help="A group of `enlist dead list`."),
    click.option("--package", metavar="NAME", help="Of this package."),
    click.option("--reason", help="Such as rejected or attempts_used_up."),
    click.option("--since", metavar="TIME", help="Made since then, such as 2h or 2026-03-25."),
    click.option("--search", metavar="TEXT", help="With this text in the id, error or body."),
    click.option("--all", "everything", is_flag=True, help="Every dead letter."),
]
state_option = click.option(
    "--state",
    type=click.Choice(["open", "discarded", "replayed"]),
    help="Letters in this state.  [default: open]",
)


@click.group()
def dead() -> None:
    """Inspect, replay and discard dead letters."""


def _command(
    name: str, *options: Callable[[Any], Any], usual_state: str = "open"
) -> Callable[[Action], click.Command]:
    """Make a command of an action that takes the settings, the home database and a selection."""

    def register(action: Action) -> click.Command:
        @functools.wraps(action)
        def command(settings: "Settings", everything: bool, **given: Any) -> None:
            from enlist.client.letters import read_since
            from enlist.store.letter_search import Selection

            keys = "jobs", "letters", "group", "package", "reason", "since", "search", "closed_at"
            chosen = {
                key: value for key in keys if (value := given.pop(key, None)) not in (None, ())
            }
            if "" in chosen.values():  # such as a shell variable that was never set
                raise InputError("A filter is empty. Give it a value, or leave it out.")
            if any("\ud800" <= c <= "\udfff" for c in " ".join(sys.argv[1:])):
                raise InputError("An argument is not UTF-8 text. Check the terminal's encoding.")
            state = given.pop("state", None)
            if not (chosen or everything or state or name in ("list", "export")):
                raise InputError(
                    f"Say which letters to {name}: job ids, --letter, --group, --package, "
                    "--reason, --since, --search or --all."
                )
            if "since" in chosen:
                chosen["since"] = read_since(chosen["since"])
            # A named job's closed letters are its history, with the originals of its edits.
            is_history = name == "show" and chosen.keys() & {"jobs", "letters"}
            selection = Selection(state or (None if is_history else usual_state), **chosen)

            async def main() -> None:
                async with connected(settings) as databases:
                    await _require_named(
                        databases.home, selection, name in ("replay", "discard", "restore")
                    )
                    await action(settings, databases.home, selection, **given)

            run_async(main())

        decorated = with_settings(command)
        for option in reversed([*_SELECTORS, *options, json_option]):
            decorated = option(decorated)
        return dead.command(name)(decorated)

    return register


async def _require_named(home: "Database", selection: "Selection", is_change: bool) -> None:
    """A name that matches nothing is a mistake, which must not pass for work done."""
    from enlist.store.letter_search import Selection, latest

    state, group = selection.state, selection.group
    named = {f'Job "{cell(job)}" has': Selection(state, jobs=[job]) for job in selection.jobs}
    named |= {f"Number {n} is": Selection(state, letters=[n]) for n in selection.letters}
    async with home.session() as db:
        if group and not await latest(db, Selection(None, group), 1):
            raise InputError(f'There is no group "{cell(group)}". See: enlist dead list')
        name = selection.package
        if is_change and name and not await latest(db, Selection(None, package=name), 1):
            raise InputError(f'Package "{cell(name)}" has no dead letter. See: enlist dead list')
        for job in selection.jobs:
            if not await latest(db, Selection(None, jobs=[job]), 1) and await latest(
                db, Selection(None, job), 1
            ):
                raise InputError(f"That is a group, not a job. Write: --group {job}")
        for subject, one in named.items():
            if not await latest(db, one, 1):
                other = await latest(db, replace(one, state=None), 1)
                cure = f"Its letter is {other[0]['state']}." if other else "See: enlist dead list"
                raise InputError(f"{subject} no {f'{state} ' if other else ''}dead letter. {cure}")


@_command(
    "list",
    state_option,
    click.option("--each", is_flag=True, help="List letters, not groups; --group implies it."),
    click.option("--limit", type=NUMBER, metavar="N", default=100, help="Lines.  [default: 100]"),
)
async def list_(
    _: "Settings", home: "Database", selection: "Selection", each: bool, limit: int, as_json: bool
) -> None:
    """Group dead letters by package, task and error."""
    from enlist.store import letter_search

    async with home.session() as db:
        if each or selection.group:
            letters = await letter_search.latest(db, selection, limit)
            total, _highest = await letter_search.extent(db, selection)
            return print_json(letters) if as_json else dead_text.print_letters(letters, total)
        groups = await letter_search.groups(db, selection, limit)
    return print_json(groups) if as_json else dead_text.print_groups(groups)


@_command(
    "show",
    state_option,
    click.option("--limit", type=NUMBER, metavar="N", help=f"Letters.  [default: {SHOWN}]"),
)
async def show(
    _: "Settings", home: "Database", selection: "Selection", limit: int | None, as_json: bool
) -> None:
    """Show parameters, attempts, errors and committed work."""
    from enlist.client import letters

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
async def export(_: "Settings", home: "Database", selection: "Selection", as_json: bool) -> None:
    """Print dead letters as JSON Lines, with their exact bytes."""
    from enlist.client import letters

    async for letter in letters.stream(home, selection):
        print_json(letters.exported(letter))


def _editor(
    settings: "Settings", pairs: tuple[str, ...], removed: tuple[str, ...]
) -> Callable[["Job"], dict[str, Any]]:
    from enlist.client.replay import package_finder
    from enlist.values import Plain, literal

    read_assignments(pairs)
    find = package_finder(settings)

    def edit(job: "Job") -> dict[str, Any]:
        package = find(job.package)
        given = read_assignments(pairs, package)
        kept = {name: value for name, value in job.parameters.items() if name not in removed}
        if package:
            typed = package.read_parameters(kept | given)
            return kept | {name: typed[name] for name in given}
        for name, _, text in (
            pair.partition("=") for pair in pairs
        ):  # the old value shows the type
            if isinstance(old := kept.get(name), str):
                given[name] = text
            elif old is not None and given[name] == text:
                given[name] = literal(Plain(text))
        return kept | given

    return edit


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
    click.option("--dry-run", is_flag=True, help="Say what would happen, and change nothing."),
)
async def replay(
    settings: "Settings",
    home: "Database",
    selection: "Selection",
    pairs: tuple[str, ...],
    unset: tuple[str, ...],
    body: BinaryIO | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Send dead letters again. Exits 2 if any had to be left."""
    from enlist.client import replay as replaying
    from enlist.job import MAX_BODY_BYTES

    edit = _editor(settings, pairs, unset) if pairs or unset else None
    options = replaying.Options(edit, body.read(MAX_BODY_BYTES + 1) if body else None, **flags)
    report = None
    try:
        with dead_text.progress() as show_progress:
            async for report in replaying.replay(home, selection, options):
                show_progress(report.replayed, report.wanted)
    finally:  # after Ctrl-C or an outage, too, say how far it got
        if report and as_json:
            print_json({**vars(report), "dry_run": options.dry_run})
        elif report:
            dead_text.print_report(report, options.dry_run)
    if report and report.left:
        sys.exit(InputError.exit_code)


@_command("discard")
async def discard(_: "Settings", home: "Database", selection: "Selection", as_json: bool) -> None:
    """Put dead letters aside; `restore` undoes it."""
    from enlist.client import letters

    count, at = await letters.discard(home, selection)
    undo = f" To undo it: enlist dead restore --discarded-at {at.isoformat()}" * bool(count)
    text = f"Discarded {counted(count, 'dead letter')}.{undo}"
    print_json({"discarded": count}) if as_json else say(text)


@_command(
    "restore",
    click.option(
        "--discarded-at",
        "closed_at",
        type=datetime.fromisoformat,
        metavar="TIME",
        help="Those of one discard, which prints this time.",
    ),
    usual_state="discarded",
)
async def restore(_: "Settings", home: "Database", selection: "Selection", as_json: bool) -> None:
    """Bring discarded letters back."""
    from enlist.client import letters

    count = await letters.restore(home, selection)
    print_json({"restored": count}) if as_json else say(
        f"Restored {counted(count, 'dead letter')}."
    )
