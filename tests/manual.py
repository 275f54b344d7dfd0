"""The examples in the docs, for the tests that run them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import anyio

from tests.project import REPOSITORY


def blocks(page, language=r"\w+"):
    """A page's fenced blocks, in order, each as its language and its text."""
    text = (REPOSITORY / "docs" / page).read_text()
    return re.findall(rf"^```({language})\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


async def succeeds(project, *command, **env):
    """The output of a command that a reader types in the project's folder."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTEST", "ENLIST_TEST"))}
    done = await anyio.run_process(
        command,
        cwd=project.folder,
        env=inherited | project.env | {"PATH": path} | env,
        stderr=subprocess.STDOUT,
        check=False,
    )
    assert done.returncode == 0, done.stdout.decode()
    return done.stdout.decode()
