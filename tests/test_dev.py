"""`enlist dev`, met by way of docs/getting-started.md."""

import json
import re
import shlex
import signal
import subprocess
import sys
from decimal import Decimal

import aiohttp
import psycopg
import pytest

from enlist.settings import DEV_FILE
from tests.manual import blocks
from tests.project import Project, eventually

SHIP = """
tasks:
  - {name: ship, connection: fulfilment, sql: "CREATE TABLE shipped AS SELECT 'tea' AS what"}
"""


async def follow(user, page):
    """Do what the page says, and return the `enlist dev` that it leaves running."""
    for language, text in blocks(page):
        if language == "yaml":
            (user.folder / text.split()[1]).write_text(text)
        elif language == "python":
            subprocess.run([sys.executable, "-c", text], cwd=user.folder, check=True)  # noqa: ASYNC221
        for line in re.findall(r"^enlist (.*)", text, re.MULTILINE):
            if line == "dev":
                dev = await user.start("dev", "--http", "127.0.0.1:0")
                await dev.logs("is ready")
            else:
                await user.enlist(*shlex.split(line, comments=True), expect=int("exits 1" in line))
            if line == "check":
                await dev.logs("Packages: 3.")
    return dev


def column(url, query):
    with psycopg.connect(url) as db:
        return [value for (value,) in db.execute(query)]


@pytest.fixture
async def user(tmp_path):
    project = Project(tmp_path, "", "", None)
    project.env.clear()
    yield project
    await project.close()


@pytest.mark.timeout(300)
async def test_a_newcomer_follows_the_guide_breaks_a_file_and_adds_a_database(user):
    dev = await follow(user, "getting-started.md")
    file = user.folder / DEV_FILE

    def settings():
        return json.loads(file.read_text())["settings"]

    home = settings()["database_url"]
    balances = "SELECT balance FROM accounts ORDER BY id"
    await eventually(lambda: column(home, balances), [Decimal(30), Decimal(70)])
    assert file.stat().st_mode & 0o777 == 0o600
    assert (file.parent / ".gitignore").read_text() == "*\n"

    user.write("ship", "tasks: [{name: ship, sqll: SELECT 1}]")
    await dev.logs("ship.yaml:1")
    assert "Hello, world" in (await user.enlist("submit", "hello", "--wait")).out
    user.write("ship", SHIP)
    await dev.logs("Packages: 4.")
    await user.enlist("submit", "ship", "--wait")
    assert column(settings()["connections"]["fulfilment"], "SELECT * FROM shipped") == ["tea"]
    console = re.search(r"console is at (\S+)", dev.log)[1]
    async with aiohttp.request("GET", f"{console}/packages?name=ship") as page:
        assert "fulfilment" in await page.text()

    assert await dev.stop(signal.SIGINT) == 0
    assert not file.exists()
    assert "Traceback" not in dev.log
    with pytest.raises(psycopg.OperationalError):
        column(home, balances)
