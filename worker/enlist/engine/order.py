"""Which of a container's tasks start, by how the tasks that they wait for have ended."""

from collections import deque
from collections.abc import Awaitable, Callable
from enum import Enum, auto
from typing import NamedTuple

import anyio

from enlist.engine.outcomes import Failure
from enlist.errors import Interrupted
from enlist.model.plan import Node

MAX_PARALLEL = 16  # for each container; each running task may hold a connection


class End(Enum):
    SUCCESS = auto()
    SKIPPED = auto()
    BLOCKED = auto()  # its edges were not met
    FAILED = auto()  # and the job will be retried, so nothing leads on from it
    FAILED_FINALLY = auto()
    TOLERATED = auto()  # failed under `continue_on_error`


class Ending(NamedTuple):
    end: End
    failure: Failure | None = None


MET = {
    "follows": {End.SUCCESS, End.SKIPPED, End.TOLERATED},
    "success": {End.SUCCESS},
    "failure": {End.FAILED_FINALLY, End.TOLERATED},
    "completion": {End.SUCCESS, End.FAILED_FINALLY, End.TOLERATED},
}

Start = Callable[[Node, Failure | None], Awaitable[Ending]]
Skip = Callable[[Node], None]


def verdict(node: Node, ended: dict[str, Ending]) -> End | None:
    """SUCCESS if the node may start, SKIPPED or BLOCKED if it never will, None if it must wait."""
    met = skipped = waiting = 0
    for source, constraint in node.edges:
        if source not in ended:
            waiting += 1
        elif ended[source].end in MET[constraint]:
            met += 1
        # What stands below a failure handler is a handler too, so that skip does not pass it on.
        elif ended[source].end is End.SKIPPED and constraint != "failure":
            skipped += 1
    if met == len(node.edges) or (met and node.task.join == "any"):
        return End.SUCCESS
    if waiting:
        return None
    return End.SKIPPED if met + skipped == len(node.edges) else End.BLOCKED


def _handled(node: Node, ended: dict[str, Ending]) -> Failure | None:
    failures = (ended[edge.source].failure for edge in node.edges if edge.source in ended)
    return next(filter(None, failures), None)


async def run_in_order(nodes: list[Node], start: Start, skip: Skip) -> Failure | None:
    """Run every task whose edges are met. Returns the failure that counts, if there is one."""
    if not nodes[0].is_chained:
        return await _Graph(nodes, start, skip).run()
    failure = None
    for node in nodes:
        end, failure = await start(node, failure)
        if failure and end is not End.TOLERATED:
            return failure
    return None


class _Graph:
    def __init__(self, nodes: list[Node], start: Start, skip: Skip) -> None:
        self.nodes, self.start, self.skip = nodes, start, skip
        self.ended: dict[str, Ending] = {}
        self.undecided = set(nodes)
        self.dependents: dict[str, list[Node]] = {}
        for node in nodes:
            for edge in node.edges:
                self.dependents.setdefault(edge.source, []).append(node)
        self.slots = anyio.Semaphore(MAX_PARALLEL, fast_acquire=True)
        self.interruption: Interrupted | None = None

    async def run(self) -> Failure | None:
        async with anyio.create_task_group() as self.group:
            self.consider(self.nodes)
        if self.interruption:
            raise self.interruption
        counted = [f for end, f in self.ended.values() if f and end is not End.TOLERATED]
        return min(counted, key=lambda failure: not failure.is_final, default=None)

    def consider(self, nodes: list[Node]) -> None:
        queue = deque(nodes)
        while queue:
            node = queue.popleft()
            if node in self.undecided and (end := verdict(node, self.ended)):
                self.undecided.remove(node)
                if end is End.SUCCESS:
                    self.group.start_soon(self.branch, node, _handled(node, self.ended))
                else:
                    if end is End.SKIPPED:
                        self.skip(node)
                    self.ended[node.task.name] = Ending(end)
                    queue += self.dependents.get(node.task.name, [])

    async def branch(self, node: Node, handled: Failure | None) -> None:
        try:
            async with self.slots:
                self.ended[node.task.name] = await self.start(node, handled)
        except Interrupted as interruption:
            # Raised from here, it would reach the caller wrapped in an ExceptionGroup.
            self.interruption = self.interruption or interruption
            self.group.cancel_scope.cancel()
        else:
            self.consider(self.dependents.get(node.task.name, []))
