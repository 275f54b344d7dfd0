"""Which work stays and which rolls back, and that resuming a job is never wrong."""

import itertools
import re

import pytest

from enlist.errors import InputError
from tests.project import REPOSITORY
from tests.trails import mark, outcomes, with_trail

OPTIONS = ("required", "supported", "not_supported")
FAIL = "sql: SELECT 1 / 0"
UNTIL_MENDED = "sql: SELECT 1 / count(*) FROM mended"

_trail = pytest.fixture(with_trail, name="trail")


def example(name, package=None, tasks=None):
    text = (REPOSITORY / "definitions" / "ssis" / f"{name}.yaml").read_text()
    text = re.sub(r"(?m)^transaction: \w+", f"transaction: {package}", text) if package else text
    return text.replace("  transaction: supported", f"  transaction: {tasks or 'supported'}")


def expected_grid(package, tasks):
    return [] if package == "required" and tasks != "not_supported" else [1, 3]


async def test_the_grid_of_package_and_task_options(project):
    for package, tasks in itertools.product(OPTIONS, OPTIONS):
        project.write("grid", example("grid", package, tasks))
        report = await project.run("grid")
        rows = await project.column("SELECT n FROM ssis_grid ORDER BY n")
        assert rows == expected_grid(package, tasks), (package, tasks)
        assert report.attempt.failure.task == "two"
        third = report.attempt.run.outcomes()["three"]
        assert (third["outcome"], third["runs"]) == (("done", 1) if rows else ("failed", 0))


async def test_the_grid_is_the_same_under_a_worker(project):
    pairs = list(itertools.product(OPTIONS, OPTIONS))
    for n, pair in enumerate(pairs):
        text = example("grid", *pair).replace("ssis_grid", f"grid_{n}")
        project.write(f"grid_{n}", text + "retry: {attempts: 2, delays: 0s}\n")
    await project.publish(*({"id": n, "package": f"grid_{n}"} for n in range(9)))
    await project.burst()
    for n, pair in enumerate(pairs):
        rows = await project.column(f"SELECT n FROM grid_{n} ORDER BY n")
        assert rows == expected_grid(*pair), pair
    assert await project.db.fetchval("SELECT count(*) FROM enlist.dead_letters") == 9


@pytest.mark.parametrize(
    ("option", "prices", "first"),
    [("supported", [20, 20, 10, 10], "done"), ("required", [10, 10, 10, 10], "rolled back")],
)
async def test_of_four_updates_the_third_divides_by_zero(project, option, prices, first):
    project.write("four_updates", example("four_updates", option))
    found = outcomes(await project.run("four_updates"))
    assert await project.column("SELECT price FROM ssis_prices ORDER BY id") == prices
    assert [found[name] for name in ("first", "third", "fourth")] == [first, "failed", "not run"]


async def test_the_same_id_restarts_at_the_task_that_failed(project):
    for name in ("restart", "restart_mend"):
        project.write(name, example(name))
    failed = await project.enlist("run", "restart", "--id", "first", expect=1)
    assert "To go on from here: enlist run restart --id first\n" in failed.out
    await project.run("restart_mend")
    done = await project.enlist("run", "restart", "--id", "first")
    assert re.search(r"employees +sql +resumed +no transaction, checkpoint", done.out)
    assert re.search(r"departments +sql +done +[\d.]+ m?s ", done.out)
    for table in ("ssis_employees", "ssis_departments"):
        assert await project.db.fetchval(f"SELECT count(*) FROM {table}") == 2
    assert (await project.run("restart", id="first")).was_done


async def test_checkpoints_always_fails_before_any_task_unless_there_is_one(trail):
    tasks = f"transaction: supported\ntasks: [{mark('a')}, {{name: b, {UNTIL_MENDED}}}]\n"
    trail.write("p", tasks + "checkpoints: always")
    assert (await trail.run("p", id="j")).attempt.failure.reason == "no_checkpoint"
    assert await trail.marks() == []
    trail.write("p", tasks)
    await trail.run("p", id="j")
    trail.write("p", tasks + "checkpoints: always")
    await trail.mend()
    assert not (await trail.run("p", id="j")).attempt.failure
    assert await trail.marks() == ["a"]


async def test_checkpoints_never_repeats_lone_tasks_but_no_transaction(trail):
    tasks = [mark("lone"), mark("own", "transaction: required"), f"{{{FAIL}}}"]
    trail.write("p", f"transaction: supported\ncheckpoints: never\ntasks: [{', '.join(tasks)}]")
    for _ in range(2):
        await trail.run("p", id="j")
    assert await trail.marks() == ["lone", "own", "lone"]


