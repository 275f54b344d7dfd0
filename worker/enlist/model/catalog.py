"""Loads the definitions folder: every package in it, checked and planned."""

import re
from collections.abc import Collection, Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from enlist.errors import InputError, PackageError, Unknown, suggest
from enlist.model import functions
from enlist.model.checks import about, all_tasks, check_package, check_plan
from enlist.model.package import Package
from enlist.model.plan import MAX_DEPTH, MAX_NODES, Plan, TooLarge, make_plan
from enlist.model.reader import Reader
from enlist.model.task import Mistake
from enlist.values import brief


class Catalog(dict[str, Plan]):
    """Plans by their package's name."""

    def __missing__(self, name: str) -> Plan:
        cure = suggest(name, self, "Add it to the definitions folder.")
        raise Unknown(f"There is no package {brief(name)}. {cure}")


def definition_files(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise InputError(
            f'There is no definitions folder "{folder}". Run `enlist init`, or set ENLIST_DEFINITIONS.'
        )
    return sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in (".yaml", ".yml", ".py")
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
        and not re.fullmatch(r"(test_.*|conftest|__\w+__)\.py", path.name)
    )


class _Shelf(dict[str, Package]):
    """Reads a file only when its package is asked for, so that one package loads quickly."""

    def __init__(self, folder: Path, extra: Collection[Path], mistakes: list[str]) -> None:
        self.mistakes = mistakes
        files = definition_files(folder) if folder.is_dir() or not extra else []
        named = {path.resolve() for path in extra}
        files = [*extra, *(path for path in files if path.resolve() not in named)]
        functions.use_folder(folder)
        self.folder = folder.resolve()
        self.unread: dict[str, list[Path]] = {}
        self.modules = [path for path in files if path.suffix == ".py"]
        self.broken: set[str] = set()
        for path in files:
            if path.suffix != ".py":
                self.unread.setdefault(path.stem, []).append(path)

    def read(self, name: str | None = None) -> None:
        """Read the package of that name, or all of them."""
        if name is None or not (name in self or name in self.unread or name in self.broken):
            while self.modules:
                self._read_module(self.modules.pop(0))
        for stem in list(self.unread) if name is None else [name]:
            for path in self.unread.pop(stem, []):
                self._add(stem, Reader(path, self.mistakes).yaml_package())

    def _read_module(self, path: Path) -> None:
        reader = Reader(path, self.mistakes)
        place = path.parent.resolve() / path.stem
        name = (
            ".".join(place.relative_to(self.folder).parts)
            if place.is_relative_to(self.folder)
            else path.stem
        )
        try:
            module = functions.import_module(name, path)
        except ValueError as error:
            reader.complain(error.args[1], f"the module {error.args[0]}.")
            return
        for name, function in functions.marked_functions(module):
            self._add(name, reader.function_package(function))

    def _add(self, name: str, package: Package | None) -> None:
        if package is None:
            self.broken.add(name)
        elif name in self:
            why = f"is also defined at {self[name].source.at()}. Rename one of the two."
            self.mistakes.append(about(package, Mistake(None, why)))
        else:
            self[name] = package

    def find(self, name: str) -> Package | None:
        """Raises `ValueError` if there is none. None means that its file has mistakes."""
        self.read(name)
        if name not in self and name not in self.broken:
            raise ValueError(suggest(name, [*self, *self.unread], "Add it to the definitions."))
        return self.get(name)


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
    shelf = _Shelf(folder, files, mistakes)
    for path in files:
        if path.suffix == ".py":
            shelf.modules.remove(path)
            shelf._read_module(path)
        else:
            shelf.unread[path.stem] = [path]
            shelf.read(path.stem)
    for name in only or ():
        try:
            shelf.find(name)
        except ValueError as error:
            if not mistakes:
                raise InputError(f"There is no package {brief(name)}. {error}") from None
    if only is None and not files:
        shelf.read()
    checked: set[str] = set()
    while waiting := [package for name, package in shelf.items() if name not in checked]:
        for package in waiting:
            checked.add(package.name)
            for task in all_tasks(package):
                mistakes += [about(task, mistake) for mistake in task.link(shelf.find)]
            mistakes += check_package(package)
    catalog = Catalog()
    mistakes += _plan_all(shelf, connections, catalog)
    if mistakes:
        # A child's own mistake would otherwise be told again for each of its callers.
        unique = {
            m: None
            for m in mistakes
            if m.partition(" (as called")[0] not in mistakes or " (as called" not in m
        }
        raise PackageError(sorted(unique, key=_place))
    return catalog


def _place(mistake: str) -> tuple[str, int]:
    found = re.match(r"(.*?):(\d+): ", mistake)
    return (found[1], int(found[2])) if found else ("", 0)


def _plan_all(
    packages: dict[str, Package], connections: Collection[str] | None, catalog: Catalog
) -> Iterator[str]:
    calls = {n: [t.callee for t in all_tasks(p) if t.callee] for n, p in packages.items()}
    try:
        TopologicalSorter(calls).prepare()
    except CycleError as error:
        circle = error.args[1][::-1]
        task = next(t for t in all_tasks(packages[circle[0]]) if t.callee == circle[1])
        why = f'calls packages in a circle: {" -> ".join(circle)}. Use "submit" or a loop instead.'
        yield about(task, Mistake(task.kind, why))
        callable_packages = {}
    else:
        callable_packages = packages
    consumers: dict[str, str] = {}
    for name, package in packages.items():
        if package.consume and consumers.setdefault(package.consume.queue, name) != name:
            other = consumers[package.consume.queue]
            why = f'consumes the queue of "{other}". Bind a queue of its own.'
            yield about(package, Mistake("consume", why))
        try:
            catalog[name] = make_plan(package, callable_packages)
        except TooLarge:
            why = (
                f"has, with the packages that it calls, more than {MAX_NODES:,} tasks or "
                f'{MAX_DEPTH} levels. Hand a part of it on with "submit".'
            )
            yield about(package, Mistake(None, why))
        else:
            yield from check_plan(catalog[name].root, connections)
