"""What every command does with bad input and interruptions, and what `enlist init` writes."""

import json
import os
import signal
import subprocess
import sys
import zipfile

import jsonschema
import pytest
from ruamel.yaml import YAML
from yarl import URL

from enlist.cli.main import COMMANDS
from enlist.local.process import ENLIST, free_port
from tests.project import REPOSITORY, Project

HELP = """
import sys
before = set(sys.modules)
from enlist.cli.main import enlist
for command in sys.argv[1:]:
    enlist([*command.split(), "--help"], standalone_mode=False)
print(*{name.partition(".")[0] for name in set(sys.modules) - before}, file=sys.stderr)
"""


@pytest.fixture
async def bare(tmp_path):
    """A folder with no settings and no servers."""
    project = Project(tmp_path, "", "", None)
    project.env.clear()
    yield project
    await project.close()


def imported_by_help(*commands):
    arguments = [sys.executable, "-c", HELP, *commands]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert done.stdout.count("Usage:") == len(commands)
    return set(done.stderr.split())


def test_help_imports_nothing_heavy():
    imported = imported_by_help("")
    assert imported - sys.stdlib_module_names == {"enlist", "click"}
    assert "asyncio" not in imported
    assert not imported_by_help(*COMMANDS) & {"pydantic", "aiohttp", "rich"}


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        ("migrate", {}, "No database is set. Set ENLIST_DATABASE_URL"),
        ("check", {"ENLIST_GRACE": "soon"}, "ENLIST_GRACE must be a duration"),
        ("worker --concurrency many", {}, "concurrency must be"),
        ("dev --http nowhere", {}, "--http must be HOST:PORT"),
        ("dev --definitions missing", {}, "Run `enlist init`"),
    ],
)
async def test_bad_input_exits_2_with_one_line(bare, arguments, variables, message):
    [line] = (await bare.enlist(*arguments.split(), env=variables, expect=2)).text.splitlines()
    assert message in line


@pytest.mark.parametrize("variable", ["ENLIST_DATABASE_URL", "ENLIST_BROKER_URL"])
@pytest.mark.parametrize("fault", ["port", "password"])
async def test_a_server_that_refuses_exits_3_with_its_address_and_no_password(
    project, variable, fault
):
    url = URL(project.env[variable]).with_password("hunter2")
    url = url.with_port(free_port()) if fault == "port" else url
    said = (await project.enlist("worker", env={variable: str(url)}, expect=3)).text
    assert ("PostgreSQL" if "DATABASE" in variable else "RabbitMQ") in said
    assert f"127.0.0.1:{url.port}" in said
    assert "hunter2" not in said


async def test_a_worker_with_a_broken_package_refuses_to_start(bare):
    bare.write("broken", "tasks:\n  - name: a\n    sqll: SELECT 1\n")
    said = (await bare.enlist("worker", expect=2)).err
    assert "broken.yaml:" in said
    assert '"sql"' in said


async def test_ctrl_c_is_quiet_and_rolls_back(project):
    await project.db.execute("CREATE TABLE marks (n int)")
    project.write("slow", "tasks: [{name: a, sql: 'INSERT INTO marks SELECT 1 FROM pg_sleep(99)'}]")
    sleeping = """SELECT count(*) FROM pg_stat_activity
                  WHERE wait_event = 'PgSleep' AND datname = current_database()"""
    running = await project.start("run", "slow")
    await project.until(sleeping, 1)
    assert (await running.stop(signal.SIGINT), running.log.strip()) == (130, "")
    await project.until(sleeping, 0)
    assert await project.column("SELECT * FROM marks") == []


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as pipe:
        command = [*ENLIST, "check", "--definitions", REPOSITORY / "definitions" / "shop"]
        assert subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE).stderr == b""


async def test_init_writes_a_valid_project_and_never_overwrites(bare):
    first = (await bare.enlist("init", "--json")).json
    assert "1 package, no mistakes" in (await bare.enlist("check")).out
    package = bare.definitions / "hello.yaml"
    schema = bare.definitions / package.read_text().splitlines()[0].partition("$schema=")[2]
    editor = jsonschema.Draft202012Validator(json.loads(schema.read_text()))
    document = YAML(typ="safe").load(package)
    assert editor.is_valid(document)
    assert not editor.is_valid({**document, "taks": []})

    package.write_text("mine")
    schema.unlink()
    second = (await bare.enlist("init", "--json")).json
    assert (len(first["written"]), second["written"]) == (4, ["enlist.schema.json"])
    assert package.read_text() == "mine"


def test_the_wheel_holds_every_file_of_the_package_and_the_shop(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=REPOSITORY,
        check=True,
        capture_output=True,
    )
    [wheel] = tmp_path.glob("*.whl")
    places = {"enlist": "worker/enlist", "enlist/local/shop": "definitions/shop"}
    wanted = {
        f"{inside}/{path.relative_to(REPOSITORY / folder)}"
        for inside, folder in places.items()
        for path in (REPOSITORY / folder).rglob("*.*")
        if path.suffix != ".pyc"
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if "dist-info" not in name} == wanted
    assert {"enlist/py.typed", "enlist/local/shop/place_order.yaml"} <= wanted
