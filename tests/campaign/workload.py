"""The transfers that a seed stands for, and what each must leave behind."""

import random
from typing import NamedTuple

ACCOUNTS = 10_000
OPENING_BALANCE = 1_000_000
EVEN_START = 500  # transfers with equal shares, so that a short run has plenty of every kind

# The ledger has no unique key, so a repeat shows as a second row.
TABLES = f"""
    CREATE TABLE accounts (id int PRIMARY KEY, balance bigint NOT NULL) WITH (fillfactor = 50);
    INSERT INTO accounts SELECT generate_series(0, {ACCOUNTS - 1}), {OPENING_BALANCE};
    CREATE TABLE ledger (n bigint, step text);
    CREATE INDEX ON ledger (n);
    ANALYZE accounts;
"""


class Kind(NamedTuple):
    share: float
    package: str
    home: tuple[str, ...] = ("paid",)  # the ledger rows that it must leave in each database
    other: tuple[str, ...] = ()
    jobs: int = 1  # with its follow-up


KINDS = {
    "plain": Kind(90, "transfer"),
    "sent twice": Kind(2, "transfer"),
    "delayed": Kind(1, "transfer"),
    "submitted in a transaction": Kind(1, "transfer"),
    "submitted and rolled back": Kind(0.5, "transfer", (), jobs=0),
    "with a follow-up": Kind(2, "chained", ("paid", "followed"), jobs=2),
    "in Python": Kind(1, "scripted"),
    "on two servers": Kind(1, "across", ("paid", "saw 1"), ("received",), 2),
    "in several transactions": Kind(0.5, "staged", ("paid", "saw 1", "followed"), ("received",), 2),
    "failing once": Kind(0.5, "flaky", ("paid", "followed"), jobs=2),
    "failing always": Kind(0.5, "doomed", ()),
}


class Transfer(NamedTuple):
    n: int
    kind: str
    payer: int
    payee: int
    amount: int


def transfers(seed, jobs):
    """As many as make `jobs` jobs, follow-ups included and second copies not."""
    chance, shares = random.Random(seed), [kind.share for kind in KINDS.values()]
    n = 0
    while jobs > 0:
        [name] = chance.choices(list(KINDS), None if n < EVEN_START else shares)
        if KINDS[name].jobs <= jobs:
            n, jobs = n + 1, jobs - KINDS[name].jobs
            yield Transfer(n, name, *chance.sample(range(ACCOUNTS), 2), chance.randint(1, 999))
