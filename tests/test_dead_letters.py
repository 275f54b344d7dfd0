"""Finding, reading, replaying and discarding dead letters with `enlist dead`."""

import asyncio
import base64
import json
import re
from decimal import Decimal
from pathlib import Path
from shlex import split

import asyncpg
import pytest
from click import unstyle
from pamqp.commands import Basic

from enlist.client.replay import Options, replay
from enlist.runtime import relay
from enlist.store import letter_search
from enlist.store.letter_search import Selection
from enlist.store.sessions import Databases
from tests.morgue import PAY, morgue  # noqa: F401
from tests.project import eventually

# ruff: noqa: F811


async def test_failures_of_one_cause_are_one_line_and_filters_choose_among_them(morgue):
    await morgue.pay(*range(1, 13), amount=-1)
    await morgue.pay(20, 21, note="x")
    await morgue.db.execute(
        "UPDATE enlist.dead_letters SET created_at = '2026-03-25T12:00Z' WHERE job_id = 'pay-1'"
    )
    large, small = (await morgue.dead("list", "--json")).json
    assert (large["count"], large["package"], large["task"]) == (12, "pay", "check")
    assert large["cause"].strip() == "Payment # is negative."
    assert large["first"].startswith("2026-03-25T12:00") and large["last"] > large["first"]
    assert (small["count"], small["cause"]) == (2, "division by zero")
    assert "14 dead letters in 2 groups" in (await morgue.dead("list")).out
    assert "pay-21" in (await morgue.dead("list", "--group", small["group"])).out

    for filters, count in [
        ([], 14),
        (["pay-1", "pay-20"], 2),
        (["--group", large["group"]], 12),
        (["--group", large["group"], "--since", "1h"], 11),
        (["--since", "2026-03-27"], 13),
        (["--package", "staged"], 0),
        (["--reason", "rejected"], 12),
        (["--search", "DIVISION"], 2),
        (["--search", "pay-12"], 1),
        (["--search", "%"], 0),
        (["--search", large["cause"]], 12),
    ]:
        assert len((await morgue.dead("export", *filters)).out.splitlines()) == count, filters


async def test_bad_arguments_are_refused_with_their_cure_and_change_nothing(morgue):
    await morgue.pay(1)
    group = await morgue.db.fetchval("SELECT group_id FROM enlist.dead_letters")
    for arguments, cure in [
        (["replay"], "--all"),
        (["discard", "--search", ""], "A filter is empty"),
        (["replay", "pay-1", "pay-9"], 'Job "pay-9" has no dead letter'),
        (["restore", "pay-1"], "Its letter is open"),
        (["replay", "--group", "abc"], "no group"),
        (["discard", "--package", "pya"], 'Package "pya" has no dead letter'),
        (["replay", group], f"Write: --group {group}"),
        (["restore", "--discarded-at", "noon"], "--discarded-at"),
        (["list", "--since", "yesterday"], "such as 2h"),
        (["replay", "--all", "--rate", "nan"], "above 0"),
        (["replay", "--all", "--resume", "--from-start"], "contradict"),
        (["replay", "--all", "--set", "amount"], "name=value"),
        (["replay", "--all", "--set", "amuont=1"], 'Did you mean "amount"?'),
        (["replay", "--all", "--set", "amount=lots"], "must be a number"),
        (["replay", "--all", "--unset", "id"], "is missing"),
        (["replay", "--all", "--unset", "ID"], 'no parameter "ID" to remove. Did you mean "id"?'),
    ]:
        assert cure in (await morgue.dead(*arguments, expect=2)).err
    assert await morgue.states() == ["open"]


async def test_show_gives_parameters_trees_sql_tracebacks_and_committed_work(morgue):
    morgue.project.write(
        "crash_job.py",
        """
        import enlist

        @enlist.package(retry={"attempts": 2, "delays": ["0s"]})
        async def crash(ctx):
            {}["absent"]
        """,
    )
    await morgue.project.submit("staged", {"n": 7}, "s")
    await morgue.project.submit("crash", id="c")
    await morgue.work()
    staged = (await morgue.dead("show", "s")).out
    for part in ['"n": 7', "rolled back", "division by zero", "SELECT 1 / divisor FROM switch"]:
        assert part in staged
    assert (await morgue.dead("show", "s", "--json")).json["checkpoints"] == [
        {"path": "/first", "state": "done", "count": 1}
    ]
    assert "first" in staged.partition("Already committed")[2].partition("Attempt 1")[0]
    crash = (await morgue.dead("show", "c")).out
    assert "Attempt 2" in crash and '{}["absent"]' in crash and "KeyError: 'absent'" in crash


