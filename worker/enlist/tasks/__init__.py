"""The kinds of task, one file each. Importing this package registers them all."""

import importlib
import pkgutil
from collections.abc import Collection
from pathlib import Path

from enlist.model.catalog import Catalog, load_catalog
from enlist.settings import HOME, Settings

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")


def load_packages(
    settings: Settings, only: Collection[str] | None = None, files: Collection[Path] = ()
) -> Catalog:
    return load_catalog(settings.definitions, [HOME, *settings.connections], only, files)
