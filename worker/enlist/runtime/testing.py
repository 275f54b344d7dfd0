"""`enlist.run`: one attempt at a package, for a test, with no broker.

Its database writes are real. Its messages are real outbox rows too, so that they share the
transaction's fate, but a trigger turns them aside before any worker can see them.
"""

import asyncio
from collections.abc import Callable, Coroutine, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar
from uuid import uuid4

import asyncpg

from enlist.errors import EnlistError, InputError, JobFailed, suggest
from enlist.model.plan import Node, Plan
from enlist.model.task import Task
from enlist.runtime.attempts import Runner
from enlist.runtime.once import run_once
from enlist.settings import HOME, Settings, load_settings
from enlist.store.sessions import Databases
from enlist.tasks import load_packages
from enlist.tasks.python import Python
from enlist.values import from_json

__tracebackhide__ = True  # pytest then shows the line of the test

T = TypeVar("T")
Named: TypeAlias = str | Callable[..., Any]

COLLECT = """
    WITH taken AS (DELETE FROM enlist.rehearsed WHERE rehearsal = $1 RETURNING (message).*)
    SELECT message_id, package, exchange, routing_key, body FROM taken ORDER BY id
"""


@dataclass(frozen=True)
class Sent:
    """A message that would have been sent. Only a job has a `package` and `parameters`."""

    id: str
    package: str | None
    exchange: str
    routing_key: str | None
    body: Any

    @property
    def parameters(self) -> Any:
        return self.body["parameters"] if self.package else None


@dataclass(frozen=True)
class Run:
    id: str
    result: Any
    tasks: dict[str, str]
    """Each task's outcome by its path, such as "done", "skipped", "failed" or "rolled back"."""
    messages: list[Sent]
    error: str | None
    failed_task: str | None


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    """On a loop and a thread of its own, since the caller's thread may have a loop already."""
    with ThreadPoolExecutor(1) as thread:
        future = thread.submit(asyncio.run, coroutine)
    if isinstance(error := future.exception(), EnlistError | asyncpg.PostgresError):
        raise error.with_traceback(None)  # its text says it all, and the frames are the thread's
    return future.result()


def run(package: Named, parameters: Mapping[str, Any] | None = None, **options: Any) -> Run:
    """`run_async`, blocking."""
    return finish(run_async(package, parameters, **options))


async def run_async(
    package: Named,
    parameters: Mapping[str, Any] | None = None,
    *,
    stubs: Mapping[str, Any] | None = None,
    id: str | int | None = None,
    check: bool = True,
    settings: Settings | None = None,
) -> Run:
    """A failure raises `JobFailed`, unless `check` is false.

    `stubs` replaces tasks, named by path, name or "module:function", with a function, a value
    to return or an exception to raise.
    """
    name, rehearsal = package if isinstance(package, str) else package.__name__, uuid4().hex
    settings = settings or load_settings()
    catalog = load_packages(settings, only=[name])
    _stub(catalog[name], stubs or {})
    url = settings.databases[HOME]
    marked = f"{url}{'&' if '?' in url else '?'}enlist.rehearsal={rehearsal}"
    runner = Runner(replace(settings, database_url=marked), catalog)
    report = await run_once(runner, name, dict(parameters or {}), rehearsal if id is None else id)
    async with Databases(settings) as databases, databases.home.session() as db:
        rows = await db.fetch(COLLECT, rehearsal)
    failure = report.attempt.failure
    if failure and check:
        error = JobFailed(f'"{name}" failed in "{failure.task or name}": {failure.error}')
        error.add_note(failure.detail or "")
        raise error
    return Run(
        report.job.id,
        report.result,
        dict(_outcomes(report.attempt.tree() or {"tasks": [], "on_error": []})),
        [Sent(row[0], row[1], row[2], row[3], from_json(row[4])) for row in rows],
        failure.error if failure else None,
        failure.task if failure else None,
    )


def _outcomes(tree: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for task in tree["tasks"] + tree["on_error"]:
        yield task["path"], task["outcome"]
        yield from _outcomes(task)


def _stub(plan: Plan, stubs: Mapping[str, Any]) -> None:
    named: dict[str, dict[str, Node]] = {}
    for node in list(plan.root.walk())[1:]:
        for key in (node.label, node.task.name, getattr(node.task, "python", node.label)):
            named.setdefault(key, {})[node.path] = node
    for key, stub in stubs.items():
        if key not in named:
            cure = suggest(key, named, f"It has: {', '.join(named)}.")
            raise InputError(f'"{plan.package.name}" has no task "{key}" to stub. {cure}')
        for node in named[key].values():
            _replace(node, stub)


def _replace(node: Node, stub: Any) -> None:
    is_error = issubclass(stub if isinstance(stub, type) else type(stub), BaseException)

    async def constant(*_: object, **__: object) -> Any:
        if is_error:
            raise stub
        return stub

    if not isinstance(task := node.task, Python):
        shared = {key: getattr(task, key) for key in Task.model_fields}
        given, into = getattr(task, "with_", {}), list(task.writes())
        task = Python.model_construct(**shared, python="The stub", with_=given, into=into)
        node.task, node.is_leaf, node.children = task, True, []
    task.use(stub if callable(stub) and not is_error else constant)
