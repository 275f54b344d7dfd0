"""Errors that differ only in their data fold to one cause, and other errors stay apart."""

import enum
import json
from datetime import date, datetime
from pathlib import Path
from uuid import UUID

import asyncpg
import pytest

from enlist.engine.outcomes import Failure
from enlist.store.causes import fold
from enlist.transactions.explain import explain

TABLES = """
    CREATE TYPE mood AS ENUM ('calm');
    CREATE TABLE t1 (name text PRIMARY KEY, n int NOT NULL DEFAULT 1 CHECK (n > 0));
    CREATE TABLE t2 (name text PRIMARY KEY REFERENCES t1);
"""
VALUES = ["alice", "o'neil (jr), 2nd", 'say "hi"', "Zoë-" + "long " * 300]
STATEMENTS = [
    "INSERT INTO t1 VALUES ($1), ($1)",
    "INSERT INTO t2 VALUES ($1), ($1)",
    "INSERT INTO t2 VALUES ($1)",
    "INSERT INTO t1 VALUES ($1, NULL)",
    "INSERT INTO t1 VALUES ($1, -1)",
    *(f"SELECT $1::text::{kind}" for kind in ("int", "uuid", "date", "mood", "int[]", "bool")),
    "SELECT (99999999999 * length($1))::text::int",
    "SELECT address1, $1::text FROM t1",
    "SELECT address2, $1::text FROM t1",
]
Colour = enum.Enum("Colour", "red")
CALLS = [
    int,
    float,
    UUID,
    Colour,
    date.fromisoformat,
    lambda text: datetime.strptime(text, "%Y"),
    lambda text: json.loads(" " * len(text)),
    lambda text: Path("/absent", text[:50]).read_text(),
    lambda text: {}[len(text)],
    lambda text: {}["customer"],
    lambda text: {}["sku"],
    lambda text: None.street1,
    lambda text: None.street2,
]


def assert_one_cause_each(causes):
    assert [found for found in causes if len(found) > 1] == []
    assert len(set.union(*causes)) == len(causes)


async def test_postgresql_errors_fold_to_their_causes(db):
    await db.execute(TABLES)

    async def cause(statement, value):
        with pytest.raises(asyncpg.PostgresError) as caught:
            await db.execute(statement, value)
        return fold(Failure.of(explain(caught.value, []), None).error)

    assert_one_cause_each([{await cause(s, value) for value in VALUES} for s in STATEMENTS])


def test_python_errors_fold_to_their_causes():
    def cause(call, value):
        with pytest.raises((ValueError, OSError, KeyError, AttributeError)) as caught:
            call(value)
        return fold(Failure.of(caught.value, None).error)

    assert_one_cause_each([{cause(call, value) for value in VALUES[:3]} for call in CALLS])


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (
            "order-1042 is short by -19.90 on 2026-03-25T14:30:00+01:00",
            "order-# is short by # on #",
        ),
        ("no rows for [1, 22, 333]", "no rows for [#]"),
        ("cus_Nf3xQ and abcdefab-abcd-4bcd-abcd-abcdefabcdef", "cus_# and #"),
        ("bounced: a.b@example.org.", "bounced: …@…."),
        ("HTTP 503 from https://pay.test/charges/abc?k=v", "HTTP 503 from https://pay.test/…"),
        ("boto3.S3Error: slow down\nrequest abc", "boto3.S3Error: slow down"),
        ('Parameter "line2" (int) is [1, "a"], but must', 'Parameter "line2" (int) is …, but must'),
        ("Ada Lovelace of job alpha is blocked", "# of job # is blocked"),
    ],
)
def test_ids_numbers_and_the_jobs_own_values_are_folded(error, cause):
    assert fold(error, ["alpha", "Ada Lovelace", "Ada", 5, "is"]) == cause