async def test_an_edit_keeps_the_original_and_every_digit_and_can_be_edited_again(morgue):
    await morgue.mend()
    big, exact = 2**63 - 1, "123456789012345678901234567890.123456789012345678900"
    body = f'{{"id": "p", "package": "pay", "parameters": {{"id": {big}, "amount": -{exact}}}}}'
    await morgue.project.publish(body.encode())
    await morgue.work()
    assert f'"amount": -{exact}' in (await morgue.dead("show", "p")).out

    await morgue.dead("replay", "p", "--set", "note=010")
    receipt = await morgue.db.fetchrow("SELECT state, attempts, deaths FROM enlist.receipts")
    assert tuple(receipt) == ("pending", 0, 0)
    await morgue.work()
    again = (await morgue.dead("show", "--all", "--json")).json
    assert again["parameters"] == {"id": big, "amount": Decimal(f"-{exact}"), "note": "010"}

    # An operator's machine may have no definitions.
    await morgue.dead("replay", "p", "--set", f"amount={exact}", env={"ENLIST_DEFINITIONS": "none"})
    await morgue.work()
    row = await morgue.db.fetchrow("SELECT id, amount::text, note FROM payments")
    assert tuple(row) == (big, exact, "010")
    assert (
        '"note":"010"' in (await morgue.dead("show", "--letter", 1)).out.partition("Replayed as")[2]
    )
    original = (await morgue.dead("export", "--state", "replayed")).out.splitlines()[0]
    assert base64.b64decode(json.loads(original)["body_base64"]) == body.encode()


async def test_an_edit_is_checked_without_the_connections_that_its_package_names(morgue):
    await morgue.pay(1)
    morgue.project.write("pay", PAY + "      - {name: far, connection: ledger, sql: SELECT 1}")
    refused = await morgue.dead("replay", "pay-1", "--set", "amount=lots", expect=2)
    assert "must be a number" in refused.err


async def test_control_characters_cannot_steer_the_terminal(morgue):
    nasty = "\x1b]0;title\x07\x9b2J\r\u202e"
    job = {
        "id": f"a\n{nasty}",
        "package": "pay",
        "parameters": {"id": 1, "amount": -1, "note": nasty},
    }
    await morgue.project.publish(job, nasty.encode() + b"\xff", headers={"h": nasty})
    await morgue.work()
    for arguments in ("list", "list --each", "show --all", "show --all --json", "export"):
        text = (await morgue.dead(*arguments.split())).text
        assert "title" in text
        assert not any(part in text for part in ("\x1b]", "\x07", "\x9b", "\r", "\u202e")), (
            arguments
        )


async def test_discard_is_undone_by_restore_and_a_discarded_job_stays_dead(morgue):
    await morgue.pay(1, 2)
    await morgue.mend()
    assert (await morgue.dead("discard", "--all", "--json")).json["discarded"] == 2
    assert (await morgue.dead("export")).out == ""
    assert "discarded" in (await morgue.dead("replay", "pay-1", expect=2)).err
    await morgue.pay(1)
    assert await morgue.paid() == []

    assert (await morgue.dead("restore", "pay-2", "--json")).json["restored"] == 1
    await morgue.dead("replay", "--all")
    await morgue.work()
    assert await morgue.paid() == [2]


async def test_a_dry_discard_or_restore_counts_and_changes_nothing(morgue):
    await morgue.pay(1, 2, 3)
    await morgue.dead("discard", "pay-1")
    for command, letters in [("discard", "2 dead letters"), ("restore", "1 dead letter")]:
        said = (await morgue.dead(command, "--all", "--dry-run")).out
        assert unstyle(said) == f"Would {command} {letters}.\n"
    assert sorted(await morgue.states()) == ["discarded", "open", "open"]


async def test_the_command_that_a_list_of_closed_letters_offers_shows_them(morgue):
    await morgue.pay(1)
    await morgue.dead("discard", "--all")
    offered = (await morgue.dead("list", "--state", "discarded")).out.partition("enlist dead ")[2]
    assert "pay-1" in (await morgue.dead(*split(unstyle(offered)))).out


