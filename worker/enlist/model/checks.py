"""The mistakes that show only when a package is seen whole."""

from collections.abc import Collection, Iterator
from graphlib import CycleError, TopologicalSorter

from enlist import sql
from enlist.errors import suggest
from enlist.model import templates
from enlist.model.fields import BUILT_IN
from enlist.model.package import Package
from enlist.model.plan import Node, Role
from enlist.model.task import Container, Mistake, Task, sql_reads
from enlist.settings import FILE


def about(subject: Task | Package, mistake: Mistake) -> str:
    what = "task" if isinstance(subject, Task) and type(subject) is not Container else "package"
    return f'{subject.source.at(mistake.key)}: {what} "{subject.name}" {mistake.message}'


def all_tasks(owner: Task | Package) -> Iterator[Task]:
    if isinstance(owner, Container | Package):
        for task in (*owner.tasks, *owner.on_error):
            yield task
            yield from all_tasks(task)


def check_package(package: Package) -> Iterator[str]:
    for mistake in _own_mistakes(package):
        yield about(package, mistake)
    known = {*package.parameters, *package.variables, *BUILT_IN}
    yield from _check_variables(package, known, set())
    for name in package.returns:
        if name not in known:
            cure = suggest(name, known, 'Have a task write it, with "into" or "set".')
            yield about(package, Mistake("returns", f'returns the unknown "{name}". {cure}'))


def _own_mistakes(package: Package) -> Iterator[Mistake]:
    for name in package.parameters.keys() & package.variables.keys():
        yield Mistake("variables", f'has "{name}" as a parameter and a variable. Keep one.')
    for key, trigger, names in (
        ("schedule", package.schedule, ("scheduled_at",)),
        ("consume", package.consume, ("body", "headers")),
    ):
        if trigger:
            yield from package.check_arguments(key, trigger.with_)
            for name in templates.references([trigger.with_, getattr(trigger, "id", None)]):
                if name.partition(".")[0] not in names:
                    offered = " and ".join(f"${name}" for name in names)
                    yield Mistake(key, f'uses ${name} in "{key}", which offers only {offered}.')


def _check_variables(owner: Container | Package, known: set[str], local: set[str]) -> Iterator[str]:
    """Adds to `known` as it goes, so that a use above every write is a mistake too."""
    is_unordered = any(task.after for task in owner.tasks)
    if is_unordered or getattr(owner, "repeats", False):
        known.update(name for task in all_tasks(owner) for name in task.writes())
    for task in (*owner.tasks, *owner.on_error):
        reads = [
            *(sql_reads("when", sql.expression(task.when)) if task.when else ()),
            *task.reads(),
        ]
        for key, reference in dict.fromkeys(reads):
            name = reference[1:].partition(".")[0]
            # A task that assigns several variables may read one that it has just assigned.
            if name not in known | local and not (
                key == "set" and name in list(task.writes())[:-1]
            ):
                near = suggest(name, known | local).replace('"', reference[0], 1).replace('"', "")
                cure = f"{near} If not, declare" if near else "Declare"
                why = (
                    f"uses {reference}, which is neither a parameter nor a variable written above. "
                    f'{cure} it under "parameters" or "variables".'
                )
                yield about(task, Mistake(key, why))
        for name in local.intersection(task.writes()):
            yield about(task, Mistake(None, f'writes "{name}", a loop\'s item. Use another name.'))
        known.update(task.writes())
        if isinstance(task, Container):
            yield from _check_variables(task, known, local.union(task.provides()))


def check_plan(root: Node, connections: Collection[str] | None) -> Iterator[str]:
    for node in root.walk():
        caller = "" if node.package is root.package else f' (as called by "{root.package.name}")'
        for mistake in _placement_mistakes(node):
            yield about(node.task, mistake) + caller
        for key, name in node.task.connections():
            if connections is not None and name not in connections:
                cure = (
                    f"set ENLIST_CONNECTION_{name.upper()}, or {name} under [connections] in {FILE}"
                )
                cure = (
                    f"{near} If not, {cure}"
                    if (near := suggest(name, connections))
                    else f"To add it, {cure}"
                )
                yield about(
                    node.task, Mistake(key, f'uses the unknown connection "{name}". {cure}.')
                )
        for siblings in (node.children, node.handlers):
            yield from _check_edges(siblings, caller)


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


def _check_edges(siblings: list[Node], caller: str) -> Iterator[str]:
    by_name: dict[str, Node] = {}
    for node in siblings:
        if first := by_name.get(node.task.name):
            why = f"has the name of the task on line {first.task.source.line}. Rename one of them."
            yield about(node.task, Mistake("name", why))
        by_name.setdefault(node.task.name, node)
    for node in siblings:
        for source, constraint in node.edges:
            if source not in by_name:
                cure = suggest(source, by_name, "Name a task in the same list.")
                yield about(
                    node.task, Mistake("after", f'comes after the unknown "{source}". {cure}')
                )
            elif (
                constraint == "failure"
                and node.role is Role.JOINS
                and not by_name[source].task.continue_on_error
            ):
                why = (
                    f'would run after "{source}" fails, in the transaction which that failure '
                    'dooms. Give it "transaction: not_supported".'
                )
                yield about(node.task, Mistake("after", why)) + caller
    if len(by_name) == len(siblings):
        try:
            TopologicalSorter(
                {n: [e.source for e in v.edges] for n, v in by_name.items()}
            ).prepare()
        except CycleError as error:
            circle = error.args[1]
            task = next(by_name[name].task for name in circle if by_name[name].task.after)
            why = (
                f"waits for itself, in the cycle {' -> '.join(circle)}. Remove one of these edges; "
                'a task without "after" follows the one above it.'
            )
            yield about(task, Mistake("after", why))