async def test_required_inside_not_supported_inside_required_commits_on_its_own_and_once(trail):
    trail.write(
        "p",
        f"""
        tasks:
          - {mark("outer")}
          - name: apart
            transaction: not_supported
            tasks:
              - {mark("inner", "transaction: required")}
              - {mark("each")}
              - {mark("once", "checkpoint: true")}
          - {UNTIL_MENDED}
    """,
    )
    await trail.run("p", id="j")
    assert await trail.marks() == ["inner", "each", "once"]
    await trail.mend()
    await trail.run("p", id="j")
    assert await trail.marks() == ["inner", "each", "once", "outer", "each"]


@pytest.mark.parametrize(("option", "left"), [("supported", ["good"]), ("required", [])])
async def test_parallel_siblings_end_apart_unless_they_share_a_transaction(trail, option, left):
    trail.write(
        "p",
        f"""
        transaction: {option}
        parallel: true
        tasks:
          - {{transaction: required, tasks: [{mark("good")}]}}
          - {{transaction: required, tasks: [{mark("bad")}, {FAIL}]}}
    """,
    )
    assert "division by zero" in (await trail.run("p")).attempt.failure.error
    assert await trail.marks() == left


@pytest.mark.parametrize(("option", "left"), [("supported", []), ("not_supported", ["child"])])
async def test_a_child_package_joins_its_caller_unless_the_call_opts_out(trail, option, left):
    trail.write("child", f"tasks: [{mark('child')}]")
    trail.write("p", f"tasks: [{{package: child, transaction: {option}}}, {FAIL}]")
    await trail.run("p")
    assert await trail.marks() == left


@pytest.mark.parametrize(
    ("loop", "body", "left"), [("required", "supported", []), ("supported", "required", ["1", "2"])]
)
async def test_a_loop_is_one_transaction_or_one_for_each_turn(trail, loop, body, left):
    trail.write(
        "p",
        f"""
        transaction: supported
        tasks:
          - foreach: [1, 2, 3, 4]
            transaction: {loop}
            tasks:
              - transaction: {body}
                tasks:
                  - sql: INSERT INTO marks (name) VALUES (:item)
                  - {{when: ":item = 3", {UNTIL_MENDED}}}
    """,
    )
    await trail.run("p", id="j")
    assert await trail.marks() == left
    await trail.mend()
    await trail.run("p", id="j")
    assert await trail.marks() == ["1", "2", "3", "4"]


async def test_isolation_is_that_of_the_container_which_starts_the_transaction(trail):
    show = "sql: INSERT INTO marks (name) SELECT current_setting('transaction_isolation')"
    levels = ("snapshot", "repeatable_read", "read_committed", "read_uncommitted", "serializable")
    tasks = [
        f"{{transaction: required, isolation: {level}, tasks: [{{isolation: snapshot, {show}}}]}}"
        for level in levels
    ]
    trail.write("p", f"transaction: supported\ntasks: [{', '.join(tasks)}]")
    await trail.run("p")
    assert await trail.marks() == [*["repeatable read"] * 2, *["read committed"] * 2, levels[-1]]


async def test_a_failing_python_task_with_no_database_work_dooms_its_transaction(trail):
    trail.write("steps.py", "async def fail(ctx):\n    raise KeyError('no luck')")
    last = mark("b", "after: {code: completion}")
    trail.write("p", f"tasks: [{mark('a')}, {{name: code, python: 'steps:fail'}}, {last}]")
    report = await trail.run("p")
    assert outcomes(report) == {"a": "rolled back", "code": "failed", "b": "failed"}
    assert await trail.marks() == []


async def test_a_task_that_waits_for_its_own_jobs_lock_fails_and_names_both_tasks(trail):
    await trail.mend()
    trail.write(
        "p",
        """
        tasks:
          - {name: holder, sql: DELETE FROM mended}
          - {name: waiter, transaction: not_supported, sql: DELETE FROM mended}
    """,
    )
    error = (await trail.run("p")).attempt.failure.error
    assert '"waiter" waits for a lock held by "holder"' in error


