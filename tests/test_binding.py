"""Values reach SQL as their declared types, and come back whole."""

from datetime import date
from decimal import Decimal

import pytest

TABLES = """
    CREATE TYPE mood AS ENUM ('calm', 'cross');
    CREATE DOMAIN code AS varchar(3);
    CREATE TABLE things (
        id bigint, name varchar(3), code code, mood mood, letter char(3), tags int[]);
"""


async def evaluate(project, query, **parameters):
    """Each parameter is a type and a value. Returns the query's value, or its error."""
    declared = ", ".join(f"{name}: '{kind}'" for name, (kind, _) in parameters.items())
    project.write(
        "query",
        f"parameters: {{{declared}}}\nreturns: [v]\ntasks:\n- into: [v]\n  sql: |\n    {query}",
    )
    report = await project.run("query", {name: value for name, (_, value) in parameters.items()})
    return report.attempt.failure.error if report.attempt.failure else report.result["v"]


@pytest.fixture
async def things(project):
    await project.db.execute(TABLES)
    return project


async def test_a_decimal_is_not_truncated_to_fit_its_neighbour(project):
    assert (
        str(await evaluate(project, "SELECT :amount * 2", amount=("decimal", "19.90"))) == "39.80"
    )
    long = "9" * 5000 + ".25"
    assert await evaluate(project, "SELECT :n", n=("decimal", long)) == Decimal(long)


async def test_text_with_quotes_colons_and_dollars_stays_text(project):
    text = '\'); DROP TABLE x; -- :t $1 ${t} $t \\ "é"'
    query = "SELECT :t || ' :t $1' || $q$:t$q$ /* :u */ || (ARRAY['a', 'b'])[2:2]::text -- :v"
    assert await evaluate(project, query, t=("text", text)) == text + " :t $1:t{b}"


@pytest.mark.parametrize("column", ["name", "code", "letter"])
async def test_a_value_too_long_for_its_column_fails(things, column):
    query = f"INSERT INTO things ({column}) VALUES (:t) RETURNING {column}::text"
    assert await evaluate(things, query, t=("text", "abc")) == "abc"
    assert "value too long" in await evaluate(things, query, t=("text", "abcd"))


async def test_text_is_read_as_a_quoted_literal_would_be(things):
    query = (
        "INSERT INTO things (mood, name) VALUES (:t, left(:t, 2)) "
        "RETURNING to_jsonb(:t) || jsonb_build_array(:t, name, :t IS NULL)"
    )
    assert await evaluate(things, query, t=("text", "calm")) == ["calm", "calm", "ca", False]
    grouped = "SELECT :t || n FROM generate_series(1, 1) n GROUP BY :t || n"
    assert await evaluate(things, grouped, t=("text", "a")) == "a1"


async def test_an_int_narrows_only_where_a_function_wants_it(project):
    query = "SELECT (:day + :n) || left('abc', :n) || :big * :n"
    found = await evaluate(
        project, query, day=("date", date(2026, 3, 25)), n=("int", 2), big=("int", 2**40)
    )
    assert found == f"2026-03-27ab{2**41}"
    assert "out of range" in await evaluate(project, "SELECT left('abc', :n)", n=("int", 2**40))
    assert await evaluate(project, "SELECT :n * :n", n=("int", 2**20)) == 2**40


async def test_lists_and_json_are_bound_with_their_types(things):
    query = (
        "SELECT :ids @> ARRAY[2] AND 3 = ANY(:ids) "
        "AND :doc.price * 2 = 39.80 AND :doc ->> 'name' = :doc.name"
    )
    doc = {"price": Decimal("19.90"), "name": "a"}
    assert await evaluate(things, query, ids=("int[]", [2, 3]), doc=("json", doc)) is True


