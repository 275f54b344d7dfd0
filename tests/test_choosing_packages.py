"""How packages are found in the folder, of which a command reads no more than it needs."""

import sys

import pytest

from enlist.errors import PackageError
from enlist.settings import Settings
from enlist.tasks import load_packages


async def test_one_package_is_found_without_reading_or_importing_the_others(project):
    project.write("a_broken.py", "raise SystemExit('imported')")
    project.write("a_broken", "tasks: [")
    project.write("greetings.py", "import enlist\n@enlist.package\ndef greet(ctx): return 'hi'")
    assert (await project.run("greet")).result == "hi"
    await project.declare()
    await project.enlist("submit", "greet")


async def test_check_takes_names_and_files_and_run_says_that_it_takes_a_name(project):
    files = [project.write(name, "tasks: [{name: a, sql: SELECT 1}]") for name in "abc"]
    drawn = (await project.enlist("check", "a", files[1], "--json")).json
    assert sorted(tree["name"] for tree in drawn) == ["a", "b"]
    assert "There is no package" in (await project.enlist("check", "gone.yaml", expect=2)).err
    assert 'Give its name, "c"' in (await project.enlist("run", "definitions/c.yaml", expect=2)).err


def described(folder, file, description):
    (folder / file).parent.mkdir(parents=True)
    (folder / file).write_text(f"import enlist\n@enlist.package\ndef job(ctx): '{description}'")
    return load_packages(Settings(definitions=folder))["job"].package.description


@pytest.mark.parametrize("file", ["jobs.py", "north/daily/jobs.py"])
def test_another_folders_modules_take_the_place_of_those_before(tmp_path, monkeypatch, file):
    monkeypatch.setitem(sys.modules, "blocked", None)
    for name in ("first", "second"):
        assert described(tmp_path / name, file, name) == name
    assert sys.modules["blocked"] is None


@pytest.mark.parametrize(("file", "cure"), [("email.py", "file"), ("email/jobs.py", "folder")])
def test_a_file_or_folder_that_an_installed_module_hides_is_named(tmp_path, file, cure):
    with pytest.raises(PackageError, match=f'installed module "email". Rename the {cure}'):
        described(tmp_path / "definitions", file, "")
