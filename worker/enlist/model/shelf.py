"""The packages in the definitions folder. A file is read only when its package is asked for."""

import re
from collections import deque
from collections.abc import Collection
from pathlib import Path

from enlist.errors import InputError, suggest
from enlist.model import functions
from enlist.model.checks import about
from enlist.model.package import Package
from enlist.model.reader import Reader
from enlist.model.task import Mistake


def definition_files(folder: Path) -> list[Path]:
    if not folder.is_dir():
        cure = "Run `enlist init`, or set ENLIST_DEFINITIONS."
        raise InputError(f'There is no definitions folder "{folder}". {cure}')
    return sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in (".yaml", ".yml", ".py")
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
        and not re.fullmatch(r"(test_.*|conftest|__\w+__)\.py", path.name)
    )


class Shelf:
    def __init__(self, folder: Path, named: Collection[Path], mistakes: list[str]) -> None:
        """The `named` files are read at once, and hide the folder's files of the same stem."""
        self.folder, self.mistakes = folder.resolve(), mistakes
        self.packages: dict[str, Package] = {}
        self.unchecked: deque[Package] = deque()
        self._faulty: set[str] = set()
        self._modules: list[Path] = []
        self._unread: dict[str, list[Path]] = {}
        functions.use_folder(folder)
        resolved = {path.resolve() for path in named}
        for path in definition_files(folder) if folder.is_dir() or not named else []:
            if not _is_module(path):
                self._unread.setdefault(path.stem, []).append(path)
            elif path.resolve() not in resolved:
                self._modules.append(path)
        for path in named:
            if not _is_module(path):
                self._unread.pop(path.stem, None)
            self._read(path)

    def read_all(self) -> None:
        self._read_modules()
        for name in list(self._unread):
            self.find(name)

    def find(self, name: str) -> Package | None:
        """Raises `ValueError` if there is none. None means that its file has mistakes."""
        for path in self._unread.pop(name, []):
            self._read(path)
        if name not in self.packages and name not in self._faulty:
            self._read_modules(defining=name)
        if name not in self.packages and name not in self._faulty:
            self._read_modules()
        if name in self._faulty:
            return None
        if name not in self.packages:
            known = [*self.packages, *self._unread]
            if (stem := Path(name).stem) in known:
                raise ValueError(f'Give its name, "{stem}", not its file.')
            raise ValueError(suggest(name, known, "Add it to the definitions."))
        return self.packages[name]

    def _read_modules(self, defining: str = "") -> None:
        """Importing a module may take seconds, so the likely ones can be tried first."""
        word = re.compile(rb"def\s+%s\b" % re.escape(defining.encode(errors="replace")))
        for path in list(self._modules):
            if not defining or (path.is_file() and word.search(path.read_bytes())):
                self._modules.remove(path)
                self._read(path)

    def _read(self, path: Path) -> None:
        reader = Reader(path, self.mistakes)
        if not _is_module(path):
            return self._add(path.stem, reader.yaml_package())
        place = path.parent.resolve() / path.stem
        is_inside = place.is_relative_to(self.folder)
        dotted = ".".join(place.relative_to(self.folder).parts) if is_inside else path.stem
        try:
            module = functions.import_module(dotted, path)
        except ValueError as error:
            return reader.complain(error.args[1], f"the module {error.args[0]}.")
        for name, function in functions.marked_functions(module):
            self._add(name, reader.function_package(function))
        return None

    def _add(self, name: str, package: Package | None) -> None:
        if package is None or package.source.faulty & {"parameters", "returns"}:
            self._faulty.add(name)  # so its callers cannot be judged
        if package and (first := self.packages.get(name)):
            why = f"is also defined at {first.source.at()}. Rename one of the two."
            self.mistakes.append(about(package, Mistake(None, why)))
        elif package:
            self.packages[name] = package
            self.unchecked.append(package)


def _is_module(path: Path) -> bool:
    return path.suffix.lower() == ".py"