async def test_the_undo_that_a_discard_prints_leaves_earlier_discards_alone(morgue):
    await morgue.pay(1, 2)
    await morgue.dead("discard", "pay-1")
    undo = (await morgue.dead("discard", "--all")).out.partition("enlist dead ")[2]
    await morgue.dead(*split(unstyle(undo)))
    assert (await morgue.dead("export")).json["id"] == "pay-2"


async def test_two_people_who_replay_one_group_at_once_run_each_job_once(morgue):
    await morgue.pay(*range(30), amount=-1)
    await morgue.mend()
    # New ids, since receipts would hide a double replay under the old ones.
    options = Options(lambda job: job.parameters | {"amount": 1}, new_id=True)

    async def person(home):
        return [report async for report in replay(home, Selection(), options)][-1].replayed

    async with Databases(morgue.project.settings) as databases:
        async with morgue.db.transaction():
            await morgue.db.execute("SELECT FROM enlist.dead_letters FOR UPDATE")
            both = asyncio.gather(person(databases.home), person(databases.home))
            await morgue.project.until(
                "SELECT count(*) FROM pg_locks WHERE NOT granted AND pid IN (SELECT pid FROM "
                "pg_locks WHERE relation = 'enlist.dead_letters'::regclass AND database = "
                "(SELECT oid FROM pg_database WHERE datname = current_database()))",
                2,
            )
        assert sum(await both) == 30
    await morgue.work()
    assert await morgue.paid() == list(range(30))


async def test_a_replay_can_be_dry_limited_and_slow(morgue, monkeypatch):
    await morgue.pay(*range(8))
    assert "Would replay 8" in (await morgue.dead("replay", "--all", "--dry-run")).out
    assert await morgue.states() == ["open"] * 8
    assert await morgue.column("SELECT id FROM enlist.outbox") == []

    await morgue.dead("replay", "--all", "--limit", 4, "--rate", 10)
    assert await morgue.states() == ["replayed"] * 4 + ["open"] * 4
    assert len(await morgue.column("SELECT DISTINCT due_at FROM enlist.outbox")) == 4
    span = await morgue.db.fetchval("SELECT max(due_at) - min(due_at) FROM enlist.outbox")
    assert span.total_seconds() >= 0.2  # a lower bound, which a slow machine only raises

    monkeypatch.setattr(letter_search, "BATCH_BYTES", 1)
    assert len((await morgue.dead("export")).out.splitlines()) == 4
    await morgue.dead("replay", "--all")
    assert len(await morgue.column("SELECT DISTINCT due_at FROM enlist.outbox")) == 8


async def test_a_replay_that_is_rolled_back_reports_no_new_ids_and_no_repeats(morgue):
    await morgue.project.submit("staged", {"n": 1}, "s")
    await morgue.work()
    await morgue.db.execute("ALTER TABLE enlist.outbox ADD CHECK (false)")
    async with Databases(morgue.project.settings) as databases:
        reports = replay(databases.home, Selection(), Options(new_id=True, from_start=True))
        report = await anext(reports)
        with pytest.raises(asyncpg.CheckViolationError):
            await anext(reports)
    assert (report.replayed, report.new_ids, report.repeats) == (0, [], {})


@pytest.mark.parametrize("is_done", [False, True])
async def test_a_late_copy_of_a_job_that_was_edited_is_a_duplicate(morgue, is_done):
    await morgue.pay(1, amount=-5)
    await morgue.mend()
    await morgue.dead("replay", "pay-1", "--set", "amount=5")
    if is_done:
        await morgue.work()
    await morgue.pay(1, amount=-5)
    assert (await morgue.paid(), await morgue.states()) == ([1], ["replayed"])
    await morgue.pay(1, amount=6)
    assert await morgue.states() == ["replayed", "open"]


async def test_what_show_prints_finds_the_letter_again(morgue):
    await morgue.project.publish(b'{"id":"a","package":"pay","parameters":{"id":19}}')
    await morgue.work()
    await morgue.dead("discard", "--search", '"id": 19')
    assert "enlist dead restore" in (await morgue.dead("replay", "a", expect=2)).err
    [closed] = re.findall(r"closed +([\d :-]+)", (await morgue.dead("show", "a")).out)
    assert "Restored 1 " in (await morgue.dead("restore", "--discarded-at", closed)).out


