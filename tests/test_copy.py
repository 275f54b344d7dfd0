"""`copy`, within one connection and between two."""

import asyncio
import gc
import tracemalloc

import asyncpg
import pytest

from enlist.errors import PackageError


@pytest.fixture
async def other(project, new_database):
    url = project.env["ENLIST_CONNECTION_OTHER"] = await new_database()
    connection = await asyncpg.connect(url)
    yield connection
    connection.terminate()


@pytest.fixture
def copy(project, other):
    """Copy into a new table `t` at home, and give the failure's text, or else the count."""

    async def run(query, columns, source="other", more="", **values):
        await project.db.execute(f"DROP TABLE IF EXISTS t; CREATE TABLE t ({columns})")
        package = f"""
            parameters:
              word: {{type: text, default: x}}
              price: {{type: decimal, default: 19.90}}
              ids: {{type: "int[]", default: [1, 3]}}
            tasks:
              - copy: |
                  {query}
                from: {source}
                table: t
                count: n
                {more}
            returns: [n]
        """
        project.write("move", package)
        report = await project.run("move", values)
        if failure := report.attempt.failure:
            assert await project.db.fetchval("SELECT count(*) FROM t") == 0
            return failure.error
        return report.result["n"]

    return run


both_ways = pytest.mark.parametrize("source", ["home", "other"])


@both_ways
async def test_values_stay_values_and_columns_are_matched_by_name(db, copy, source):
    word = "'); DROP TABLE t; -- \\ $1 :word \n\\.\té"
    query = """WITH s AS (SELECT generate_series(1, 5) AS id) SELECT :price * 2 AS "Net %", id,
        :word AS word, '$1' AS mark FROM s WHERE id = ANY(:ids) -- the end""".replace("\n", "")
    columns = """word text, mark text, id int GENERATED ALWAYS AS IDENTITY, "Net %" numeric,
        absent int DEFAULT 7"""
    assert await copy(query, columns, source, word=word) == 2
    rows = await db.fetch('SELECT word, mark, id, "Net %"::text, absent FROM t ORDER BY id')
    assert list(map(tuple, rows)) == [(word, "$1", n, "39.80", 7) for n in (1, 3)]


CONVERSIONS = [
    ("2.5", "int", "3"),
    ("7::int8", "int2", "7"),
    ("1.239::float8", "numeric(5, 2)", "1.24"),
    ("true", "text", "true"),
    ("'ab'::text", "char(3)", "ab"),
    ("ARRAY[1, NULL]", "numeric[]", "{1,NULL}"),
    ("'{\"b\":1}'::json", "jsonb", '{"b": 1}'),
    ("'2026-03-25 23:30Z'::timestamptz", "date", "2026-03-25"),
    ("'2026-03-25 23:30'::timestamp", "timestamptz", "2026-03-25 23:30:00+00"),
    ("make_date(2026, 4, 3)", "date", "2026-04-03"),
    ("-'1 day 2 hours'::interval", "interval", "-1 days -02:00:00"),
    ("NULL::int", "text", None),
]


@both_ways
async def test_types_convert_as_in_an_assignment_whatever_the_sources_settings(
    db, other, copy, source
):
    name = await other.fetchval("SELECT current_database()")
    for setting in ("DateStyle='SQL, DMY'", "TimeZone='Asia/Tokyo'", "IntervalStyle=sql_standard"):
        await other.execute(f"ALTER DATABASE {name} SET {setting}")
    for each in (db, other):
        await each.execute("CREATE TYPE mood AS ENUM ('glad')")
    # A type of the user's own makes all the rows travel as text.
    for cases in (CONVERSIONS, [*CONVERSIONS, ("'glad'::mood", "mood", "glad")]):
        query = ", ".join(f"{value} AS c{n}" for n, (value, _, _) in enumerate(cases))
        columns = ", ".join(f"c{n} {kind}" for n, (_, kind, _) in enumerate(cases))
        assert await copy(f"SELECT {query}", columns, source) == 1
        texts = ", ".join(f"c{n}::text" for n in range(len(cases)))
        assert list(await db.fetchrow(f"SELECT {texts} FROM t")) == [case[2] for case in cases]


MANY = "FROM generate_series(1, 100000) n"
FAILURES = [
    ("SELECT 'abcd'::text AS v", "v varchar(3)", "too long"),
    ("SELECT 1 AS v", "v bool", "of type boolean but expression is of type integer"),
    ("SELECT 1 AS amuont", "amount int", 'no column "amuont". Did you mean "amount"?'),
    ("SELECT 1 AS v, 2 AS v", "v int", 'two columns named "v"'),
    (f"SELECT 1 / (n - 90000) AS v {MANY}", "v int", "division by zero"),
    (f"SELECT n AS v {MANY}", "v int CHECK (v > 1)", "check constraint"),
    (f"SELECT 1 / (n - 90000) AS v {MANY}", "v int CHECK (v > 1)", "violates|division"),
]


@both_ways
async def test_a_failure_on_either_side_is_named_and_copies_nothing(copy, source):
    for query, columns, expected in FAILURES:
        error = await copy(query, columns, source)
        assert any(each in error for each in expected.split("|")), error


