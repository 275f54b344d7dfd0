"""A package's plan: its tasks as a tree, each with its place in a transaction and its edges.

The engine runs this tree, the checks inspect it and `enlist check` draws it, so the three agree.
Only the immediate parent's transaction counts.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal, NamedTuple

from enlist.model.package import DEFAULT_TIMEOUT, Package
from enlist.model.task import Constraint, Container, Task
from enlist.settings import HOME

MAX_NODES = 20_000
MAX_DEPTH = 32


class Role(StrEnum):
    STARTS = "starts"
    JOINS = "joins"
    OUTSIDE = "outside"


# By the task's option, and whether its parent has a transaction.
ROLES = {
    ("required", True): Role.JOINS,
    ("required", False): Role.STARTS,
    ("supported", True): Role.JOINS,
    ("supported", False): Role.OUTSIDE,
    ("not_supported", True): Role.OUTSIDE,
    ("not_supported", False): Role.OUTSIDE,
}
LEVELS = {
    "serializable": "serializable",
    "snapshot": "repeatable read",
    "repeatable_read": "repeatable read",
    "read_committed": "read committed",
    "read_uncommitted": "read committed",
}


class Edge(NamedTuple):
    """`follows` is the edge from the task above, which a skipped or tolerated task also meets."""

    source: str
    constraint: Constraint | Literal["follows"]


class TooLarge(Exception):
    pass


@dataclass(slots=True, eq=False)
class Node:
    task: Task
    package: Package
    path: str = ""
    role: Role = Role.OUTSIDE
    stated_isolation: str | None = None  # the nearest, for a lone task's small transaction
    connection: str = HOME
    timeout: float | None = None
    is_enclosed: bool = False  # some container above it has a transaction
    is_handler: bool = False  # part of an `on_error`
    is_tolerant: bool = False  # `continue_on_error`, on it or above it, ends its failure's rise
    is_sheltered: bool = False  # the same, for a failure of its whole package
    keeps: bool = True  # work done here outside a transaction is checkpointed
    edges: list[Edge] = field(default_factory=list)
    children: "list[Node]" = field(default_factory=list)
    handlers: "list[Node]" = field(default_factory=list)
    is_leaf: bool = True
    is_chained: bool = False  # it and its siblings simply follow one another
    has_checkpoint: bool = False
    begins_late: bool = False  # work below it runs outside its transaction
    keeps_failure: bool = False  # a final one is checkpointed, because tasks run on after it
    remembers: bool = False  # a checkpoint of any kind can lie at or below its path

    @property
    def label(self) -> str:
        """The task as errors name it."""
        return self.path[1:] or self.package.name

    @property
    def level(self) -> str:
        """The isolation level, if this node begins a transaction."""
        stated = self.task.isolation if self.role is Role.STARTS else self.stated_isolation
        return LEVELS[stated or "serializable"]

    def walk(self) -> "Iterator[Node]":
        yield self
        for child in (*self.children, *self.handlers):
            yield from child.walk()


@dataclass(slots=True, eq=False)
class Plan:
    package: Package
    root: Node
    # All of it is one transaction, so the receipt alone keeps a second copy of the job out.
    is_atomic: bool
    paths: frozenset[str]
    branches: bool  # tasks may run side by side, so one's failure may have to stop another


def _body(package: Package) -> Task:
    shared = ("tasks", "parallel", "on_error", "transaction", "isolation", "connection", "timeout")
    body = Container.model_construct(name=package.name, **{k: getattr(package, k) for k in shared})
    body._source = package.source
    return body


@dataclass
class _Planner:
    packages: dict[str, Package]
    nodes: int = 0

    def place(self, task: Task, package: Package, parent: Node, depth: int) -> Node:
        self.nodes += 1
        if self.nodes > MAX_NODES or depth > MAX_DEPTH:
            raise TooLarge
        inside = parent.role is not Role.OUTSIDE
        keeps = parent.keeps and not inside and package.checkpoints != "never"
        keeps = keeps if task.checkpoint is None else task.checkpoint
        node = Node(
            task,
            package,
            path=f"{parent.path}/{task.name}" if depth else "",
            role=ROLES[task.transaction, inside],
            stated_isolation=task.isolation or parent.stated_isolation,
            connection=task.connection or parent.connection,
            timeout=task.timeout or (None if depth else DEFAULT_TIMEOUT),
            is_enclosed=parent.is_enclosed or inside,
            is_handler=parent.is_handler,
            is_tolerant=task.continue_on_error
            or (parent.is_sheltered if task.fail_package else parent.is_tolerant),
            is_sheltered=parent.is_sheltered if parent.package is package else parent.is_tolerant,
            keeps=keeps and not parent.is_handler,
        )
        if isinstance(task, Container):
            node.is_leaf = False
            node.children = self.siblings(task.tasks, task.parallel, node, depth)
            outside = Node(task, package, f"{node.path}/on_error", is_handler=True)
            outside.is_tolerant = outside.is_sheltered = True
            outside.connection, outside.stated_isolation = node.connection, node.stated_isolation
            node.handlers = self.siblings(task.on_error, False, outside, depth)
        elif callee := self.packages.get(task.callee or ""):
            # A child package takes its caller's transaction, but none of its other defaults.
            node.is_leaf, node.stated_isolation = False, task.isolation
            node.connection = task.connection or HOME
            node.children = [self.place(_body(callee), callee, node, depth + 1)]
        node.begins_late = any(c.role is Role.OUTSIDE or c.begins_late for c in node.children)
        is_lone = node.role is Role.OUTSIDE and node.is_leaf and node.keeps
        node.has_checkpoint = is_lone or (node.role is Role.STARTS and not node.is_handler)
        node.remembers = node.has_checkpoint or any(child.remembers for child in node.children)
        return node

    def siblings(self, tasks: list[Task], parallel: bool, parent: Node, depth: int) -> list[Node]:
        nodes = [self.place(task, parent.package, parent, depth + 1) for task in tasks]
        for above, node in zip([None, *nodes], nodes, strict=False):
            if node.task.after is not None:
                node.edges = [Edge(*edge) for edge in node.task.after.items()]
            elif above and not parallel:
                node.edges = [Edge(above.task.name, "follows")]
        edges = (edge for node in nodes for edge in node.edges)
        watched = {edge.source for edge in edges if edge.constraint in ("failure", "completion")}
        is_chain = all(task.after is None for task in tasks) and (len(tasks) < 2 or not parallel)
        for node in nodes:
            node.is_chained = is_chain
            is_kept = node.task.continue_on_error and (node.keeps or node.has_checkpoint)
            node.keeps_failure = (node.task.name in watched or is_kept) and not node.is_handler
            node.remembers |= node.keeps_failure
        return nodes


def make_plan(package: Package, packages: dict[str, Package]) -> Plan:
    """Raises `TooLarge` past the limits, which packages that call each other in a circle reach."""
    body = _body(package)
    root = _Planner(packages).place(body, package, Node(body, package), 0)
    below = list(root.walk())[1:]
    is_atomic = (
        root.role is Role.STARTS
        and all(node.role is Role.JOINS and not node.remembers for node in below)
        and not package.is_exclusive
        and package.checkpoints != "always"
    )
    branches = not all(node.is_chained for node in below)
    return Plan(package, root, is_atomic, frozenset(node.path for node in below), branches)