async def test_an_id_conflict_replays_only_under_a_new_id(morgue):
    await morgue.mend()
    await morgue.pay(1)
    await morgue.project.submit("pay", {"id": 2}, "pay-1")
    await morgue.work()
    assert "--new-id" in (await morgue.dead("replay", "pay-1", expect=2)).err
    [sent] = (await morgue.dead("replay", "pay-1", "--new-id", "--json")).json["new_ids"]
    await morgue.work()
    assert await morgue.paid() == [1, 2]
    done = await morgue.column("SELECT job_id FROM enlist.receipts WHERE state = 'done'")
    assert set(done) == {"pay-1", sent["new_id"]}
    assert sent["new_id"] in (await morgue.dead("show", "pay-1")).out


@pytest.mark.parametrize(
    ("flags", "steps"),
    [
        ("", ["first", "second 1"]),
        ("--set n=2 --resume", ["first", "second 2"]),
        ("--new-id --resume", ["first", "second 1"]),
        ("--set n=2 --new-id --from-start", ["first", "first", "second 2"]),
    ],
)
async def test_committed_work_repeats_only_from_the_start(morgue, flags, steps):
    await morgue.project.submit("staged", {"n": 1}, "s")
    await morgue.work()
    await morgue.mend()
    if flags:
        refused = await morgue.dead("replay", "s", *flags.split()[:-1], expect=2)
        assert "--resume" in refused.err and "--from-start" in refused.err
    replayed = await morgue.dead("replay", "s", *flags.split())
    assert ('Repeating "first"' in replayed.out) == ("--from-start" in flags)
    await morgue.work()
    assert await morgue.column("SELECT name FROM steps ORDER BY 1") == steps


async def test_a_handled_failure_is_tried_again_only_with_resume(morgue):
    morgue.project.write(
        "ship",
        """
        transaction: not_supported
        retry: {attempts: 1}
        tasks:
          - {name: ship, sql: "INSERT INTO steps SELECT 'ship ' || 1 / divisor FROM switch"}
          - {name: refund, after: {ship: failure}, sql: "INSERT INTO steps VALUES ('refund')"}
        """,
    )
    await morgue.project.submit("ship", id="s")
    await morgue.work()
    await morgue.mend()
    assert "that failure stands" in (await morgue.dead("replay", "s")).out
    await morgue.work()
    assert await morgue.column("SELECT name FROM steps") == ["refund"]
    await morgue.dead("replay", "s", "--resume")
    await morgue.work()
    assert await morgue.column("SELECT name FROM steps ORDER BY 1") == ["refund", "ship 1"]


async def test_unreadable_messages_are_left_until_repaired(morgue):
    await morgue.pay(1)
    await morgue.mend()
    channel = await morgue.project.channel()
    await channel.basic_publish(b"{broken", routing_key=morgue.project.queue)
    await morgue.project.publish(b'{"id": "", "package": "pay", "parameters": {"id": 3}}')
    await morgue.work()
    report = (await morgue.dead("replay", "--all", "--json", expect=2)).json
    assert (report["replayed"], report["left"]) == (1, 2)
    assert "one letter" in (await morgue.dead("replay", "--all", "--body", "-", expect=2)).err

    number = (await morgue.dead("export", "--search", "{broken")).json["letter"]
    assert "{broken" in (await morgue.dead("show", "--letter", number)).out
    repaired = '{"id": "%s", "package": "pay", "parameters": {"id": 2}}'
    repair = "replay", "--letter", number, "--body", "-"
    taken = await morgue.dead(*repair, input=repaired % "pay-1", expect=2)
    assert "belongs to another job" in taken.err
    await morgue.dead(*repair, input=repaired % "fresh")
    await morgue.dead("replay", "--all", "--new-id")
    await morgue.work()
    assert await morgue.paid() == [1, 2, 3]
    assert "open" not in await morgue.states()


