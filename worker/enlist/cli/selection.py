"""Which dead letters a command acts on: the filters, and the mistakes made with them."""

import sys
from dataclasses import replace
from typing import Any

import click

from enlist.cli.output import cell
from enlist.client.letters import read_since
from enlist.errors import InputError
from enlist.store.letter_search import Selection, latest
from enlist.store.sessions import Session

NUMBER = click.IntRange(1, 2**63 - 1)
FILTERS = [
    click.argument("jobs", nargs=-1, metavar="[JOB_ID]..."),
    click.option("--letter", "letters", type=NUMBER, metavar="N", multiple=True, help="By number."),
    click.option("--group", metavar="ID", help="A group of `enlist dead list`."),
    click.option("--package", metavar="NAME", help="Of this package."),
    click.option("--reason", help="Such as rejected or attempts_used_up."),
    click.option("--since", metavar="TIME", help="Made since then, such as 2h or 2026-03-25."),
    click.option("--search", metavar="TEXT", help="With this text in the id, error or body."),
    click.option("--all", "everything", is_flag=True, help="Every dead letter."),
]


def take_selection(command: str, options: dict[str, Any]) -> Selection:
    """Read the filters, and leave only the command's own options."""
    keys = "jobs", "letters", "group", "package", "reason", "since", "search", "closed_at", "state"
    chosen = {key: value for key in keys if (value := options.pop(key, None)) not in (None, ())}
    if "" in chosen.values():  # such as a shell variable that was never set
        raise InputError("A filter is empty. Give it a value, or leave it out.")
    if any("\ud800" <= c <= "\udfff" for c in " ".join(sys.argv[1:])):
        raise InputError("An argument is not UTF-8 text. Check the terminal's encoding.")
    if not (options.pop("everything") or chosen or command in ("list", "export")):
        raise InputError(
            f"Say which letters to {command}: job ids, --letter, --group, --package, "
            "--reason, --since, --search or --all."
        )
    if "since" in chosen:
        chosen["since"] = read_since(chosen["since"])
    if command == "restore":
        chosen["state"] = "discarded"
    elif command == "show" and chosen.keys() & {"jobs", "letters"}:
        # A named job's closed letters are its history, with the originals of its edits.
        chosen.setdefault("state", None)
    return Selection(**chosen)


async def require_named(db: Session, command: str, selection: Selection) -> None:
    """A name that matches nothing is a mistake, which must not pass for work done."""

    async def is_known(**condition: Any) -> bool:
        return bool(await latest(db, Selection(None, **condition), 1))

    state, group, package = selection.state, selection.group, selection.package
    if group and not await is_known(group=group):
        raise InputError(f'There is no group "{cell(group)}". See: enlist dead list')
    is_change = command in ("replay", "discard", "restore")
    if is_change and package and not await is_known(package=package):
        raise InputError(f'Package "{cell(package)}" has no dead letter. See: enlist dead list')
    named = {f'Job "{cell(job)}" has': Selection(state, jobs=[job]) for job in selection.jobs}
    named |= {f"Number {n} is": Selection(state, letters=[n]) for n in selection.letters}
    for subject, one in named.items():
        if await latest(db, one, 1):
            continue
        if other := await latest(db, replace(one, state=None), 1):
            actual = other[0]["state"]
            cure = " To undo that: enlist dead restore" * (actual == "discarded")
            raise InputError(f"{subject} no {state} dead letter. Its letter is {actual}.{cure}")
        if one.jobs and await is_known(group=one.jobs[0]):
            raise InputError(f"That is a group, not a job. Write: --group {one.jobs[0]}")
        raise InputError(f"{subject} no dead letter. See: enlist dead list")
