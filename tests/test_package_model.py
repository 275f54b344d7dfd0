"""Random packages leave the rows that a small model predicts, across a retry and a crash.

The model is written from the reference's rules, and shares no code with the engine.
"""

import itertools
import json
import random
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

import pytest

from enlist import job as wire
from enlist.errors import Interrupted
from enlist.runtime.attempts import Runner
from enlist.store import receipts
from enlist.tasks import load_packages
from enlist.transactions import binding
from enlist.transactions.journal import Journal
from enlist.transactions.transaction import Transaction

OPTIONS = ("required", "supported", "not_supported")
ATTEMPTS = 2
PACKAGES, CRASHES = 100, 3
MARKS = "SELECT name FROM marks WHERE job = $1"


@dataclass
class Task:
    name: str
    option: str
    kind: str = "sql"  # or tasks, foreach, package
    fails_until: int = 0  # the last attempt at which it fails
    is_skipped: bool = False
    is_tolerated: bool = False
    after: dict | None = None
    join: str = "all"
    children: list = field(default_factory=list)


def has_transaction(option, parent_has):
    return option == "required" or (option == "supported" and parent_has)


def package(chance, names, caller_has, depth):
    made = Task(f"p{next(names)}", chance.choice(OPTIONS), "tasks")
    return fill(chance, names, made, has_transaction(made.option, caller_has), depth)


def grow(chance, names, option, parent_has, depth):
    task, inside = Task(f"t{next(names)}", option), has_transaction(option, parent_has)
    if depth > 2 or chance.random() < 0.6:
        task.fails_until = chance.choices([0, 1, ATTEMPTS], [7, 2, 1])[0]
        return task
    task.kind = chance.choice(["tasks", "tasks", "foreach", "package"])
    if task.kind != "package":
        return fill(chance, names, task, inside, depth)
    task.children = [package(chance, names, inside, depth)]
    return task


def fill(chance, names, task, inside, depth):
    """In a transaction, tasks form one line: which branch a doom cuts short is a race."""
    for _ in range(chance.randint(1, 3) + (not depth)):
        child = grow(chance, names, chance.choice(OPTIONS), inside, depth + 1)
        joins = inside and child.option != "not_supported"
        child.is_skipped = chance.random() < 0.08
        child.is_tolerated = not joins and chance.random() < 0.2
        if task.children and chance.random() < 0.4:
            constraints = ["success", "completion", *["failure"] * (not joins)]
            count = chance.randint(0, min(2, len(task.children)))
            sources = task.children[-1:] if inside else chance.sample(task.children, count)
            child.after = {source.name: chance.choice(constraints) for source in sources}
            child.join = chance.choice(["all", "any"])
        task.children.append(child)
    return task


def written(task, files):
    keys = {"name": task.name, "transaction": task.option, "join": task.join}
    keys |= {"continue_on_error": task.is_tolerated}
    keys |= {"when": "false"} if task.is_skipped else {}
    keys |= {} if task.after is None else {"after": task.after}
    if task.kind == "sql":
        check = f"SELECT 1 / (:attempt > {task.fails_until})::int"
        return keys | {"sql": f"INSERT INTO marks VALUES (:job_id, '{task.name}'); {check}"}
    if task.kind == "package":
        return keys | {"package": write(task.children[0], files)}
    keys |= {"foreach": [1, 2]} if task.kind == "foreach" else {}
    return keys | {"tasks": [written(child, files) for child in task.children]}


def write(package, files):
    tasks = [written(child, files) for child in package.children]
    files[package.name] = {"transaction": package.option, "tasks": tasks}
    return package.name


