"""The lexer sees statements, quotes, comments and references where PostgreSQL does."""

import random

import asyncpg
import pytest

from enlist import sql

NOISE = [*"';\"\\$:-*/ \n\r\tEé", "''", "$$", "$a$", "--", "/*", "*/", " :x", "; COMMIT", "\\'"]
QUOTES = [
    ("'", "'"),
    ("E'", "'"),
    ("e'a'\n'", "'"),
    ("'a' -- c\n'", "'"),
    ("E'a' -- '\r '", "'"),
    ("U&'", "'"),
    ("N'", "'"),
    ("$$", "$$"),
    ("$a$", "$a$"),
    ("$é_1$", "$é_1$"),
    ('1 AS "', '"'),
    ("1 AS a$$", ""),
    ("1 /*", "*/"),
    ("1 /* /*", "*/ */"),
    ("1 --", "\n"),
    ("1 +--", "\r1"),
    ("(ARRAY[1, 2])[1:2]::text /*", "*/"),
]


def script(chance):
    """Noise may close its quote early, so only the server knows what the script means."""

    def column():
        opening, closing = chance.choice(QUOTES)
        return opening + "".join(chance.choices(NOISE, k=chance.randrange(4))) + closing

    statements = (f"SELECT {column()}, :x, {column()}" for _ in range(chance.randint(1, 2)))
    return chance.choice([";", " ;\n; "]).join(statements) + chance.choice(["", ";", "; -- end"])


async def test_random_scripts_are_split_and_bound_as_the_server_reads_them(db):
    chance, accepted = random.Random(6), 0

    async def error_of(text):
        try:
            await db.prepare(text, name="")
        except asyncpg.PostgresError as error:
            return str(error)
        return ""

    for _ in range(2500):
        text = script(chance)
        try:
            statements = sql.parse(text)
        except ValueError:
            assert await error_of(text.replace(":x", " 7")), text
            continue
        # A reference that the lexer missed is a syntax error, and one that it imagined inside
        # quotes leaves the server a parameter short.
        counts, errors = [len(s.references) for s in statements], []
        for statement, count in zip(statements, counts, strict=True):
            bound = statement.render([f"(${n + 1}::int)" for n in range(count)])
            errors.append(await error_of(bound))
            if not errors[-1]:
                assert len((await db.prepare(bound, name="")).get_parameters()) == count, text
        names = {name for statement in statements for name in statement.references}
        if names <= {"x"}:
            whole = await error_of(text.replace(":x", " 7 "))
            is_several = "multiple commands" in whole
            if not whole or is_several:
                assert is_several == (len(statements) > 1), text
                assert not any("syntax" in e or "unterminated" in e for e in errors), text
                accepted += 1
    assert accepted > 700


@pytest.mark.parametrize(
    "text",
    [
        "CREATE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT CASE WHEN true THEN 1 END; END",
        "CREATE OR REPLACE PROCEDURE p() BEGIN ATOMIC END",
        "CREATE RULE r AS ON INSERT TO t DO (SELECT 1; SELECT 2)",
        "DO $$ BEGIN PERFORM 1; END $$",
        "SELECT begin atomic FROM t",
    ],
)
async def test_a_semicolon_inside_a_body_ends_no_statement(db, text):
    await db.execute("CREATE TABLE t (begin int)")
    first, second = sql.parse(f"{text}; COMMIT")
    await db.fetch(first.text)  # the server takes only one statement this way
    assert (first.text, first.controls_transaction, second.controls_transaction) == (
        text,
        False,
        True,
    )


async def test_exactly_the_statements_that_begin_or_end_a_transaction_are_known(db):
    for text in (
        *("COMMIT", "end work", "Abort", "/* c */ rollback", "ROLLBACK WORK AND CHAIN"),
        *("COMMIT AND CHAIN", "ROLLBACK TO a", "ROLLBACK WORK TO SAVEPOINT a", "RELEASE a"),
        *("PREPARE transaction AS SELECT 1", "SELECT 'commit'", "SAVEPOINT commit"),
    ):
        await db.execute("BEGIN")
        before = await db.fetchval("SELECT pg_current_xact_id()::text")
        await db.execute(f"SAVEPOINT a; {text}")
        has_ended = before != await db.fetchval("SELECT pg_current_xact_id()::text")
        await db.execute("ROLLBACK")
        assert sql.parse(text)[0].controls_transaction == has_ended, text
