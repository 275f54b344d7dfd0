"""The batched path and the ordinary one leave the same rows, results and errors."""

import random

import asyncpg
import pytest

from tests.project import Project

TABLES = """
    CREATE TYPE mood AS ENUM ('calm', 'cross');
    CREATE DOMAIN code AS varchar(4);
    CREATE TABLE stock (sku int PRIMARY KEY, on_hand int CHECK (on_hand >= 0), found bool);
    INSERT INTO stock SELECT n, 1000000 FROM generate_series(1, 300) n;
    CREATE TABLE seen (
        job text, n bigint, amount numeric, mood mood, code code, day date, moment timestamptz,
        ratio float8, doc jsonb, span interval, note text, level text);
    CREATE TABLE children (job text, n bigint, amount numeric, note text, fixed text);
    CREATE TABLE deferred (n int REFERENCES stock DEFERRABLE INITIALLY DEFERRED);
    CREATE TABLE paths (job text, is_batch bool);
    CREATE FUNCTION note_path(job text) RETURNS void LANGUAGE sql
        AS $$ INSERT INTO paths VALUES (job, current_query() LIKE 'CALL%') $$;
    CREATE FUNCTION meddle() RETURNS text LANGUAGE plpgsql AS $$
    DECLARE found_state text := current_setting('work_mem') || (to_regclass('pg_temp.left') IS NULL)
        || (SELECT count(*) FROM pg_locks
            WHERE pid = pg_backend_pid() AND classid = 9 AND objsubid = 2);
    BEGIN
        SET work_mem = '77kB'; CREATE TEMP TABLE "left" ();
        PERFORM pg_try_advisory_lock(9, pg_backend_pid());
        RETURN found_state;
    END $$;
"""
PARAMETERS = """
retry: {attempts: 1}
parameters:
  n: int
  amount: decimal
  mood: text
  code: text
  day: date
  moment: timestamp
  ratio: float
  doc: json
  note: {type: text, default: null}
"""
PACKAGES = {
    "types": """
tasks:
  - sql: SELECT note_path(:job_id)
  - name: write
    sql: |
      INSERT INTO seen VALUES (:job_id, :n * :attempt, :amount * 2, :mood, :code, :day + :n,
        :moment, :ratio, :doc, NULL, left(:note, :n) || ' $1 :n', -- not a value: :other
        current_setting('transaction_isolation'))
""",
    "flow": """
isolation: read_committed
variables: {total: {type: decimal, default: 0.50}}
tasks:
  - sql: SELECT note_path(:job_id)
  - name: take
    sql: UPDATE stock SET on_hand = on_hand - 1, found = true WHERE sku = :n AND found IS NULL
      RETURNING sku, make_interval(months => sku), :doc -> 'a', 'ab'::code, :day + 1, :moment
    into: [sku, span, inner, short, next_day, same_moment]
    count: taken
  - set: {total: ":total + :amount", half: ":sku / 2"}
  - when: ":half % 2 = 0"
    tasks:
      - sql: INSERT INTO seen (job, span, doc, amount, code, day, moment)
          VALUES (:job_id, :span * 2, :inner, :total, :short, :next_day, :same_moment) RETURNING 1
        count: written
      - {name: refuse, when: ":n % 20 = 0", reject: "no ${n}"}
  - {disabled: true, sql: SELECT 1 / 0}
returns: [total, taken, written, span, mood, day, next_day]
""",
    "sends": """
isolation: snapshot
tasks:
  - sql: SELECT note_path(:job_id)
  - submit: child
    id: "child-${job_id}-${n}"
    with: {n: $n, amount: $amount, note: $note, fixed: 010}
  - {name: late, sql: "INSERT INTO deferred VALUES (:n)"}
  - sql: INSERT INTO seen (job, note, level)
      VALUES (:job_id, meddle(), current_setting('transaction_isolation'))
""",
}
CHILD = """
isolation: read_committed
parameters: {n: int, amount: decimal, note: {type: text, default: null}, fixed: text}
tasks:
  - sql: INSERT INTO children VALUES (:job_id, :n, :amount, :note, :fixed)
"""
OUTCOME = [
    "SELECT t::text FROM seen t",
    "SELECT t::text FROM stock t",
    "SELECT t::text FROM children t",
    "SELECT t::text FROM deferred t",
    "SELECT (job_id, state, digest, package, attempts, result)::text FROM enlist.receipts",
    "SELECT (job_id, task, reason, error, jsonb_array_length(attempts))::text "
    "FROM enlist.dead_letters",
]


