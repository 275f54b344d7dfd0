"""The manual's links, and the examples that install Enlist or need more than its own commands."""

import argparse
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from enlist.local.process import free_port, is_listening
from tests.campaign.__main__ import main as campaign
from tests.manual import blocks, succeeds
from tests.project import REPOSITORY, Project, eventually

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def anchors(page):
    """As GitHub makes them from the headings."""
    found = tokens(page)
    titles = [found[n + 1].content for n, token in enumerate(found) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    inline = [child for token in tokens(page) for child in token.children or ()]
    targets = [child.attrGet("href") or child.attrGet("src") for child in inline]
    return [target for target in targets if target and "://" not in target]


def leads_somewhere(page, link):
    file, _, anchor = link.partition("#")
    target = page.parent / file if file else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_every_link_leads_to_a_file_and_a_heading():
    found = [(page, link) for page in PAGES for link in links(page)]
    assert [(page.name, link) for page, link in found if not leads_somewhere(page, link)] == []
    assert {f"docs/{page.name}" for page in PAGES[1:]} <= set(links(PAGES[0]))


def test_the_campaigns_command_line_is_one_that_it_takes():
    page = REPOSITORY / "docs" / "guarantees.md"
    [line] = [token.content for token in tokens(page) if token.type == "code_block"]
    arguments = shlex.split(line.removeprefix("uv run python -m tests.campaign"))
    given = campaign.make_context("campaign", arguments).params
    assert f"| Jobs | {given['jobs']:,}," in page.read_text()
    assert f"| Faults | {given['faults']}:" in page.read_text()


def test_each_benchmark_is_on_its_page_with_options_that_it_takes(monkeypatch):
    page = (REPOSITORY / "docs" / "performance.md").read_text()
    commands = [shlex.split(line) for line in re.findall(r"`(benchmarks\..*?)`", page)]
    programs = [p for p in REPOSITORY.glob("benchmarks/*.py") if "__main__" in p.read_text()]
    helpers = {"distance", "produce"}
    expected = {f"benchmarks.{p.stem}" for p in programs if p.stem not in helpers}
    assert {command[0] for command in commands} == expected

    parse = argparse.ArgumentParser.parse_args
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", lambda self: sys.exit(parse(self)))
    monkeypatch.chdir(REPOSITORY)
    for command in commands:
        monkeypatch.setattr(sys, "argv", command)
        with pytest.raises(SystemExit) as stopped:
            runpy.run_path(command[0].replace(".", "/") + ".py", run_name="__main__")
        assert isinstance(stopped.value.code, argparse.Namespace), command


def test_the_guide_lists_the_extras_that_there_are():
    extras = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    page = (REPOSITORY / "docs" / "getting-started.md").read_text()
    cells = re.findall(r"^\| (`.*?`) \|", page, re.MULTILINE)
    assert set(re.findall(r"\w+", " ".join(cells))) == set(extras["optional-dependencies"])


@pytest.mark.parametrize("way", ["in a clone", "from anywhere"])
async def test_the_guides_install_command_gives_a_working_enlist(tmp_path, way):
    clone, environment = tmp_path / "clone", tmp_path / "environment"
    for name in ("worker", "definitions"):
        shutil.copytree(REPOSITORY / name, clone / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(REPOSITORY / name, clone)
    user = Project(tmp_path, "", "", None)
    user.env = {"VIRTUAL_ENV": str(environment), "GIT_CONFIG_GLOBAL": "/dev/null"}
    commit = "git -c user.name=test -c user.email=test@localhost commit -m test"
    await succeeds(user, "sh", "-ec", f"cd clone; git init; git add .; {commit}")

    # The libraries are borrowed from the tests' own environment, so that no index is asked.
    await succeeds(user, "uv", "venv", "--python", sys.executable, environment)
    [site] = environment.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    [line] = [line for line in blocks("getting-started.md")[0][1].splitlines() if way in line]
    command = shlex.split(line.replace("<repository URL>", clone.as_uri()), comments=True)
    borrowing = "--no-index", "--no-deps", "--no-build-isolation", "--no-cache"
    await succeeds(user, "uv", "--directory", clone, *command, *borrowing)
    shutil.rmtree(clone)

    where = "import enlist; print(enlist.__file__)"
    found = await succeeds(user, environment / "bin/python", "-c", where)
    assert Path(found).parent.samefile(site / "enlist")
    await succeeds(user, environment / "bin/enlist", "init")
    assert "1 package, no mistakes" in await succeeds(user, environment / "bin/enlist", "check")
    shop = "--definitions", site / "enlist/local/shop"
    assert "no mistakes" in await succeeds(user, environment / "bin/enlist", "check", *shop)


async def test_the_warehouse_fills_from_the_file_server_that_its_page_starts(project):
    shutil.copytree(REPOSITORY / "definitions/warehouse", project.definitions / "warehouse")
    port = free_port()
    serve, rest = blocks("data-tasks.md", "sh")[0][1].replace("8000", str(port)).split(" &\n")
    command = [sys.executable, *shlex.split(serve.removeprefix("python "))]
    with subprocess.Popen(command, cwd=project.folder) as server:  # noqa: ASYNC220
        try:
            await eventually(lambda: is_listening(port))
            assert 'Result: {"sales":4}' in await succeeds(project, "sh", "-ec", rest)
        finally:
            server.terminate()
    assert await project.column("SELECT value FROM warehouse.sales_rejects") == ["two"]