async def test_a_rollback_comes_before_any_handler_and_restores_the_variables(trail):
    await trail.mend()
    trail.write(
        "child",
        f"""
        variables: {{n: {{type: int, default: 1}}}}
        tasks:
          - set: {{n: 2}}
          - sql: DELETE FROM mended
          - transaction: not_supported
            tasks: [{FAIL}]
            on_error:
              - sql: DELETE FROM mended
              - sql: INSERT INTO marks (name) VALUES (:n)
    """,
    )
    trail.write("p", "tasks: [package: child]")
    await trail.run("p")
    assert await trail.marks() == ["1"]


async def test_a_thousand_jobs_on_two_workers_lose_no_update_of_one_row(project):
    await project.db.execute("CREATE TABLE counter AS SELECT 0 AS n")
    project.write(
        "add",
        """
        tasks:
          - {sql: SELECT n FROM counter, into: n}
          - sql: UPDATE counter SET n = :n + 1
    """,
    )
    for worker in [await project.start("worker"), await project.start("worker")]:
        await worker.logs("is ready")
    await project.publish(*({"id": n, "package": "add"} for n in range(1000)))
    decided = "SELECT count(*) FROM enlist.receipts WHERE state <> 'pending'"
    await project.until(decided, 1000, timeout=150)
    assert await project.db.fetchval("SELECT n FROM counter") == 1000
    assert await project.db.fetchval("SELECT count(*) FROM enlist.dead_letters") == 0


REFUND = f"""
    transaction: supported
    retry: {{attempts: 2, delays: 0s}}
    tasks:
      - {mark("charge")}
      - {{name: ship, tasks: [{UNTIL_MENDED}, {mark("shipment")}]}}
      - {mark("refund", "after: {ship: failure}")}
      - {{name: wait, sql: SELECT pg_advisory_xact_lock(7)}}
"""


async def test_a_refund_is_not_followed_by_the_shipment_when_the_id_runs_again(trail):
    trail.write("p", REFUND)
    await trail.run("p", id="j")
    await trail.mend()
    again = await trail.run("p", id="j")
    assert "division by zero" in again.attempt.failure.error
    assert again.has_standing_failure
    assert await trail.marks() == ["charge", "refund"]

    assert not (await trail.run("p", id="j", resume=True)).attempt.failure
    assert await trail.marks() == ["charge", "refund", "shipment"]


async def test_a_refund_waits_for_the_last_attempt_and_no_shipment_follows_a_death(trail):
    trail.write("p", REFUND)
    await trail.db.execute("SELECT pg_advisory_lock(7)")
    await trail.submit("p")
    worker = await trail.worker()
    await trail.until("SELECT count(*) FROM marks WHERE name = 'refund'", 1)
    assert await trail.db.fetchval("SELECT attempts FROM enlist.receipts") == 1
    await worker.kill()
    await trail.mend()
    await trail.db.execute("SELECT pg_advisory_unlock(7)")
    await trail.worker()
    await trail.until("SELECT count(*) FROM enlist.dead_letters", 1)
    assert await trail.marks() == ["charge", "refund"]


async def test_under_a_worker_a_tolerated_failure_is_final_at_once_and_stays_so(trail):
    trail.write(
        "p",
        f"""
        transaction: supported
        retry: {{attempts: 3, delays: 0s}}
        on_error: [{mark("noted")}]
        tasks:
          - name: mail
            continue_on_error: true
            tasks: [sql: SELECT 1 / (:attempt - 1), {mark("mailed")}]
          - {mark("handler", "after: {mail: failure}")}
          - continue_on_error: true
            tasks: [sql: SELECT 1 / (:attempt - 1), {mark("unwatched")}]
          - sql: SELECT 1 / (:attempt / 3)
          - {mark("end")}
    """,
    )
    trail.write(
        "stop",
        """
        transaction: supported
        retry: {attempts: 2, delays: 0s}
        tasks:
          - continue_on_error: true
            tasks: [{fail_package: true, sql: SELECT 1 / (:attempt - 1)}]
    """,
    )
    await trail.submit("p")
    await trail.submit("stop")
    await trail.burst()
    assert await trail.marks() == ["handler", "noted", "noted", "end"]
    assert await trail.column("SELECT state FROM enlist.receipts") == ["done", "done"]


async def test_a_condition_is_not_asked_again_once_work_has_committed_on_its_answer(trail):
    trail.write(
        "p",
        f"""
        transaction: supported
        tasks:
          - {mark("never", "when: EXISTS (TABLE marks)")}
          - {mark("first", "when: NOT EXISTS (TABLE marks)")}
          - {{name: gate, after: first, {UNTIL_MENDED}}}
          - {mark("second", "after: [first, gate]")}
    """,
    )
    await trail.run("p", id="j")
    await trail.mend()
    found = outcomes(await trail.run("p", id="j"))
    assert found == {"never": "skipped", "first": "resumed", "gate": "done", "second": "done"}


