"""`copy`: a query's rows into a table. Within one connection they never leave the server."""

from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from functools import lru_cache, partial
from typing import Literal

import anyio
from asyncpg.types import Attribute, Type
from pydantic import Field, field_validator

from enlist import sql
from enlist.delimited.copying import copy_in
from enlist.delimited.options import TableName
from enlist.delimited.table import Table, find_table
from enlist.errors import TaskError, suggest
from enlist.model.fields import Sql, Variable
from enlist.model.task import Task, sql_reads, task_kind
from enlist.store.sessions import Session
from enlist.tasks._step import Step
from enlist.transactions import binding, casts
from enlist.values import Typed

# asyncpg drops the rows that arrive just before a notice.
QUIET = {"client_min_messages": "error"}
# Text that the target reads the same way, whatever its own settings.
PORTABLE = {"DateStyle": "ISO", "IntervalStyle": "postgres", "extra_float_digits": "3"}
SWAP_SETTING = "SELECT current_setting($1), set_config($1, $2, true)"


@task_kind("copy")
class Copy(Task):
    query: Sql = Field(alias="copy")
    """One query. Its columns fill the table's columns of the same names."""
    from_: str | None = Field(None, alias="from")
    """The connection that runs the query; by default the task's own, which has the table."""
    table: TableName
    count: Variable | None = None
    """A variable for the number of rows copied."""

    @field_validator("query")
    @classmethod
    def _is_one_query(cls, text: str) -> str:
        first, *others = sql.parse(text)
        if others or not first.is_query:
            raise ValueError("must be one query, such as SELECT * FROM orders")
        return text

    def reads(self) -> Iterable[tuple[str, str]]:
        return sql_reads("copy", _parsed(self.query))

    def writes(self) -> Iterable[str]:
        return [self.count] if self.count else []

    def connections(self) -> Iterable[tuple[str, str]]:
        return [*super().connections(), *([("from", self.from_)] if self.from_ else [])]

    async def run(self, step: Step) -> None:
        target, source = await step.db.session(), await step.db.session(self.from_)
        progress = partial(step.db.journal.on_progress, step.node.label)
        progress(0, None)
        statement = _parsed(self.query)
        values = {name: binding.outgoing(step.lookup(name)) for name in statement.references}
        bound = await binding.bind(source, statement, values, wants_rows=False)
        table = await find_table(target, self.table)
        names = _match(columns := bound.prepared.get_attributes(), table)
        insert = f"INSERT INTO {self.table} ({names}) OVERRIDING SYSTEM VALUE"
        if source is target:
            text = sql.around(statement.text, f"{insert} SELECT *")
            _, _, tag = await binding.execute(target, _parsed(text), step.lookup, False)
            count = int(tag.split()[-1])
            progress(0, 0)
        else:
            wanted = (await target.prepare(f"SELECT {names} FROM {self.table}")).get_attributes()
            # The target refuses here what an assignment would, such as an integer for a boolean.
            await target.prepare(f"{insert} SELECT {', '.join(map(_sample, columns, wanted))}")
            select = ", ".join(map(partial(_cast, target.get_settings().TimeZone), columns, wanted))
            is_binary = all(_is_built_in(column.type) for column in (*columns, *wanted))
            async with _set(source, QUIET if is_binary else QUIET | PORTABLE):
                literals = {n: await _literal(source, bound.sent(n, v)) for n, v in values.items()}
                text = sql.around(bound.render(literals.__getitem__), f"SELECT {select}")
                count = await _pipe(source, text, target, table, columns, is_binary, progress)
        if self.count:
            step.assign(self.count, Typed("int", count))


@lru_cache(maxsize=1024)  # sessions know their prepared statements by identity
def _parsed(query: str) -> sql.Statement:
    return sql.parse(query)[0]


