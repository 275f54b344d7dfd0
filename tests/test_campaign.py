"""The campaign's short form, and the proof that its auditor can fail."""

import subprocess
import sys
import textwrap

import pytest

from tests.campaign.stage import Stage, connected
from tests.project import REPOSITORY

FORGETFUL_RECEIPTS = """
    CREATE FUNCTION forget() RETURNS trigger LANGUAGE plpgsql AS
    'BEGIN DELETE FROM enlist.receipts WHERE job_id = NEW.job_id; RETURN NULL; END';
    CREATE TRIGGER forget AFTER INSERT ON enlist.receipts FOR EACH ROW
    WHEN (NEW.package = 'transfer' AND NEW.state = 'done') EXECUTE FUNCTION forget()
"""
OUTBOX_OUTSIDE_THE_TRANSACTION = """
    from enlist.store import outbox

    plain = outbox.add

    async def add(db, *arguments):
        async with db.database.session() as another:
            await plain(another, *arguments)

    outbox.add = add
"""
RECOVERY_THAT_ALWAYS_ABORTS = """
    from enlist.store import decisions

    async def stand(db, id):
        return "abort", dict(next(
            (d["participants"] for d in await decisions.standing(db, 0) if d["id"] == id), {}))

    decisions.stand = stand
"""


def test_no_job_is_lost_or_repeated_under_every_kind_of_fault():
    command = [sys.executable, "-m", "tests.campaign", "--jobs", "3000", "--faults", "13"]
    ended = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    expected = (
        "3,000 jobs",
        "1  SIGKILL",
        "1  home crashed",
        "1  RabbitMQ crashed",
        "0  effects lost",
    )
    assert [line for line in expected if line not in ended.stdout] == []


@pytest.fixture
async def stage(tmp_path, servers):
    made = Stage(tmp_path, servers.postgres, servers.postgres, [servers.rabbitmq])
    await made.prepare()
    return made


async def audited(stage, sabotage="", faults=0):
    (stage.definitions / "sabotage.py").write_text(textwrap.dedent(sabotage))
    findings = await stage.run(1, 200, faults, victims=0, only=["COMMIT PREPARED lost"])
    return {name: cases for name, cases in findings.items() if cases}


async def test_the_auditor_notices_broken_receipts(stage):
    async with connected(stage.home_url) as db:
        await db.execute(FORGETFUL_RECEIPTS)
    assert set(await audited(stage)) == {"effects repeated", "wrong balances"}


async def test_the_auditor_notices_a_broken_outbox(stage):
    findings = await audited(stage, OUTBOX_OUTSIDE_THE_TRANSACTION)
    assert {"follow-ups of rolled-back jobs", "effects repeated"} <= set(findings)


async def test_the_auditor_notices_broken_recovery(stage):
    findings = await audited(stage, RECOVERY_THAT_ALWAYS_ABORTS, faults=1)
    assert {"effects lost", "money made or lost", "wrong balances"} <= set(findings)


def test_the_auditor_shares_no_code_with_the_product():
    check = "import sys, tests.campaign.auditor; sys.exit('enlist' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], cwd=REPOSITORY).returncode == 0