class Model:
    def __init__(self, package):
        self.rows, self.committed, self.given_up = Counter(), set(), set()
        self.may_repeat = set()  # work that opts out of a transaction around it
        for self.attempt in range(1, ATTEMPTS + 1):
            self.is_done = self.run(package, (), None, False, False, False) == "ok"
            if self.is_done:
                break

    def run(self, task, path, outer, is_enclosed, is_final, is_watched):
        """`outer` is the parent's transaction: its rows, ending in None once it is doomed."""
        path, is_final = (*path, task.name), is_final or task.is_tolerated
        joins = outer is not None and task.option != "not_supported"
        starts = not joins and task.option == "required"
        if path in self.committed:
            return "ok"
        if path in self.given_up or (joins and None in outer):
            is_ok = False
        elif task.is_skipped:
            return "skipped"
        else:
            own = outer if joins else [] if starts else None
            is_ok = self.work(task, path, own, is_enclosed or own is not None, is_final)
            if starts and is_ok:
                self.rows.update(own)
                self.committed.add(path)
        if is_ok:
            return "ok"
        if outer is not None and not task.is_tolerated:
            outer.append(None)
        if not is_final and self.attempt < ATTEMPTS:
            return "to be retried"
        if is_watched or (task.is_tolerated and (starts or not is_enclosed)):
            self.given_up.add(path)
        return "tolerated" if task.is_tolerated else "failed"

    def work(self, task, path, own, is_enclosed, is_final):
        if task.kind != "sql":
            turns = range(2 if task.kind == "foreach" else 1)
            return all(self.body(task, (*path, n), own, is_enclosed, is_final) for n in turns)
        if self.attempt <= task.fails_until:
            return False
        if own is not None:
            own.append(task.name)
            return True
        self.rows[task.name] += 1
        if is_enclosed:
            self.may_repeat.add(task.name)
        else:
            self.committed.add(path)
        return True

    def body(self, parent, path, own, is_enclosed, is_final):
        meets = {
            "above": ("ok", "skipped", "tolerated"),
            "success": ("ok",),
            "failure": ("failed", "tolerated"),
            "completion": ("ok", "failed", "tolerated"),
        }
        edges = [edge for task in parent.children for edge in (task.after or {}).items()]
        watched = {source for source, constraint in edges if constraint != "success"}
        ends = {}
        for task in parent.children:
            after = dict.fromkeys(list(ends)[-1:], "above") if task.after is None else task.after
            unmet = [(ends[s], c) for s, c in after.items() if ends[s] not in meets[c]]
            if not unmet or (task.join == "any" and len(unmet) < len(after)):
                end = self.run(task, path, own, is_enclosed, is_final, task.name in watched)
            else:
                is_skipped = all(end == "skipped" and c != "failure" for end, c in unmet)
                end = "skipped" if is_skipped else "not run"
            ends[task.name] = end
        return not {"failed", "to be retried"} & set(ends.values())


class Crash(Interrupted):
    """Like a death, it passes every edge and handler, and no attempt is counted."""


@pytest.fixture
def fuse(monkeypatch):
    """Crashes at the chosen point: before or after a statement, a commit or a checkpoint."""

    class Fuse:
        passed, blows_at = 0, None

        def burn(self):
            self.passed += 1
            if self.passed == self.blows_at:
                raise Crash

    def fused(function):
        async def wrapper(*arguments):
            made.burn()
            result = await function(*arguments)
            made.burn()
            return result

        return wrapper

    made = Fuse()
    for owner, name in ((binding, "execute"), (Transaction, "commit"), (Journal, "flush")):
        monkeypatch.setattr(owner, name, fused(getattr(owner, name)))
    return made


async def deliver(runner, package, job_id):
    """What a worker does with a job, less the broker. True if the job ends done."""
    job, plan = wire.decode(wire.encode(job_id, package, {})), runner.catalog[package]
    while True:
        async with runner.databases.home.session() as db:
            receipt = await receipts.open_receipt(db, job, runner.id)
        if receipt.state == "done":
            return True
        with suppress(Crash):
            attempt = await runner.attempt(job, plan, {}, receipt)
            if attempt.failure and attempt.failure.is_final:
                return False
            if attempt.failure:
                async with runner.databases.home.session() as db:
                    await receipts.record_attempt(db, job, {})


async def test_random_packages_leave_the_rows_that_the_model_predicts(project, fuse):
    await project.db.execute("CREATE TABLE marks (job text, name text)")
    chance, names, files = random.Random(3), itertools.count(), {}
    packages = [package(chance, names, False, 0) for _ in range(PACKAGES)]
    for each in packages:
        files[write(each, files)]["retry"] = {"attempts": ATTEMPTS}
    for name, keys in files.items():
        project.write(name, json.dumps(keys))
    settings = project.settings
    runner = Runner(settings, load_packages(settings, only=[each.name for each in packages]))

    async def rows_after(package, crash_at):
        fuse.passed, fuse.blows_at, job_id = 0, crash_at, f"{package.name}-{crash_at}"
        is_done = await deliver(runner, package.name, job_id)
        return is_done, Counter(await project.column(MARKS, job_id))

    async with runner.databases:
        for each in packages:
            model = Model(each)
            assert await rows_after(each, None) == (model.is_done, model.rows), files[each.name]
            for point in chance.sample(range(1, fuse.passed + 1), min(CRASHES, fuse.passed)):
                is_done, rows = await rows_after(each, point)
                assert is_done == model.is_done, (point, files[each.name])
                assert not model.rows - rows, (point, files[each.name])
                assert set(rows - model.rows) <= model.may_repeat, (point, files[each.name])
    assert 0.2 < sum(Model(each).is_done for each in packages) / PACKAGES < 0.9