def _match(columns: tuple[Attribute, ...], table: Table) -> str:
    names = [column.name for column in columns]
    if not names:
        raise TaskError("The query returns no columns. Select some, or add RETURNING.")
    for name in names:
        if name not in table.fields:
            cure = suggest(name, table.fields, f"It has {', '.join(table.fields)}.")
            raise TaskError(
                f'Table "{table.name}" has no column "{name}". {cure} Rename it with AS.'
            )
        if names.count(name) > 1:
            raise TaskError(f'The query has two columns named "{name}". Keep one.')
    return ", ".join(map(sql.quote_name, names))


def _is_built_in(kind: Type) -> bool:
    """Whether its values mean the same in every database. Others travel as text."""
    return kind.schema == "pg_catalog" and not kind.name.startswith(("reg", "aclitem"))


def _name(kind: Type) -> str:
    # Quoted, since a bare char or bit has a length of 1.
    return sql.quote_name(kind.name.removesuffix("[]")) + "[]" * kind.name.endswith("[]")


def _sample(column: Attribute, wanted: Attribute) -> str:
    are_known = _is_built_in(column.type) and _is_built_in(wanted.type)
    return f"NULL::{_name(column.type)}" if are_known else "NULL"


def _cast(zone: str, column: Attribute, wanted: Attribute) -> str:
    """Without a length, which would truncate: the target applies that, and refuses instead."""
    value, kinds = sql.quote_name(column.name), (column.type.name, wanted.type.name)
    if not (_is_built_in(column.type) and _is_built_in(wanted.type)):
        return value
    # An assignment would use the target's time zone.
    if kinds in (("date", "timestamptz"), ("timestamp", "timestamptz")):
        value = f"timezone({sql.quote_text(zone)}, {value}::timestamp)"
    elif kinds[0] == "timestamptz" and kinds[1] in ("date", "time", "timestamp"):
        value = f"timezone({sql.quote_text(zone)}, {value})"
    return f"{value}::{_name(wanted.type)}"


async def _literal(source: Session, value: Typed) -> str:
    """COPY takes no parameters, so the value is bound here, and the server quotes it."""
    query = f"SELECT quote_nullable($1::{casts.sent_as(value.type)})"
    return str(await source.fetchval(query, binding.to_server(value)))


@asynccontextmanager
async def _set(session: Session, settings: dict[str, str]) -> AsyncIterator[None]:
    before = {name: await session.fetchval(SWAP_SETTING, name, to) for name, to in settings.items()}
    yield  # After a failure, the rollback restores them.
    for name, value in before.items():
        await session.execute(SWAP_SETTING, name, value)


async def _pipe(
    source: Session,
    query: str,
    target: Session,
    table: Table,
    columns: tuple[Attribute, ...],
    is_binary: bool,
    progress: Callable[[int, int | None], None],
) -> int:
    """Neither COPY is `watched`: each may wait long for the other, and would look silent."""
    form: Literal["binary", "text"] = "binary" if is_binary else "text"
    send, receive = anyio.create_memory_object_stream[bytes](4)
    errors: list[Exception] = []

    def on_notice(_: object, notice: object) -> None:
        errors.append(TaskError(f'The query says "{notice}" amid its rows. Use RAISE NOTICE.'))

    async def put(block: bytes) -> None:
        # Raised here after the last row, it would hang asyncpg. The next await raises it again.
        with suppress(anyio.get_cancelled_exc_class()):
            await send.send(block)

    async def read() -> None:
        source.add_log_listener(on_notice)
        with send:
            try:
                await source.copy_from_query(query, output=put, format=form)
            except Exception as error:
                errors.append(error)
            finally:
                source.remove_log_listener(on_notice)

    async def blocks() -> AsyncIterator[bytes]:
        done = 0
        async for block in receive:
            progress(done := done + len(block), None)
            yield block
        if errors:
            raise errors[0]
        progress(done, done)

    with receive:
        async with anyio.create_task_group() as group:
            group.start_soon(read)
            try:
                names = [column.name for column in columns]
                return await copy_in(target, table, blocks(), columns=names, format=form)
            except Exception as error:  # raised below, or the group would wrap it
                errors.append(error)
                group.cancel_scope.cancel()
    raise errors[0]
