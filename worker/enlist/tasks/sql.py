"""`sql` and `sql_file`: one statement or several. Results come from the last."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Self

from pydantic import model_validator

from enlist import sql
from enlist.errors import TaskError
from enlist.model.fields import Sql, Variable, Variables, check_sql
from enlist.model.reader import read_text
from enlist.model.task import Finder, Mistake, Task, sql_reads, task_kind
from enlist.tasks._step import Step
from enlist.transactions.procedure import Procedure
from enlist.values import Typed


class _Statements(Task):
    into: Variables = []
    """Variables for the columns of exactly one row."""
    rows: Variable | None = None
    """A variable for all the rows."""
    count: Variable | None = None
    """A variable for the number of rows affected."""
    autocommit: bool = False
    """Run outside any transaction, as VACUUM must."""

    @cached_property
    def statements(self) -> list[sql.Statement]:
        return []

    @property
    def is_autocommit(self) -> bool:
        return self.autocommit

    @model_validator(mode="after")
    def _has_distinct_targets(self) -> Self:
        if len(set(names := list(self.writes()))) < len(names):
            raise ValueError("it writes the same variable twice. Give each result its own name")
        return self

    def reads(self) -> Iterable[tuple[str, str]]:
        return sql_reads(self.kind, *self.statements)

    def writes(self) -> Iterable[str]:
        return [name for name in (*self.into, self.rows, self.count) if name]

    async def run(self, step: Step) -> None:
        *earlier, last = self.statements
        for statement in earlier:
            await step.db.execute(statement)
        binding, rows, tag = await step.db.execute(last, bool(self.into or self.rows))
        if self.count:
            affected = tag.rpartition(" ")[2]
            step.assign(self.count, Typed("int", int(affected) if affected.isdigit() else 0))
        if not binding or not (self.into or self.rows):
            return
        columns = dict(binding.columns)
        if not columns:
            raise _wrong(last, "The statement returns no columns. Add RETURNING, or use count.")
        if self.into:
            if len(binding.columns) != len(self.into):
                found = f"the statement returns {len(binding.columns)} columns"
                raise _wrong(last, f'"into" names {len(self.into)}, but {found}. Make them match.')
            if len(rows) != 1:
                found = f"the statement returned {len(rows) or 'none'}"
                raise _wrong(
                    last, f'"into" takes exactly one row, but {found}. For any number, use "rows".'
                )
            for name, value in zip(self.into, binding.read(rows[0]), strict=True):
                step.assign(name, value, is_from_sql=True)
        if self.rows:
            if len(columns) < len(binding.columns):
                raise _wrong(last, "Two columns have the same name. Rename one with AS.")
            values = [
                {n: v.value for n, v in zip(columns, binding.read(row), strict=True)}
                for row in rows
            ]
            step.assign(self.rows, Typed([columns], values))

    async def compile(self, procedure: Procedure) -> bool:
        *earlier, last = self.statements
        for statement in earlier:
            await procedure.execute(statement)
        if not self.into:
            await procedure.execute(last, self.count)
            return not self.rows
        columns = await procedure.fetch_row(last)
        for name, column in zip(self.into, columns, strict=False):
            procedure.assign(name, *column)
        if self.count:
            procedure.assign(self.count, "int", "1")
        return len(columns) == len(self.into) and not self.rows


def _wrong(statement: sql.Statement, why: str) -> TaskError:
    error = TaskError(why)
    error.add_note(statement.text)
    return error


@task_kind("sql")
class SqlTask(_Statements):
    sql: Sql
    """Values are bound, written :name."""

    def link(self, find: Finder) -> Iterable[Mistake]:
        self.statements.extend(sql.parse(self.sql))
        return ()


@task_kind("sql_file")
class SqlFile(_Statements):
    sql_file: str
    """Relative to the package's file."""

    def link(self, find: Finder) -> Iterable[Mistake]:
        path = Path(self.source.file).parent / self.sql_file
        try:
            self.statements.extend(sql.parse(check_sql(read_text(path))))
        except ValueError as error:
            yield Mistake("sql_file", f"names {path}, which {error}.")