async def test_a_resumed_job_has_its_variables_and_the_list_that_its_loop_began_with(trail):
    await trail.db.execute("CREATE TABLE work AS SELECT generate_series(1, 3) * 1.10 AS n")
    trail.write(
        "p",
        f"""
        transaction: supported
        checkpoints: never
        variables: {{total: {{type: decimal, default: 0}}}}
        returns: total
        tasks:
          - {{sql: SELECT n FROM work ORDER BY n, rows: rows}}
          - foreach: $rows
            tasks:
              - transaction: required
                tasks:
                  - sql: DELETE FROM work WHERE n = :item.n
                  - set: {{total: ":total + :item.n"}}
                  - {{when: ":item.n > 3", {UNTIL_MENDED}}}
    """,
    )
    await trail.run("p", id="j")
    await trail.mend()
    assert str((await trail.run("p", id="j")).result["total"]) == "6.60"


EDITED = f"""
    transaction: supported
    parameters: {{divisor: int}}
    tasks: [{mark("a")}, {{name: b, sql: SELECT 1 / :divisor}}]
"""


@pytest.mark.parametrize(("flag", "left"), [("resume", ["a"]), ("from_start", ["a", "a"])])
async def test_edited_parameters_repeat_no_committed_work_unasked(trail, flag, left):
    trail.write("p", EDITED)
    await trail.run("p", {"divisor": 0}, id="j")
    with pytest.raises(InputError, match="Add --resume to keep that work, or --from-start"):
        await trail.run("p", {"divisor": 1}, id="j")
    report = await trail.run("p", {"divisor": 1}, id="j", **{flag: True})
    assert not report.attempt.failure
    assert report.repeated == left[1:]
    assert await trail.marks() == left


async def test_work_that_committed_is_not_repeated_once_the_package_is_one_transaction(trail):
    text = f"tasks: [{mark('a')}, {UNTIL_MENDED}]\n"
    trail.write("p", text + "transaction: supported")
    await trail.run("p", id="j")
    trail.write("p", text)
    await trail.mend()
    assert not (await trail.run("p", id="j")).attempt.failure
    assert await trail.marks() == ["a"]


async def test_a_checkpoint_whose_task_has_left_the_package_stops_the_job(trail):
    trail.write("p", EDITED)
    await trail.run("p", {"divisor": 0}, id="j")
    trail.write("p", EDITED.replace("name: a", "name: renamed"))
    failure = (await trail.run("p", {"divisor": 0}, id="j")).attempt.failure
    assert failure.reason == "package_changed"
    assert '"a"' in failure.error
    assert await trail.marks() == ["a"]
    await trail.run("p", {"divisor": 0}, id="j", from_start=True)
    assert await trail.marks() == ["a", "a"]


async def test_a_conflict_reruns_its_transaction_but_not_one_that_committed_inside_it(trail):
    await trail.db.execute("CREATE SEQUENCE tries")
    trail.write(
        "p",
        f"""
        variables: {{n: {{type: int, default: 0}}}}
        returns: n
        tasks:
          - set: {{n: ":n + 1"}}
          - transaction: not_supported
            tasks:
              - {{transaction: required, tasks: [{mark("inner")}, set: {{n: ":n + 10"}}]}}
          - sql: |
              DO $$ BEGIN IF nextval('tries') < 3 THEN RAISE serialization_failure; END IF; END $$
          - {mark("outer")}
    """,
    )
    assert (await trail.run("p")).result == {"n": 11}
    assert await trail.marks() == ["inner", "outer"]


async def test_an_edited_dead_letter_repeats_no_committed_work_unasked(trail):
    trail.write("p", EDITED + "    retry: {attempts: 1}")
    await trail.submit("p", {"divisor": 0}, id="j")
    await trail.worker()
    await trail.until("SELECT state FROM enlist.receipts", "dead")
    replay = "dead", "replay", "j", "--set", "divisor=1"
    refused = await trail.enlist(*replay, expect=None)
    assert refused.code
    assert "--resume" in refused.text
    await trail.enlist(*replay, "--resume")
    await trail.until("SELECT state FROM enlist.receipts", "done")
    assert await trail.marks() == ["a"]
