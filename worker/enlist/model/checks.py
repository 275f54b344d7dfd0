"""The mistakes that show only when a package is seen whole."""

from collections.abc import Collection, Iterable, Iterator
from datetime import UTC, datetime
from graphlib import CycleError, TopologicalSorter
from itertools import chain, islice

from enlist import sql
from enlist.errors import Hopeless, TaskError, nearest, suggest
from enlist.model import templates
from enlist.model.fields import BUILT_IN
from enlist.model.package import Package
from enlist.model.plan import Node, Role
from enlist.model.task import Container, Mistake, Task, sql_reads
from enlist.settings import FILE

AS_CALLED = " (as called by"
MAX_SUGGESTIONS = 200  # names compared with a misspelt one, so that many mistakes stay quick


def about(subject: Task | Package, mistake: Mistake) -> str:
    if isinstance(subject, Package) or type(subject) is Container:
        who = f'package "{subject.name}"'
    else:
        who = f'task "{subject.name}"' if "name" in (subject.source.lines or ()) else "this task"
    return f"{subject.source.at(mistake.key)}: {who} {mistake.message}"


def told(subject: Task | Package, mistakes: Iterable[Mistake], suffix: str = "") -> list[str]:
    """The messages, but for those about a key that could not be read."""
    return [about(subject, m) + suffix for m in mistakes if m.key not in subject.source.faulty]


def all_tasks(owner: Task | Package) -> Iterator[Task]:
    if isinstance(owner, Container | Package):
        for task in (*owner.tasks, *owner.on_error):
            yield task
            yield from all_tasks(task)


def check_package(package: Package) -> Iterator[str]:
    yield from told(package, list(_own_mistakes(package)) or _tick_mistakes(package))
    known = {*package.parameters, *package.variables, *BUILT_IN, *package.source.doubtful}
    yield from _check_variables(package, known, set())
    for name in package.returns:
        if name not in known:
            cure = suggest(name, known, 'Have a task write it, with "into" or "set".')
            yield from told(package, [Mistake("returns", f'returns the unknown "{name}". {cure}')])


def _own_mistakes(package: Package) -> Iterator[Mistake]:
    for name in sorted(package.parameters.keys() & package.variables.keys()):
        yield Mistake("variables", f'has "{name}" as a parameter and a variable. Keep one.')
    for key, trigger, names in (
        ("schedule", package.schedule, ("scheduled_at",)),
        ("consume", package.consume, ("body", "headers")),
    ):
        if trigger:
            if "parameters" not in package.source.faulty:
                yield from package.check_arguments(key, trigger.with_)
            for name in templates.references([trigger.with_, getattr(trigger, "id", None)]):
                if name.partition(".")[0] not in names:
                    offered = " and ".join(f"${name}" for name in names)
                    yield Mistake(key, f'uses ${name} in "{key}", which offers only {offered}.')


def _tick_mistakes(package: Package) -> Iterator[Mistake]:
    """Otherwise the first sign would be a night on which nothing ran."""
    if package.schedule and "parameters" not in package.source.faulty:
        try:
            package.scheduled_parameters(datetime.now(UTC).replace(microsecond=0))
        except Hopeless as error:
            yield Mistake("schedule", f"cannot make a job of a tick. {error}")
        except TaskError:  # it reads a variable that may be set only for the worker
            return


def _check_variables(owner: Container | Package, known: set[str], local: set[str]) -> Iterator[str]:
    """Adds to `known` as it goes, so that a use above every write is a mistake too."""
    is_unordered = any(task.after for task in owner.tasks)
    if is_unordered or getattr(owner, "repeats", False):
        known.update(name for task in all_tasks(owner) for name in task.writes())
    for task in (*owner.tasks, *owner.on_error):
        yield from told(task, _variable_mistakes(task, known, local))
        known.update(task.writes())
        if isinstance(task, Container):
            yield from _check_variables(task, known, local.union(task.provides()))


def _variable_mistakes(task: Task, known: set[str], local: set[str]) -> Iterator[Mistake]:
    condition = sql_reads("when", sql.expression(task.when)) if task.when else ()
    for key, reference in dict.fromkeys([*condition, *task.reads()]):
        sigil, name = reference[0], reference[1:].partition(".")[0]
        if name in known or name in local:
            continue
        meant = nearest(name, islice(chain(local, known), MAX_SUGGESTIONS))
        cure = f"Did you mean {sigil}{meant}? If not, declare" if meant else "Declare"
        yield Mistake(
            key,
            f"uses {reference}, which is neither a parameter nor a variable written above. "
            f'{cure} it under "parameters" or "variables".',
        )
    for name in local.intersection(task.writes()):
        yield Mistake(None, f'writes "{name}", a loop\'s item. Use another name.')


