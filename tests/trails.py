"""Packages whose tasks leave marks, so that a test can read what ran and committed, in order."""


def mark(name, keys=""):
    """A task, on one line, that inserts its name."""
    return f"""{{name: {name}, sql: "INSERT INTO marks (name) VALUES ('{name}')", {keys}}}"""


def outcomes(report):
    """Each task's outcome, by its path."""

    def below(task):
        for child in (*task["tasks"], *task["on_error"]):
            yield child["path"], child["outcome"]
            yield from below(child)

    return dict(below(report.attempt.tree()))


async def with_trail(project):
    """The project, with `marks()`, and with `mend()`, which puts a row into `mended`."""
    await project.db.execute("CREATE TABLE marks (n serial, name text); CREATE TABLE mended ()")
    project.marks = lambda: project.column("SELECT name FROM marks ORDER BY n")
    project.mend = lambda: project.db.execute("INSERT INTO mended DEFAULT VALUES")
    return project
