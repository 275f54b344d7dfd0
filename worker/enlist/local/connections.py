"""Which databases packages need. `enlist dev` asks this in a new process."""

import json
import sys
from pathlib import Path

import enlist.tasks  # noqa: F401  # registers the kinds of task
from enlist.errors import EnlistError
from enlist.model.catalog import load_catalog


def named_connections(folder: Path, only: list[str] | None = None) -> list[str]:
    plans = load_catalog(folder, None, only).values()
    nodes = (node for plan in plans for node in plan.root.walk())
    return sorted({name for node in nodes for _, name in node.task.connections()})


if __name__ == "__main__":
    try:
        print(f"\n{json.dumps(named_connections(Path(sys.argv[1])))}")
    except EnlistError as mistake:
        sys.exit(str(mistake))
