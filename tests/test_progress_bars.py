"""Commands that move much data draw a bar on a terminal, and nowhere else."""

import os
import pty
import subprocess
from contextlib import suppress

from anyio import to_thread

from enlist.local.process import ENLIST
from tests.file_servers import Site, http_server

BAR = "━"
MOVE = """
    tasks:
      - {name: fetching, download: "${env.SITE}/served.csv", to: fetched.csv}
      - {name: loading, load: fetched.csv, table: numbers}
      - {name: copying, copy: TABLE numbers, table: numbers}
"""


def on_a_terminal(project, *arguments):
    """What a command draws on its standard error."""
    screen, terminal = pty.openpty()
    env = os.environ | project.env | {"TERM": "xterm", "COLUMNS": "100", "PYTHONUTF8": "1"}
    drawn = b""
    with subprocess.Popen(
        [*ENLIST, *arguments], cwd=project.folder, env=env, stderr=terminal
    ) as command:
        os.close(terminal)
        with open(screen, "rb", buffering=0) as file, suppress(OSError):  # Linux's end of file
            while chunk := file.read(4096):
                drawn += chunk
    assert command.returncode == 0, drawn.decode()
    return drawn.decode()


async def test_run_draws_a_bar_for_each_data_task(project):
    await project.db.execute("CREATE TABLE numbers (n int)")
    (project.folder / "served.csv").write_text("n\n1\n2\n")
    project.write("move", MOVE)
    with http_server(Site(project.folder)) as project.env["SITE"]:
        drawn = await to_thread.run_sync(on_a_terminal, project, "run", "move")
        assert (await project.enlist("run", "move")).err == ""
    bars = " ".join(line for line in drawn.splitlines() if BAR in line)
    assert [task for task in ("fetching", "loading", "copying") if task not in bars] == []


async def test_submit_draws_a_bar_for_a_file(project):
    project.write("nothing", "tasks: [sql: SELECT 1]")
    (project.folder / "jobs.jsonl").write_text("{}\n" * 3)
    command = "submit", "nothing", "--from", "jobs.jsonl"
    drawn = await to_thread.run_sync(on_a_terminal, project, *command)
    assert BAR in drawn
    assert "3/3" in drawn
    assert BAR not in (await project.enlist(*command)).text