def check_plan(root: Node, connections: Collection[str] | None) -> Iterator[str]:
    nodes = list(root.walk())
    # With one unreadable "transaction", where any task stands is a guess.
    is_placed = not any("transaction" in node.task.source.faulty for node in nodes)
    for node in nodes:
        caller = "" if node.package is root.package else f'{AS_CALLED} "{root.package.name}")'
        if connections is not None:
            yield from told(node.task, _connection_mistakes(node.task, connections))
        if is_placed:
            yield from told(node.task, _placement_mistakes(node), caller)
        for siblings in filter(None, (node.children, node.handlers)):
            yield from _check_edges(siblings, caller, is_placed)


def _connection_mistakes(task: Task, connections: Collection[str]) -> Iterator[Mistake]:
    for key, name in task.connections():
        if name not in connections:
            near = suggest(name, connections)
            yield Mistake(
                key,
                f'uses the unknown connection "{name}". {near + " If not" if near else "To add it"}'
                f", set ENLIST_CONNECTION_{name.upper()}, or {name} under [connections] in {FILE}"
                ", or leave `enlist dev` running here.",
            )


def _placement_mistakes(node: Node) -> Iterator[Mistake]:
    task, opt_out = node.task, 'give it "transaction: not_supported"'
    if node.role is Role.JOINS:
        joins = "joins its parent's transaction"
        if task.checkpoint:
            yield Mistake(
                "checkpoint",
                f"{joins}, so it can have no checkpoint. Remove that key, or {opt_out}.",
            )
        if task.continue_on_error:
            yield Mistake(
                "continue_on_error",
                f"{joins}, which its failure dooms. To go on after it, {opt_out}.",
            )
    if task.is_autocommit and node.role is not Role.OUTSIDE:
        yield Mistake(
            "autocommit", f'has "autocommit" inside a transaction. To allow it, {opt_out}.'
        )
    if task.checkpoint is False and node.role is Role.STARTS:
        yield Mistake(
            "checkpoint", "starts a transaction, which is always checkpointed. Remove that key."
        )
    if task.checkpoint and node.is_handler:
        yield Mistake(
            "checkpoint", 'is under "on_error", which is never checkpointed. Remove that key.'
        )
    if task.continue_on_error and task.fail_package:
        yield Mistake("fail_package", 'has both "fail_package" and "continue_on_error". Keep one.')


def _check_edges(siblings: list[Node], caller: str, is_placed: bool) -> Iterator[str]:
    by_name: dict[str, Task] = {}
    for task in (node.task for node in siblings):
        if (first := by_name.setdefault(task.name, task)) is not task:
            why = f"has the name of the task on line {first.source.line}. Rename one of them."
            yield from told(task, [Mistake("name", why)])
    for node in siblings:
        for name, constraint in node.edges:
            if not (source := by_name.get(name)):
                cure = suggest(name, islice(by_name, MAX_SUGGESTIONS), "Name a task of its list.")
                why = f'comes after the unknown "{name}". {cure}'
                yield from told(node.task, [Mistake("after", why)])
            elif constraint == "failure" and is_placed and _is_doomed_by(source, node):
                why = (
                    f'would run after "{name}" fails, in the transaction which that failure '
                    'dooms. Give it "transaction: not_supported".'
                )
                yield from told(node.task, [Mistake("after", why)], caller)
    is_unreadable = any("after" in node.task.source.faulty for node in siblings)
    if len(by_name) == len(siblings) and not (siblings[0].is_chained or is_unreadable):
        yield from _check_cycle(siblings, by_name)


def _is_doomed_by(source: Task, node: Node) -> bool:
    is_tolerated = source.continue_on_error or "continue_on_error" in source.source.faulty
    return node.role is Role.JOINS and not is_tolerated


def _check_cycle(siblings: list[Node], by_name: dict[str, Task]) -> Iterator[str]:
    try:
        TopologicalSorter({n.task.name: [e.source for e in n.edges] for n in siblings}).prepare()
    except CycleError as error:
        circle = error.args[1]
        why = (
            f"waits for itself, in the cycle {' -> '.join(circle)}. Remove one of these edges; "
            'a task without "after" follows the one above it.'
        )
        task = next(by_name[name] for name in circle if by_name[name].after)
        yield from told(task, [Mistake("after", why)])
