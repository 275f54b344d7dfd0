"""A command about one package reads no more of the folder than it needs."""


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
