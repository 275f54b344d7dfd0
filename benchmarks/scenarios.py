"""The scenarios of `benchmarks.wide`. Enlist and the peers take their jobs from the same tasks."""

import random
from dataclasses import dataclass, field

from benchmarks.workload import ON_HAND, Row

SCHEMA = """
    CREATE TABLE shipments (order_id bigint PRIMARY KEY);
    CREATE TABLE notes (order_id bigint PRIMARY KEY, note text NOT NULL);
    CREATE TABLE reorders (sku int NOT NULL);
    CREATE SEQUENCE failures;
"""

PARAMETERS = {"order_id": "int", "sku": "int", "amount": "decimal"}
IS_LOW, IS_UNLUCKY = ":on_hand % 2 = 1", ":order_id % 10 = 0 AND :attempt = 1"
# What a peer's job asks in Python.
CONDITIONS = {
    IS_LOW: lambda values: values["on_hand"] % 2 == 1,
    IS_UNLUCKY: lambda values: values["order_id"] % 10 == 0 and values["attempt"] == 1,
}

RECORD = {"sql": "INSERT INTO orders VALUES (:order_id, :sku, :amount)"}
RESERVE = {"sql": "UPDATE stock SET on_hand = on_hand - 1 WHERE sku = :sku"}
BOOK = {"sql": "INSERT INTO ledger VALUES (:order_id, :amount)"}
SHIP = {"sql": "INSERT INTO shipments VALUES (:order_id)"}
NOTE = {"sql": "INSERT INTO notes VALUES (:order_id, :note)"}
FOLLOW_UP = {"submit": "book", "with": {name: f"${name}" for name in PARAMETERS}}
RESERVE_INTO = {"sql": f"{RESERVE['sql']} RETURNING on_hand", "into": ["on_hand"]}
REORDER = {"sql": "INSERT INTO reorders VALUES (:sku)", "when": IS_LOW}
READ = {"sql": "SELECT on_hand FROM stock WHERE sku = :sku", "into": ["on_hand"]}
WRITE = {"sql": "UPDATE stock SET on_hand = :on_hand - 1 WHERE sku = :sku"}
# A sequence outlives the rollback, and so shows that the failures happened.
FAIL = {"sql": "SELECT nextval('failures') / 0", "when": IS_UNLUCKY}
ORDER = [RECORD, RESERVE, BOOK]

SHIPPED = "SELECT count(*) = {jobs} FROM shipments"
REORDERED = (
    f"SELECT sum(({ON_HAND} - on_hand + 1) / 2) = (SELECT count(*) FROM reorders) FROM stock"
)
FAILED = "SELECT is_called AND last_value >= {jobs} / 10 FROM failures"


@dataclass(frozen=True)
class Scenario:
    title: str
    # The jobs are dealt in turn to the packages whose names start with "order".
    packages: dict[str, list[Row]] = field(default_factory=lambda: {"order": ORDER})
    values: Row = field(default_factory=dict)  # replace or add to each job's parameters
    isolation: str = "read_committed"
    share: float = 1  # of --jobs
    measure: str = "rate"
    check: str = "SELECT true"  # beside the audit of orders, stock and ledger
    peers: tuple[str, ...] = ("dramatiq", "taskiq")
    beside: str = ""  # the scenario that the ratio is taken to, in place of the best peer
    client: str = "async"
    environment: dict[str, str] = field(default_factory=dict)
    is_blocking: bool = False
    is_distant: bool = False
    has_second_database: bool = False  # `check` then runs there
    is_default: bool = True

    def package_for(self, row: Row) -> str:
        names = [name for name in self.packages if name.startswith("order")]
        return names[row["order_id"] % len(names)]


def _one(*tasks: Row) -> dict[str, list[Row]]:
    return {"order": list(tasks)}


def _noted(title: str, size: int, share: float) -> Scenario:
    values = {"note": random.Random(0).randbytes(size // 2).hex()}
    check = f"SELECT count(*) = {{jobs}} FROM notes WHERE octet_length(note) = {size}"
    return Scenario(title, _one(*ORDER, NOTE), values, share=share, measure="memory", check=check)


SCENARIOS = {
    "plain": Scenario("The order job"),
    "follow-up": Scenario(
        "An order and its follow-up job",
        {"order": [RECORD, RESERVE, FOLLOW_UP], "book": [BOOK]},
        share=0.5,
    ),
    "into-when": Scenario(
        "into and when", _one(RECORD, RESERVE_INTO, REORDER, BOOK), check=REORDERED
    ),
    "one-database": Scenario(
        "One database, no fast path",
        _one(*ORDER, SHIP),
        share=0.5,
        check=SHIPPED,
        peers=(),
        environment={"ENLIST_FAST_PATH": "false"},
    ),
    "two-databases": Scenario(
        "Two databases, on one server",
        _one(*ORDER, SHIP | {"connection": "fulfilment"}),
        share=0.5,
        check=SHIPPED,
        peers=(),
        beside="one-database",
        has_second_database=True,
    ),
    "mix": Scenario("Ten packages, interleaved", {f"order_{n}": ORDER for n in range(10)}),
    "failing": Scenario("One job in ten fails once", _one(*ORDER, FAIL), share=0.5, check=FAILED),
    "1kb": _noted("A parameter of 1 KB", 1_000, share=1),
    "1mb": _noted("A parameter of 1 MB", 1_000_000, share=0.03),
    "hot-row": Scenario("A hot row", values={"sku": 1}, share=0.5),
    "hot-serializable": Scenario(
        "A hot row, serializable read then write",
        _one(RECORD, READ, WRITE, BOOK),
        {"sku": 1},
        isolation="serializable",
        share=0.5,
        peers=(),
        beside="hot-row",
    ),
    "blocking-def": Scenario("A blocking def", share=0.5, is_blocking=True),
    "distant": Scenario("A database 1 ms away", share=0.5, is_distant=True),
    # Taskiq has no blocking client.
    "submit": Scenario(
        "Blocking submit", share=0.2, measure="singly", client="blocking", peers=("dramatiq",)
    ),
    "submit-many": Scenario(
        "Blocking submit_many", measure="together", client="blocking", peers=("dramatiq",)
    ),
    "transactional": Scenario(
        "Submits, a transaction each", measure="outbox", client="transactional", peers=()
    ),
    "commands": Scenario(
        "500 packages",
        {f"order_{n}": [RECORD, RESERVE_INTO, REORDER, BOOK] for n in range(500)},
        measure="commands",
        peers=(),
    ),
    "backlog": Scenario("A long backlog", share=100, measure="memory", is_default=False),
}