async def test_a_value_of_an_unlisted_type_keeps_its_type_between_tasks(things):
    things.write(
        "carry",
        """
        returns: [later, same, label, count]
        tasks:
          - sql: |
              WITH made AS (INSERT INTO things (mood) VALUES ('cross') RETURNING mood)
              SELECT interval '1 month', mood, 0.1::float4, 10000::numeric FROM made
            into: [span, mood, small, round]
          - sql: SELECT n, '\\x00ff'::bytea AS raw FROM generate_series(1, 2) n
            rows: found
            count: count
          - foreach: $found
            as: row
            tasks:
              - sql: SELECT (date '2026-01-31' + :span)::date,
                  :mood > 'calm' AND :small = 0.1::float4 AND length(:row.raw) = 2
                into: [later, same]
          - {python: "labels:label", with: {text: "${round}"}, into: [label]}
        """,
    )
    things.write("labels.py", "def label(ctx, text): return text")
    assert (await things.run("carry")).result == {
        "later": "2026-02-28",
        "same": True,
        "label": "10000",
        "count": 2,
    }


@pytest.mark.parametrize(
    ("query", "cure"),
    [
        ("SELECT 1 WHERE false", "returned none"),
        ("VALUES (1), (2)", 'use "rows"'),
        ("SELECT 1, 2", "returns 2 columns"),
        ("DELETE FROM things", "Add RETURNING"),
    ],
)
async def test_into_takes_exactly_one_row_of_as_many_columns(things, query, cure):
    assert cure in await evaluate(things, query)


async def test_a_sql_file_runs_its_statements_in_order(things):
    things.write(
        "sql/fill.sql",
        "\ufeffINSERT INTO things (id) VALUES (:n);\r\n"
        "-- and again\r\nUPDATE things SET id = id + :n;\r\n",
    )
    things.write(
        "fill",
        "parameters: {n: int}\n"
        "tasks: [{sql_file: sql/fill.sql, count: changed}]\nreturns: [changed]",
    )
    assert (await things.run("fill", {"n": 2})).result == {"changed": 1}
    assert await things.column("SELECT id FROM things") == [4]


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("date", "9999-12-31"),
        ("date", "0001-01-01"),
        ("timestamp", "0001-01-01T00:00:00Z"),
        ("timestamp", "9999-12-31T23:59:59.999999Z"),
    ],
)
async def test_the_first_and_last_days_are_not_taken_for_infinity(project, kind, text):
    query = f"SELECT isfinite(:one) AND :one = '{text}' AND :many = ARRAY[:one, NULL]"
    assert (
        await evaluate(project, query, one=(kind, text), many=(f"{kind}[]", [text, None])) is True
    )


@pytest.mark.parametrize("day", ["infinity", "9999-12-31", "0044-03-15 BC", "2026-03-25"])
async def test_any_day_passes_whole_from_task_to_task_and_through_a_checkpoint(project, day):
    await project.db.execute("CREATE TABLE switch AS SELECT 0 AS divisor")
    values = f"date '{day}', timestamptz '{day}', ARRAY[date '{day}']"
    project.write(
        "carry",
        f"""
        transaction: supported
        returns: [same]
        tasks:
          - {{sql: "SELECT {values}", into: [a, b, c]}}
          - {{sql: "SELECT (:a, :b, :c) = ({values}) FROM switch WHERE 1/divisor = 1", into: same}}
        """,
    )
    assert (await project.run("carry", id="a")).attempt.failure.error == "division by zero"
    await project.db.execute("UPDATE switch SET divisor = 1")
    assert (await project.run("carry", id="a")).result == {"same": True}


async def test_texts_fit_enum_lists_and_groups_and_ints_fit_smallint(things):
    await things.db.execute(
        "INSERT INTO things (mood) VALUES ('calm');"
        "CREATE FUNCTION small(smallint, int) RETURNS int RETURN $1 + $2"
    )
    query = (
        "SELECT left(:t, id::int) IS NULL AND small(:n, :big) = 100002 FROM things "
        "WHERE mood = ANY(:all) AND mood = :k GROUP BY left(:t, id::int)"
    )
    given = {"t": ("text", "calm"), "k": ("text", "calm"), "all": ("text[]", ["calm"])}
    assert await evaluate(things, query, **given, n=("int", 2), big=("int", 100_000)) is True
    assert await evaluate(things, "SELECT unnest(:all)", **given) == "calm"
    assert await evaluate(things, "SELECT :all", **given) == ["calm"]


