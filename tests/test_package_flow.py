"""Containers, edges, handlers and timeouts, and the trees that show them."""

import re
import textwrap

import pytest

from enlist.engine import run
from enlist.transactions.journal import Journal
from tests.trails import mark, outcomes, with_trail

_trail = pytest.fixture(with_trail, name="trail")

OK, FAIL, SLEEP = "sql: SELECT 1", "sql: SELECT 1 / 0", "sql: SELECT pg_sleep(100)"
SKIP = f"{OK}, when: 'false'"

# Tasks named a, b, c and so on, and their outcomes.
ORDERS = [
    ([OK, FAIL, OK], "done, failed, not run"),
    ([SKIP, OK], "skipped, done"),
    ([f"{OK}, when: 'NULL'", f"{OK}, after: a", OK], "skipped, skipped, done"),
    ([SKIP, f"{OK}, after: {{a: completion}}"], "skipped, skipped"),
    ([f"{FAIL}, disabled: true", f"{OK}, after: a"], "disabled, done"),
    ([FAIL, f"{OK}, after: {{a: failure}}", OK], "failed, done, done"),
    ([OK, f"{OK}, after: {{a: failure}}", OK], "done, not run, not run"),
    ([SKIP, f"{OK}, after: {{a: failure}}", OK], "skipped, not run, not run"),
    ([FAIL, f"{OK}, after: {{a: completion}}"], "failed, done"),
    ([FAIL, f"{OK}, after: []", f"{OK}, after: [a, b]"], "failed, done, not run"),
    ([FAIL, f"{OK}, after: []", f"{OK}, after: [a, b], join: any"], "failed, done, done"),
    ([FAIL, f"{SKIP}, after: []", f"{OK}, after: [a, b], join: any"], "failed, skipped, not run"),
    ([f"{OK}, after: b", f"{FAIL}, after: []"], "not run, failed"),
    ([f"{FAIL}, continue_on_error: true", OK, f"{OK}, after: a"], "tolerated, done, not run"),
    ([f"{FAIL}, fail_package: true", f"{OK}, after: {{a: failure}}"], "failed, not run"),
    ([SLEEP, f"{FAIL}, after: [], fail_package: true"], "stopped, failed"),
    ([f"{SLEEP}, timeout: 50ms", f"{OK}, after: {{a: failure}}"], "failed, done"),
]


async def test_edges_decide_which_tasks_run(project):
    for tasks, expected in ORDERS:
        listed = ", ".join(f"{{name: {n}, {task}}}" for n, task in zip("abc", tasks, strict=False))
        project.write("p", f"transaction: supported\ntasks: [{listed}]")
        report = await project.run("p")
        assert ", ".join(outcomes(report).values()) == expected.replace("tolerated", "failed")
        assert bool(report.attempt.failure) == ("failed" in expected), tasks


async def test_parallel_tasks_run_at_once_and_join_any_waits_for_only_one(trail):
    trail.write(
        "p",
        f"""
        transaction: supported
        isolation: read_committed
        parallel: true
        tasks:
          - {{name: slow, while: "NOT EXISTS (TABLE marks)", tasks: [sql: SELECT pg_sleep(0.01)]}}
          - {{name: quick, {OK}}}
          - {mark("either", "after: [slow, quick], join: any")}
          - {mark("both", "after: [slow, quick]")}
    """,
    )
    assert not (await trail.run("p")).attempt.failure
    assert await trail.marks() == ["either", "both"]


async def test_loops_nest_and_a_child_package_takes_and_returns_values(trail):
    for name in ("b.csv", "a.csv", "c.txt"):
        (trail.folder / name).touch()
    trail.write("double", "parameters: {n: int}\nreturns: twice\ntasks: [set: {twice: ':n * 2'}]")
    trail.write(
        "p",
        f"""
        parameters: {{numbers: "int[]"}}
        variables: {{i: {{type: int, default: 0}}}}
        returns: [i, doubled]
        tasks:
          - files: {trail.folder}/*.csv
            as: file
            tasks:
              - foreach: $numbers
                tasks:
                  - {{package: double, with: {{n: $item}}, into: doubled}}
                  - sql: INSERT INTO marks (name) VALUES (right(:file, 5) || :doubled)
          - {{while: ":i < 3", tasks: [set: {{i: ":i + 1"}}]}}
          - {{foreach: [], tasks: [{FAIL}]}}
    """,
    )
    assert (await trail.run("p", {"numbers": [1, 2]})).result == {"i": 3, "doubled": 4}
    assert await trail.marks() == ["a.csv2", "a.csv4", "b.csv2", "b.csv4"]


async def test_a_while_loop_resumes_at_its_failed_turn_and_never_restarts_once_ended(trail):
    trail.write(
        "p",
        """
        transaction: supported
        tasks:
          - while: (SELECT count(*) < 3 FROM marks)
            tasks:
              - sql: INSERT INTO marks (name) VALUES (:attempt)
              - sql: SELECT 1 / (count(*) + :attempt - 3) FROM marks WHERE :attempt = 1
          - sql: UPDATE marks SET name = name || '!'; DELETE FROM marks WHERE n = 1
          - sql: SELECT 1 / (:attempt / 3)
    """,
    )
    failures = [(await trail.run("p", id="j")).attempt.failure for _ in range(3)]
    assert [bool(failure) for failure in failures] == [True, True, False]
    assert await trail.marks() == ["1!", "2!"]


