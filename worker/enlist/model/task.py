"""What every task has, and the register of the kinds of task."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr

from enlist import sql
from enlist.model import templates
from enlist.model.fields import (
    Expression,
    Isolation,
    Model,
    Text,
    Timeout,
    TransactionOption,
    as_list,
)

if TYPE_CHECKING:
    from enlist.model.package import Package

Constraint = Literal["success", "failure", "completion"]
_Edge = str | dict[str, Constraint]
# Gives None for a package whose file has mistakes, and raises `ValueError` for an unknown one.
Finder = Callable[[str], "Package | None"]


class Source(NamedTuple):
    """Where something was written: its file, its first line, and the line of each key."""

    file: str = ""
    line: int = 1
    lines: dict[Any, int] | None = None
    # Keys whose mistakes are already told. Nothing that depends on them can be judged.
    faulty: frozenset[str] = frozenset()
    doubtful: frozenset[str] = frozenset()  # variables that those keys may have meant to make

    def at(self, key: str | None = None) -> str:
        return f"{self.file}:{(self.lines or {}).get(key, self.line)}"


class Written(Model):
    _source: Source = PrivateAttr(default=Source())

    @property
    def source(self) -> Source:
        return self._source


class Mistake(NamedTuple):
    """`message` continues a sentence about the task or the package."""

    key: str | None
    message: str


def _edges(value: Any) -> Any:
    if not isinstance(value := as_list(value), list):
        return value
    edges: dict[Any, Any] = {}
    for item in value:
        edges |= item if isinstance(item, dict) else {str(item): "success"}
    return edges


def _task_name(name: str) -> str:
    if not re.fullmatch(r"[^/#\x00-\x1f]+", name) or len(name.encode()) > 64:
        raise ValueError('must have 1 to 64 bytes, and no "/" or "#"')
    if name == "on_error":
        raise ValueError('cannot be "on_error", which names the handlers. Choose another')
    return name


class Task(Written):
    """A kind of task subclasses this: its fields are its keys, and `run` is its behaviour."""

    kind: ClassVar[str] = ""

    name: Annotated[Text, AfterValidator(_task_name)] = ""
    """Unique among its siblings. Checkpoints are kept under it."""
    description: Text | None = None
    transaction: TransactionOption = "supported"
    isolation: Isolation | None = None
    """Counts where a transaction starts."""
    connection: str | None = None
    """The database; a container passes it on to its tasks."""
    after: Annotated[
        dict[str, Constraint] | None,
        BeforeValidator(_edges, json_schema_input_type=_Edge | list[_Edge]),
    ] = None
    """The siblings to wait for. Without it, a task follows the one above."""
    join: Literal["all", "any"] = "all"
    when: Expression | None = None
    """A SQL condition. If it is false, the task is skipped."""
    disabled: bool = False
    timeout: Timeout | None = None
    checkpoint: bool | None = None
    fail_package: bool = False
    continue_on_error: bool = False

    @property
    def callee(self) -> str | None:
        """The package that runs inside this task."""
        return None

    @property
    def is_autocommit(self) -> bool:
        return False

    def link(self, find: Finder) -> Iterable[Mistake]:
        """Resolve the files, functions and packages that the task names."""
        return ()

    def reads(self) -> Iterable[tuple[str, str]]:
        """Each key that uses a variable, with the reference as written: `:name` or `$name`."""
        return ()

    def writes(self) -> Iterable[str]:
        return ()

    def connections(self) -> Iterable[tuple[str, str]]:
        """Each key that names a connection, with that name."""
        return [("connection", self.connection)] if self.connection else []

    async def run(self, step: Any) -> object:
        """Do the work, or raise. What it returns is kept with its checkpoint, as evidence."""
        raise NotImplementedError

    async def is_still_done(self, step: Any, evidence: Any) -> bool:
        """Whether a checkpoint still holds on this machine."""
        return True

    async def compile(self, procedure: Any) -> bool:
        """Add the task to a batch procedure. False keeps its package on the ordinary path."""
        return False


class Container(Task):
    repeats: ClassVar[bool] = False

    tasks: list[Task] = Field(min_length=1)
    parallel: bool = False
    """Tasks without `after` start at once."""
    on_error: list[Task] = []
    """Runs after every failed attempt, outside the transaction."""

    def provides(self) -> Iterable[str]:
        """The variables that exist only inside it."""
        return ()

    async def run(self, step: Any) -> None:
        await step.run_children()

    async def compile(self, procedure: Any) -> bool:
        if not self.repeats:
            await procedure.children()
        return not self.repeats


KINDS: dict[str, type[Task]] = {}
K = TypeVar("K", bound=type[Task])


def task_kind(key: str) -> Callable[[K], K]:
    """Register the kind of task that has this key."""

    def register(kind: K) -> K:
        kind.kind = key
        KINDS[key] = kind
        return kind

    return register


def sql_reads(key: str, *statements: sql.Statement) -> Iterator[tuple[str, str]]:
    return ((key, f":{name}") for statement in statements for name in statement.references)


def template_reads(**keys: Any) -> Iterator[tuple[str, str]]:
    for key, template in keys.items():
        yield from ((key.rstrip("_"), f"${name}") for name in templates.references(template))