async def test_text_from_sql_is_not_taken_for_a_json_string(project):
    project.write("doc", """{variables: {j: json}, tasks: [{set: {j: "'{}'"}}]}""")
    assert "Cast it in the SQL" in (await project.run("doc")).attempt.failure.error


async def test_a_list_is_an_array_or_jsonb_whatever_its_items(project):
    for items in ([], [None], [1], [1, 2.5]):
        order = {"order": ("json", {"ids": items})}
        among = "SELECT count(*) FROM (VALUES (1.0), (2.5)) AS t (n) WHERE n"
        for query in (
            f"{among} = ANY(:order.ids)",
            f"{among} IN (SELECT unnest(:order.ids)::numeric)",
        ):
            assert await evaluate(project, query, **order) == len([*filter(None, items)]), items
        length = await evaluate(project, "SELECT jsonb_array_length(:order.ids)", **order)
        assert length == len(items)
    assert await evaluate(project, "SELECT :t ->> 0", t=("text[]", ["a"])) == "a"
    query = "SELECT jsonb_array_length(:order.tags)"
    assert await evaluate(project, query, order=("json", {"tags": ["a"]})) == 1
    empties = ("json", {name: [] for name in "abcd"})
    for rows in (
        "unnest(:o.a, :o.b, :o.c, :o.d) AS t (a, b, c, d) WHERE a + b + c = d",
        "unnest(:o.a, :o.b, :o.c) AS t (a, b, c) WHERE a + c = length(b)",
    ):
        assert await evaluate(project, f"SELECT count(*) FROM {rows}", o=empties) == 0


async def test_rows_that_nobody_reads_are_computed_and_counted_but_not_decoded(things):
    await things.db.execute(
        """
        CREATE TABLE ledger (n int, amount money);
        CREATE FUNCTION post(n bigint, OUT id int, OUT mood mood) LANGUAGE sql
            AS $$ INSERT INTO ledger VALUES (n) RETURNING n, 'calm'::mood $$;
        CREATE FUNCTION book(n bigint) RETURNS ledger LANGUAGE sql
            AS $$ INSERT INTO ledger VALUES (n, 1) RETURNING * $$
        """
    )
    package = """
        parameters: {n: int}
        returns: [booked]
        tasks:
          - sql: SELECT post(:n), date '20000-01-01'
          - sql: WITH two AS (VALUES (2), (3)) SELECT book(column1) FROM two
            count: booked
    """
    things.write("post", package)
    assert (await things.run("post", {"n": 1})).result == {"booked": 2}
    assert await things.column("SELECT n FROM ledger ORDER BY n") == [1, 2, 3]
    assert "SELECT * FROM f(...)" in await evaluate(things, "SELECT book(4)")


async def test_columns_of_unusual_types_are_read_as_their_text(things):
    await things.db.execute("""
        CREATE DOMAIN span AS interval; CREATE DOMAIN long_span AS span;
        CREATE DOMAIN spans AS span[]; CREATE TYPE pair AS (a int, b mood);
    """)
    for expression in (
        *(f"'1 day'::{kind}" for kind in ("span", "long_span", "interval(2)")),
        *(f"'{{1 day}}'::{kind}" for kind in ("span[]", "spans")),
        "ARRAY['calm'::mood]",
        "ROW(1, 'a')",
        "ROW(1, 'calm')::pair",
        "pg_sleep(0)",
        "'things'::regclass",
        "point(1, 2)",
        "int4range(1, 3)",
        "'a'::char(3)",
    ):
        expected = await things.db.fetchval(f"SELECT ({expression})::text")
        assert await evaluate(things, f"SELECT {expression}") == expected, expression