async def test_a_loop_that_skips_every_task_holds_few_notes_in_memory(trail, monkeypatch):
    held, note = [], Journal.note

    def counting(journal, path, checkpoint):
        note(journal, path, checkpoint)
        held.append(len(journal._notes))

    monkeypatch.setattr(Journal, "note", counting)
    monkeypatch.setattr(run, "MAX_UNSAVED_NOTES", 5)
    loop = f"{{foreach: {list(range(30))}, tasks: [{{{SKIP}}}]}}"
    trail.write("p", f"transaction: supported\ntasks: [{loop}]")
    assert not (await trail.run("p")).attempt.failure
    assert max(held) == 5


async def test_on_error_runs_inside_out_and_its_own_failure_leaves_the_first_standing(trail):
    log = "sql: INSERT INTO marks (name) VALUES (:error_task || ' ' || :error)"
    trail.write(
        "p",
        f"""
        on_error: [{mark("package")}]
        tasks:
          - {mark("undone")}
          - name: group
            tasks: [{{name: divide, {FAIL}}}]
            on_error:
              - {log}
              - {{name: broken, sql: TABLE absent}}
    """,
    )
    failure = (await trail.run("p")).attempt.failure
    assert await trail.marks() == ["group/divide division by zero", "package"]
    assert failure.task == "group/divide"
    assert 'on_error failed too, in "group/on_error/broken"' in failure.detail


@pytest.mark.parametrize(("package", "group"), [("1s", "1h"), ("1h", "1s")])
async def test_a_timeout_rolls_back_and_names_the_task_that_was_running(trail, package, group):
    work = "INSERT INTO marks DEFAULT VALUES; SELECT pg_sleep(100)"
    trail.write(
        "p",
        f"""
        timeout: {package}
        on_error: [{mark("handled")}]
        tasks:
          - {{name: group, timeout: {group}, tasks: [{{name: slow, sql: "{work}"}}]}}
    """,
    )
    report = await trail.run("p")
    failure = report.attempt.failure
    assert 'timed out after 1s. Raise its "timeout".' in failure.error
    assert failure.task == "group/slow"
    assert outcomes(report)["group/slow"] == "stopped"
    assert await trail.marks() == ["handled"]


async def test_fail_package_stops_its_own_package_and_the_caller_may_tolerate_that(trail):
    trail.write(
        "child",
        f"""
        transaction: supported
        tasks:
          - {{continue_on_error: true, tasks: [{{{FAIL}, fail_package: true}}]}}
          - {mark("never")}
    """,
    )
    call = "{package: child, continue_on_error: true}"
    trail.write("p", f"transaction: supported\ntasks: [{call}, {mark('caller')}]")
    assert not (await trail.run("p")).attempt.failure
    assert await trail.marks() == ["caller"]


async def test_a_null_inside_a_text_fails_the_task_by_name_but_a_rejection_stands(project):
    start = "parameters: {city: {type: text, default: null}}\ntasks: "
    project.write("p", start + "[publish: {routing_key: 'shops.${city}', body: 1}]")
    failure = (await project.run("p")).attempt.failure
    assert failure.error == "${city} is null, and a text needs it. Give it a value."
    assert failure.reason is None
    project.write("p", start + "[reject: 'No shop in ${city}']")
    failure = (await project.run("p")).attempt.failure
    assert (failure.error, failure.reason) == ("No shop in null", "rejected")


async def test_autocommit_runs_what_no_transaction_may_hold(trail):
    trail.write("p", "tasks: [{sql: VACUUM marks, autocommit: true, transaction: not_supported}]")
    assert not (await trail.run("p")).attempt.failure


DRAWN = f"""
    transaction: supported
    tasks:
      - {{name: stage, {OK}}}
      - {{name: optional, {SKIP}}}
      - name: book
        transaction: required
        isolation: read_committed
        tasks:
          - {{name: lines, foreach: [1, 2], tasks: [{{name: line, {OK}}}]}}
          - {{name: audit, transaction: not_supported, {OK}}}
          - {{name: divide, {FAIL}}}
          - {{name: total, after: {{divide: completion}}, {OK}}}
        on_error: [{{name: report, {OK}}}]
      - {{name: send, timeout: 5m, {OK}}}
"""


async def test_check_draws_where_transactions_start_and_checkpoints_lie(project):
    project.write("p", DRAWN)
    assert (await project.enlist("check")).out == textwrap.dedent("""\
        p                package   no transaction
        ├─ stage         sql       no transaction, checkpoint
        ├─ optional      sql       no transaction, checkpoint, when false
        ├─ book          tasks     starts a transaction (read committed), checkpoint
        │  ├─ lines      foreach   joins
        │  │  └─ line    sql       joins
        │  ├─ audit      sql       outside the transaction
        │  ├─ divide     sql       joins
        │  ├─ total      sql       joins, after divide (completion)
        │  └─ on_error
        │     └─ report  sql       no transaction
        └─ send          sql       no transaction, checkpoint, timeout 5m

        1 package, no mistakes.
    """)


async def test_run_tells_rolled_back_from_failed_skipped_and_resumed(project):
    project.write("p", DRAWN)
    await project.run("p", id="j")
    out = (await project.enlist("run", "p", "--id", "j", expect=1)).out
    for line in (
        "stage +sql +resumed",
        "optional +sql +skipped",
        r"line +sql +rolled back +[\d.]+ m?s  2 times, joins",
        "audit +sql +done",
        "divide +sql +failed .* <- division by zero",
        'total +sql +failed .* <- its transaction was doomed by "book/divide"',
        "send +sql +not run",
        'Failed in "book/divide": division by zero\n    SELECT 1 / 0',
        "Add --resume",
    ):
        assert re.search(line, out), line
    report = (
        await project.enlist("run", "p", "--id", "j", "--from-start", "--json", expect=1)
    ).json
    assert (report["state"], report["repeated"]) == ("failed", ["stage"])
    assert report["tree"]["tasks"][0]["outcome"] == "done"