async def test_another_systems_messages_replay_as_their_jobs_or_through_a_mended_mapping(morgue):
    queue = f"{morgue.project.queue}.events"
    package = """
        retry: {{attempts: 1}}
        consume: {{queue: {queue}, id: $body.key, with: {{id: $body.{field}}}}}
        parameters: {{id: int}}
        tasks: [{{name: write, sql: "INSERT INTO payments SELECT :id / divisor FROM switch"}}]
    """
    morgue.project.write("events", package.format(queue=queue, field="number"))
    channel = await morgue.project.channel()
    await channel.queue_declare(queue, durable=True)
    for body in (b'{"key": "a", "number": 1}', b'{"key": "b", "renamed": 2}'):
        await channel.basic_publish(body, routing_key=queue)
    await morgue.work()
    await morgue.dead("replay", "a", "--set", "id=10")
    await morgue.work()
    assert "no parameters" in (await morgue.dead("replay", "b", "--set", "id=3", expect=2)).err

    await morgue.mend()
    morgue.project.write("events", package.format(queue=queue, field="renamed"))
    assert "Replayed 2" in (await morgue.dead("replay", "--all")).out
    await morgue.work()
    assert await morgue.paid() == [2, 10]


async def test_an_undeliverable_message_is_replayed_to_its_exchange(morgue, monkeypatch):
    monkeypatch.setattr(relay, "PUT_OFF_SECONDS", ())
    name = f"{morgue.project.queue}.news"
    morgue.project.write(
        "tell", f"tasks: [{{name: t, publish: {{exchange: {name}, routing_key: k, body: [1]}}}}]"
    )
    await morgue.project.submit("tell")
    await morgue.work()
    letter = (await morgue.dead("export")).json
    assert (letter["id"], letter["reason"], letter["package"]) == (None, "undeliverable", "tell")

    channel = await morgue.project.channel()
    await channel.exchange_declare(name, exchange_type="direct")
    await channel.queue_declare(name, durable=True)
    await channel.queue_bind(name, name, "k")
    await morgue.dead("replay", "--letter", letter["letter"])
    await morgue.work()
    message = await channel.basic_get(name, no_ack=True)
    assert isinstance(message.delivery, Basic.GetOk) and message.body == b"[1]"
    assert message.header.properties.message_id == letter["properties"]["message_id"]


async def test_the_manuals_commands_work(morgue):
    await morgue.pay(1, 2, amount=-5)
    await morgue.pay(3, 4, 5)
    manual = (Path(__file__).parents[1] / "docs/dead-letters.md").read_text()
    group = (await morgue.dead("list", "--json")).json[0]["group"]
    lines = [line for line in manual.splitlines() if line.startswith("enlist dead ")]
    assert lines and f"--group {group}" in manual
    for line in lines:
        await morgue.dead(*split(line, comments=True)[2:])
    assert sorted(await morgue.states()) == ["open"] + ["replayed"] * 4


async def test_status_counts_queues_workers_letters_and_transactions_in_doubt(morgue):
    project = morgue.project
    await morgue.pay(1)
    project.write("later", "retry: {delays: [1h]}\ntasks: [{name: fail, sql: SELECT 1 / 0}]")
    await project.submit("later")
    await project.run("later")  # which leaves no retry behind
    worker = await project.worker("--concurrency", 3)
    await eventually(lambda: project.ready(".retry.1h"), 1)
    await project.until("SELECT count(*) FROM enlist.workers", 1)
    await morgue.db.execute(
        """SELECT enlist.submit('pay', delay => '1 day');
        INSERT INTO enlist.decisions
        VALUES (gen_random_uuid(), 'commit', 'j', '{"far": "1.1"}', now() - interval '1 min')"""
    )
    found = (await project.enlist("status", "--json")).json
    [queue] = found["queues"]
    assert queue.pop("consumers") > 0
    assert queue == {"name": project.queue, "ready": 0, "retrying": 1}
    assert [one["concurrency"] for one in found["workers"]] == [3]
    assert (found["dead_letters"], found["outbox"]["delayed"]) == (1, 1)
    assert [doubt["job_id"] for doubt in found["in_doubt"]] == ["j"]

    await worker.stop()
    refused = project.env["ENLIST_BROKER_URL"].rstrip("/") + "/absent"
    text = (await project.enlist("status", expect=3, env={"ENLIST_BROKER_URL": refused})).text
    for part in ("No worker is running", "Dead letters: 1", "far", "Cannot reach RabbitMQ"):
        assert part in text
