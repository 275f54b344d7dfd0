"""A project with dead letters. Its worker and commands run in this process, which is quicker."""

import asyncio

import pytest
from click.testing import CliRunner

from enlist.cli.main import enlist
from enlist.errors import EnlistError
from enlist.runtime.worker import Worker
from enlist.tasks import load_packages
from tests.project import Finished

TABLES = """
    CREATE TABLE payments (id bigint, amount numeric, note text);
    CREATE TABLE steps (name text);
    CREATE TABLE switch (divisor int);
    INSERT INTO switch VALUES (0);
"""
PAY = """
    retry: {attempts: 2, delays: [0s]}
    isolation: read_committed
    parameters: {id: int, amount: {type: decimal, default: 1}, note: {type: text, default: ""}}
    tasks:
      - {name: record, sql: "INSERT INTO payments VALUES (:id, :amount, :note)"}
      - {name: check, when: ":amount < 0", reject: "Payment ${id} is negative. ${note}"}
      - {name: divide, sql: SELECT 1 / divisor FROM switch}
"""
STAGED = """
    transaction: not_supported
    retry: {attempts: 1}
    parameters: {n: int}
    tasks:
      - {name: first, sql: "INSERT INTO steps VALUES ('first')"}
      - name: second
        transaction: required
        tasks:
          - {name: write, sql: "INSERT INTO steps VALUES ('second ' || :n)"}
          - {name: divide, sql: SELECT 1 / divisor FROM switch}
"""


class Morgue:
    def __init__(self, project):
        self.project, self.db, self.column = project, project.db, project.column

    async def work(self):
        settings = self.project.settings
        await Worker(settings, load_packages(settings)).run(burst=True)

    async def pay(self, *numbers, **parameters):
        """Run the job `pay-<n>` for each number."""
        jobs = [
            {"id": f"pay-{n}", "package": "pay", "parameters": {"id": n, **parameters}}
            for n in numbers
        ]
        await self.project.publish(*jobs)
        await self.work()

    async def mend(self):
        await self.db.execute("UPDATE switch SET divisor = 1")

    async def dead(self, *arguments, expect=0, input=None, env=None):
        env = self.project.env | (env or {})
        result = await asyncio.to_thread(
            CliRunner().invoke, enlist, ["dead", *map(str, arguments)], input, env, color=True
        )
        finished = Finished(result.exit_code, result.stdout, result.stderr)
        if isinstance(error := result.exception, EnlistError):
            finished.code, finished.err = error.exit_code, str(error)
        elif isinstance(error, Exception):
            raise error
        assert finished.code == expect, finished.text
        return finished

    async def states(self):
        return await self.column("SELECT state FROM enlist.dead_letters ORDER BY id")

    async def paid(self):
        return await self.column("SELECT id FROM payments ORDER BY id")


@pytest.fixture
async def morgue(project):
    await project.db.execute(TABLES)
    project.write("pay", PAY)
    project.write("staged", STAGED)
    return Morgue(project)
