"""Loads the definitions folder: every package in it, checked and planned."""

import re
from collections.abc import Collection, Iterable, Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from enlist.errors import InputError, PackageError, Unknown, suggest
from enlist.model.checks import AS_CALLED, all_tasks, check_package, check_plan, told
from enlist.model.package import Package
from enlist.model.plan import MAX_DEPTH, MAX_NODES, Plan, TooLarge, make_plan
from enlist.model.shelf import Shelf
from enlist.model.task import Mistake
from enlist.values import brief

_TOO_LARGE = (
    f"has, with the packages that it calls, more than {MAX_NODES:,} tasks or {MAX_DEPTH} levels. "
    'Hand a part of it on with "submit".'
)


class Catalog(dict[str, Plan]):
    """Plans by their package's name."""

    def __missing__(self, name: str) -> Plan:
        cure = suggest(name, self, "Add it to the definitions folder.")
        raise Unknown(f"There is no package {brief(name)}. {cure}")


def load_catalog(
    folder: Path,
    connections: Collection[str] | None,
    only: Collection[str] | None = None,
    files: Collection[Path] = (),
) -> Catalog:
    """Raises `PackageError` with every mistake. With `connections` None, any connection passes.

    `only` limits it to those packages and the ones that they name; `files` to the ones in those.
    """
    mistakes: list[str] = []
    shelf = Shelf(folder, files, mistakes)
    for name in only or ():
        try:
            shelf.find(name)
        except ValueError as error:
            if not mistakes:
                raise InputError(f"There is no package {brief(name)}. {error}") from None
    if only is None and not files:
        shelf.read_all()
    while shelf.unchecked:  # linking reads the packages that a task names
        package = shelf.unchecked.popleft()
        for task in all_tasks(package):
            mistakes += told(task, task.link(shelf.find))
        mistakes += check_package(package)
    packages, catalog = shelf.packages, Catalog()
    circles = list(_check_calls(packages))
    mistakes += [*circles, *_check_consumers(packages)]
    for name, package in packages.items():
        try:
            catalog[name] = make_plan(package, {} if circles else packages)
        except TooLarge:
            mistakes += told(package, [Mistake(None, _TOO_LARGE)])
        else:
            mistakes += check_plan(catalog[name].root, connections)
    if mistakes:
        raise PackageError(sorted(_distinct(mistakes), key=_place))
    return catalog


def _check_calls(packages: dict[str, Package]) -> Iterator[str]:
    calls = {n: {t.callee: t for t in all_tasks(p) if t.callee} for n, p in packages.items()}
    while True:
        try:
            return TopologicalSorter(calls).prepare()
        except CycleError as error:
            circle = error.args[1][::-1]
        task = calls[circle[0]].pop(circle[1])
        why = f'calls packages in a circle: {" -> ".join(circle)}. Use "submit" or a loop instead.'
        yield from told(task, [Mistake(None, why)])


def _check_consumers(packages: dict[str, Package]) -> Iterator[str]:
    owners: dict[str, str] = {}
    for name, package in packages.items():
        if package.consume and (owner := owners.setdefault(package.consume.queue, name)) != name:
            why = f'consumes the queue of "{owner}". Bind a queue of its own.'
            yield from told(package, [Mistake("consume", why)])


def _distinct(mistakes: list[str]) -> Iterable[str]:
    """A child's mistake is told once, not again for each of its callers."""
    distinct: dict[str, str] = {}
    for mistake in mistakes:
        own = mistake.partition(AS_CALLED)[0]
        if own == mistake or own not in distinct:
            distinct[own] = mistake
    return distinct.values()


def _place(mistake: str) -> tuple[str, int]:
    found = re.match(r"(.*?):(\d+): ", mistake)
    return (found[1], int(found[2])) if found else ("", 0)