async def test_a_copy_stops_at_its_timeout_whichever_side_is_slow(copy):
    for query, columns in [
        ("SELECT 1 AS v FROM pg_sleep(600)", "v int"),
        ("SELECT generate_series(1, 1000000000) AS v", "v int CHECK (pg_sleep(600) IS NULL)"),
    ]:
        assert "timed out" in await copy(query, columns, more="timeout: 300ms")


async def test_a_copy_starts_over_when_a_target_that_holds_it_back_is_lost(db, copy):
    await db.execute("CREATE SEQUENCE once")
    dies = "pg_terminate_backend(pg_backend_pid()) FROM pg_sleep(0.5)"
    await db.execute(f"CREATE FUNCTION dies() RETURNS bool RETURN (SELECT {dies})")
    query = "SELECT repeat('x', 10000) AS v FROM generate_series(1, 3000)"
    # asyncpg leaves the loss in a future that nobody can reach, and the loop reports that.
    # If the server's last word finds no waiter, its protocol raises, which also ends the socket.
    loop, reports = asyncio.get_running_loop(), []
    handler = loop.get_exception_handler()
    loop.set_exception_handler(lambda _, report: reports.append(report))
    try:
        assert await copy(query, "v text CHECK (nextval('once') > 1 OR dies())") == 3000
        gc.collect()
    finally:
        loop.set_exception_handler(handler)
    others = {type(report.get("exception")) for report in reports if "protocol" not in report}
    assert others <= {asyncpg.ConnectionDoesNotExistError}


async def test_a_source_that_talks_loses_no_rows(other, copy):
    talk = """CREATE OR REPLACE FUNCTION talk(n int) RETURNS int LANGUAGE plpgsql
        AS $$ BEGIN RAISE {} 'at %', n; RETURN n; END $$"""
    query = "SELECT talk(n) AS v FROM generate_series(1, 2000) n"
    await other.execute(talk.format("WARNING"))
    assert await copy(query, "v int") == 2000
    await other.execute(talk.format("INFO"))
    assert "Use RAISE NOTICE" in await copy(query, "v int")


async def test_a_slow_target_holds_the_source_back(copy):
    query = "SELECT n, repeat('x', 10000) AS v FROM generate_series(1, 6000) n"
    tracemalloc.start()
    try:
        assert await copy(query, "n int CHECK (n > 1 OR pg_sleep(0.5) IS NOT NULL), v text") == 6000
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


async def test_copies_see_their_transactions_rows_and_commit_with_it_or_not_at_all(project, other):
    await project.db.execute("CREATE TABLE a (v int); CREATE TABLE b (v int)")
    await other.execute("CREATE TABLE c (v int)")
    package = """
        parameters: {divisor: int}
        tasks:
          - sql: INSERT INTO a VALUES (1), (2)
          - {copy: SELECT v FROM a, table: b}
          - {copy: DELETE FROM a RETURNING v, from: home, connection: other, table: c}
          - sql: SELECT 1 / :divisor
    """
    project.write("move", package)
    for divisor, expected in [(0, []), (1, [1, 2])]:
        await project.run("move", {"divisor": divisor})
        assert await project.column("SELECT v FROM a") == []
        assert await project.column("SELECT v FROM b ORDER BY v") == expected
        assert [row[0] for row in await other.fetch("SELECT v FROM c ORDER BY v")] == expected


MISTAKES = {
    "copy: SELECT 1; SELECT 2, table: t": "must be one query",
    "copy: TRUNCATE t, table: t": "must be one query",
    "copy: 'SELECT :nope', table: t": "uses :nope",
    "copy: SELECT 1, table: t, from: elsewhere": 'unknown connection "elsewhere"',
    "copy: SELECT 1, table: t; DROP TABLE t": "must be a fixed name",
    "load: a.csv": '"table" is missing',
    "load: 'http://127.0.0.1/a.csv', table: t": "loads a URL",
    "load: '${nope}.csv', table: t": "uses $nope",
    "load: a.csv, table: t, delimiter: ab": "must be one character",
    "load: a.csv, table: t, encoding: klingon": "names no text encoding",
    "load: a.csv, table: t, date_order: ymd": 'must be "dmy" or "mdy"',
    "load: a.csv, table: t, columns: [a, a]": "none twice",
    "load: a.csv, table: t, columns: a": "must be a list",
    "load: a.csv, table: t, max_rejects: 5": 'needs "rejects"',
    "load: a.csv, table: t, rejects: t": "Name another",
    "download: $job_id, to: a": 'lets "job_id" choose the server',
    "download: 'http://127.0.0.1${job_id}', to: a": "choose the server",
    "download: '${env.BASE}${job_id}', to: a": "choose the server",
    "download: 'file:///a.csv', to: a": "must be a URL with a host",
    "download: 'ftp://me:pass/word@127.0.0.1/a', to: a": "write / ? # as",
    "download: 'ftp://127.0.0.1/a', to: a, headers: {A: b}": "only HTTP",
    "download: 'http://127.0.0.1/a', to: in/": "Add the name of the file",
}


async def test_a_data_tasks_mistakes_are_refused_before_anything_runs(project):
    for keys, expected in MISTAKES.items():
        project.write("wrong", f"tasks:\n  - {{{keys}}}")
        with pytest.raises(PackageError) as raised:
            await project.run("wrong")
        assert "wrong.yaml:2" in str(raised.value)
        assert expected in str(raised.value)
