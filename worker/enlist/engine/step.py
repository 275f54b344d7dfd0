"""One execution of one task: its variables, its transaction, and what a container may do."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic, TypeVar

import anyio

from enlist.engine.outcomes import Failure
from enlist.engine.ports import Transaction
from enlist.errors import TaskError, suggest
from enlist.model.plan import Node, Role
from enlist.values import NULL, Typed, brief, convert, part

if TYPE_CHECKING:
    from enlist.engine.run import Run

A = TypeVar("A")
Variables = dict[str, Typed]


@dataclass(slots=True, eq=False)
class Switch:
    """Stops the running tasks of a doomed transaction, or of a package under `fail_package`."""

    failure: Failure | None = None
    scopes: set[anyio.CancelScope] = field(default_factory=set)

    def trip(self, failure: Failure) -> None:
        self.failure = self.failure or failure
        for scope in self.scopes:
            scope.cancel()


@dataclass(slots=True, eq=False)
class Unit:
    """A transaction, with the variables that its rollback restores."""

    transaction: Transaction
    variables: Variables
    is_last_try: bool
    doom: Switch = field(default_factory=Switch)
    undo: Variables = field(default_factory=dict)
    is_undone: bool = False

    async def roll_back(self) -> None:
        await self.transaction.rollback()
        self.variables.update(self.undo)
        self.undo.clear()
        self.is_undone = True


@dataclass(slots=True, eq=False)
class Step(Generic[A]):
    run: "Run"
    node: Node
    path: str  # the node's, with the number of each loop's turn
    variables: Variables  # the package's
    local: Variables  # loop items, and the error that a handler handles
    switches: tuple[Switch, ...]  # of this package, last, and of those that called it
    unit: Unit | None = None
    enclosing: tuple[Unit, ...] = ()  # every transaction above it, joined or not
    journals: tuple[Variables, ...] = ()  # for each checkpoint above: what was overwritten
    has_started: bool = False
    db: A = field(init=False)  # while the task runs

    def below(self, node: Node, path: str | None = None) -> "Step[A]":
        return Step(
            self.run,
            node,
            f"{self.path if path is None else path}/{node.task.name}",
            self.variables,
            self.local,
            self.switches,
            self.unit if node.role is Role.JOINS else None,
            self.enclosing,
            self.journals,
        )

    @property
    def stopped_by(self) -> Failure | None:
        for switch in self.switches:
            if switch.failure:
                return switch.failure
        return None

    @property
    def doomed_by(self) -> Failure | None:
        return self.unit.doom.failure if self.unit else None

    def lookup(self, reference: str) -> Typed:
        """The value of `name` or `name.field`. A variable that nothing has written is NULL."""
        name, dot, fields = reference.partition(".")
        found = self.local.get(name) or self.variables.get(name, NULL)
        return look_inside(found, name, fields) if dot else found

    def assign(self, name: str, typed: Typed) -> None:
        package = self.node.package
        declared = package.variables.get(name) or package.parameters.get(name)
        if declared and declared.type != typed.type:
            try:
                typed = Typed(declared.type, convert(declared.type, typed.value))
            except ValueError as error:
                shown = brief(typed.value)
                raise TaskError(
                    f'"{name}" ({declared.type}) is given {shown}, but {error}.'
                ) from None
        old = self.variables.get(name, NULL)
        for journal in self.journals:
            journal.setdefault(name, old)
        if self.unit and self.unit.variables is self.variables:
            self.unit.undo.setdefault(name, old)
        self.variables[name] = typed

    async def run_children(self) -> None:
        await self.run.siblings(self, self.node.children, self.path)

    async def run_turn(self, number: int, local: Variables, condition: str | None = None) -> bool:
        """Run a loop's tasks once. False if `condition` ends the loop instead."""
        return await self.run.turn(self, number, local, condition)

    async def frozen(self, make: Callable[[], Awaitable[Typed]]) -> Typed:
        """A loop's list: what `await make()` gave when the job first came here."""
        return await self.run.frozen(self, make)

    async def run_package(self, variables: Variables) -> "Step[A]":
        """Run the child package from these variables. Its step holds what it left."""
        child = self.below(self.node.children[0])
        child.variables, child.local, child.journals = variables | self.run.built_in, {}, ()
        child.switches = (*self.switches, Switch())
        await self.run.require(child)
        return child


def look_inside(found: Typed, name: str, fields: str) -> Typed:
    for key in fields.split("."):
        if found.value is None:
            return NULL
        if not isinstance(found.value, dict):
            raise TaskError(f'"{name}" has no fields, so it has no "{key}".')
        if key not in found.value:
            cure = suggest(key, found.value, f"It has: {', '.join(list(found.value)[:20]) or '-'}.")
            raise TaskError(f'"{name}" has no field "{key}". {cure}')
        found, name = part(found, key), f"{name}.{key}"
    return found