def random_jobs():
    chance = random.Random(7)
    jobs = [
        {
            "id": f"{package}'{n}",
            "package": package,
            "parameters": {
                "n": n,
                "amount": chance.choice(["19.90", "0", "-0.005", "10000", "1e3", "1" * 40]),
                "mood": "bored" if n % 20 == 1 else chance.choice(["calm", "cross"]),
                "code": "too long" if n % 20 == 2 else chance.choice(["007", "a'b"]),
                "day": chance.choice(["2026-03-25", "0001-01-01", "9999-12-31"]),
                "moment": chance.choice(["2026-03-25T14:30:00.000001+02:00", "0001-01-01T00:00Z"]),
                "ratio": chance.random(),
                "doc": chance.choice([{"a": None}, {"a": [1, "é"]}, None, "text"]),
                "note": chance.choices(["it's \\ $n :n ${n}", "", None], [10, 10, 1])[0],
            },
        }
        for package in PACKAGES
        for n in range(1, 321)
    ]
    return chance.sample(jobs, len(jobs)) + chance.sample(jobs, 50)


async def outcome(project, is_fast):
    await project.db.execute(TABLES)
    project.write("child", CHILD)
    for name, text in PACKAGES.items():
        project.write(name, PARAMETERS + text)
    await project.publish(*random_jobs())
    await project.burst(env={"ENLIST_FAST_PATH": str(is_fast)})
    batched = await project.column(
        "SELECT DISTINCT split_part(job, '''', 1) FROM paths WHERE is_batch"
    )
    assert set(batched) == (set(PACKAGES) if is_fast else set())
    return [sorted(await project.column(query)) for query in OUTCOME]


@pytest.fixture
async def twin(tmp_path_factory, servers, new_database):
    url = await new_database()
    db = await asyncpg.connect(url)
    made = Project(tmp_path_factory.mktemp("twin"), url, servers.rabbitmq.url, db)
    yield made
    await made.close()
    db.terminate()


async def test_both_paths_leave_the_same_rows_results_and_errors(project, twin):
    fast, ordinary = await outcome(project, True), await outcome(twin, False)
    for fast_rows, ordinary_rows in zip(fast, ordinary, strict=True):
        assert fast_rows == ordinary_rows
    assert all(ordinary)
    states = await project.column("SELECT DISTINCT note FROM seen WHERE job LIKE 'sends%'")
    assert states == ["4MBtrue0"]


async def test_the_log_says_once_why_a_package_is_not_batched(project):
    reasons = {
        "listed": ('parameters: {ids: {type: "int[]", default: []}}', "sql: SELECT 1", "a list"),
        "hasty": ("timeout: 1900ms", "sql: SELECT 1", 'the timeout of "hasty"'),
        "looped": ("", "name: x, while: 'false', tasks: [{sql: SELECT 1}]", 'the task "x"'),
        "plain": ("", "sql: SELECT 1", None),
    }
    for name, (keys, task, _) in reasons.items():
        project.write(name, f"{keys}\ntasks: [{{{task}}}]")
    await project.publish(*({"id": f"{p}{n}", "package": p} for p in reasons for n in range(20)))
    log = (await project.burst()).err
    assert sorted(
        line.partition("INFO    ")[2] for line in log.splitlines() if "batch" in line
    ) == [
        f'"{name}" is not batched, because of {reason}.'
        for name, (_, _, reason) in sorted(reasons.items())
        if reason
    ]


async def test_a_job_that_runs_long_finishes_on_the_ordinary_path_at_no_cost(project):
    await project.db.execute(TABLES)
    project.write(
        "slow",
        """
        retry: {attempts: 1}
        tasks:
          - sql: SELECT note_path(:job_id)
          - sql: SELECT pg_sleep(0.6)
        """,
    )
    await project.submit("slow")
    await project.burst()
    assert await project.column("SELECT is_batch FROM paths") == [False]


@pytest.mark.parametrize("is_fast", [True, False])
@pytest.mark.parametrize(
    ("old", "first", "new", "second"),
    [
        ("int", "1", "numeric", "1.5"),
        ("date", "2026-03-25", "timestamptz", "2026-03-25 15:30:00+00"),
        ("time", "10:00:00", "timetz", "10:00:00+05"),
    ],
)
async def test_a_column_that_changes_its_type_is_never_rounded(
    project, is_fast, old, first, new, second
):
    await project.db.execute(
        f"CREATE TABLE source AS SELECT '{first}'::{old} AS v; CREATE TABLE copies (v {new})"
    )
    project.write(
        "copy",
        """
        retry: {attempts: 1}
        tasks:
          - {sql: SELECT v FROM source, into: [v]}
          - sql: INSERT INTO copies VALUES (:v)
        """,
    )
    await project.worker(env={"ENLIST_FAST_PATH": str(is_fast)})
    await project.submit("copy")
    await project.until("SELECT count(*) FROM copies", 1)
    await project.db.execute(f"ALTER TABLE source ALTER v TYPE {new} USING '{second}'")
    await project.publish(*({"id": n, "package": "copy"} for n in range(50)))
    await project.until("SELECT count(*) FROM copies", 51)
    assert await project.db.fetchval(f"SELECT count(*) FROM copies WHERE v = '{second}'") == 50
