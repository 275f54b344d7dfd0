"""One execution of one task: its variables, its transaction, and what a container may do."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import anyio

from enlist.engine.freezing import freeze
from enlist.engine.outcomes import Failed, Failure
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
    is_last_try: bool
    doom: Switch = field(default_factory=Switch)
    # For each package that is running in it: its variables, and their values before.
    guarded: dict[int, tuple[Variables, Variables]] = field(default_factory=dict)
    is_undone: bool = False

    def guard(self, variables: Variables) -> Variables:
        """The values put in the returned dict go back into `variables` on rollback."""
        return self.guarded.setdefault(id(variables), (variables, {}))[1]

    async def roll_back(self) -> None:
        await self.transaction.rollback()
        for variables, undo in self.guarded.values():
            variables.update(undo)
            undo.clear()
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
    undo: Variables | None = None  # what its unit's rollback restores
    enclosing: tuple[Unit, ...] = ()  # every transaction above it, joined or not
    at_stake: tuple[Unit, ...] = ()  # those of them that its failure dooms
    ledgers: tuple[Variables, ...] = ()  # `overwritten`, of it and of the tasks above it
    may_recall: bool = True  # a checkpoint may lie at or below its path
    overwritten: Variables | None = None  # earlier values of what its checkpoint must hold
    has_started: bool = False
    evidence: object = None
    recalled: Failure | None = None
    db: A = field(init=False)  # while the task runs

    def below(self, node: Node) -> "Step[A]":
        joins = node.role is Role.JOINS
        return Step(
            self.run,
            node,
            f"{self.path}/{node.task.name}",
            self.variables,
            self.local,
            self.switches,
            self.unit if joins else None,
            self.undo if joins else None,
            self.enclosing,
            () if node.task.continue_on_error else self.at_stake,
            self.ledgers,
            self.may_recall,
        )

    @property
    def stopped_by(self) -> Failure | None:
        """The failure of a task with `fail_package`."""
        for switch in self.switches:
            if switch.failure:
                return switch.failure
        return None

    @property
    def halted_by(self) -> Failure | None:
        """That, or the failure that doomed its transaction."""
        return self.stopped_by or (self.unit.doom.failure if self.unit else None)

    def lookup(self, reference: str) -> Typed:
        """The value of `name` or `name.field`. A variable that nothing has written is NULL."""
        name, dot, fields = reference.partition(".")
        found = self.local.get(name) or self.variables.get(name, NULL)
        return look_inside(found, name, fields) if dot else found

    def assign(self, name: str, typed: Typed, is_from_sql: bool = False) -> None:
        package = self.node.package
        declared = package.variables.get(name) or package.parameters.get(name)
        if declared and declared.type != typed.type:
            cure = " Cast it in the SQL." * is_from_sql
            try:
                if is_from_sql and declared.type == "json" and isinstance(typed.value, str):
                    raise ValueError("must be jsonb, since text may or may not hold JSON")
                typed = Typed(declared.type, convert(declared.type, typed.value))
            except ValueError as error:
                why = str(error).partition(";")[0] if cure else error
                given = f'"{name}" ({declared.type}) is given {brief(typed.value)}'
                raise TaskError(f"{given}, but {why}.{cure}") from None
        if self.undo is not None:
            self.undo.setdefault(name, self.variables.get(name, NULL))
        self.write(name, typed)

    def write(self, name: str, typed: Typed) -> None:
        """Unlike `assign`, no rollback undoes this."""
        for ledger in self.ledgers:
            ledger.setdefault(name, self.variables.get(name, NULL))
        self.variables[name] = typed

    def checkpoint_data(self) -> dict[str, Any]:
        variables = {name: freeze(self.variables[name]) for name in self.overwritten or ()}
        data = {"variables": variables, "evidence": self.evidence}
        return {key: value for key, value in data.items() if value}

    async def run_children(self) -> None:
        await self.run.siblings(self, self.node.children)

    async def run_turn(self, number: int, local: Variables, condition: str | None = None) -> bool:
        """Run a loop's tasks once. False if `condition` ends the loop instead."""
        return await self.run.turn(self, number, local, condition)

    async def frozen(self, make: Callable[[], Awaitable[Typed]]) -> Typed:
        """A loop's list: what `await make()` gave when the job first came here."""
        return await self.run.frozen(self, make)

    async def run_package(self, variables: Variables) -> "Step[A]":
        """Run the child package from these variables. Its step holds what it left."""
        child = self.below(self.node.children[0])
        child.variables, child.local, child.ledgers = variables | self.run.built_in, {}, ()
        child.switches = (*self.switches, Switch())
        if unit := child.unit:
            child.undo = unit.guard(child.variables)
        ending = await self.run.task(child)
        if unit:
            del unit.guarded[id(child.variables)]
        if ending.failure:
            raise Failed(ending.failure)
        return child


AnyStep = Step[Any]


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
