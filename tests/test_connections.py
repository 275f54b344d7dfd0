"""How many connections a worker opens, and which of a cluster's addresses it takes."""

import asyncio
import re

from yarl import URL

from enlist.local.process import free_port
from tests.project import REPOSITORY

CONCURRENCY = 8
OPEN = """
    SELECT count(*) FROM pg_stat_activity
    WHERE application_name = 'enlist' AND datname = current_database()
"""
WRITE = "{sql: INSERT INTO ran VALUES (:job_id)}"
MIX = {
    "plain": f"tasks: [{WRITE}]",
    "busy": f"tasks: [python: 'work:wait', {WRITE}]",
    "sender": f"tasks: [submit: plain, {WRITE}]",
    "flaky": f"retry: {{delays: [0s]}}\ntasks: [sql: 'SELECT 1 / (:attempt - 1)', {WRITE}]",
    "doomed": f"tasks: [reject: never]\non_error: [{WRITE}]",
    "staged": f"transaction: supported\ntasks: [sql: SELECT 1, python: 'work:wait', {WRITE}]",
}


async def test_a_mixed_load_needs_no_more_connections_than_the_manual_allows(project):
    page = (REPOSITORY / "docs" / "operations.md").read_text()
    spare = int(re.search(r"`concurrency` \+ (\d+) on home", page)[1])
    await project.db.execute("CREATE TABLE ran (id text)")
    project.write("work.py", "def wait(ctx):\n    ctx.db.execute('SELECT pg_sleep(0.2)')")
    for name, package in MIX.items():
        project.write(name, package)
    for n in range(20):
        project.write(f"leap_{n}", "schedule: {cron: '0 0 29 2 *'}\ntasks: [sql: SELECT 1]")
    jobs = [{"id": f"{name}-{n}", "package": name} for n in range(40) for name in MIX]
    await project.publish(*jobs)
    worker = await project.start("worker", "--burst", "--concurrency", CONCURRENCY)
    ending, peak = asyncio.create_task(worker.wait()), 0
    while not ending.done():  # spare connections stay open for seconds, so no peak is missed
        peak = max(peak, await project.db.fetchval(OPEN))
        await asyncio.wait([ending], timeout=0.02)
    assert await ending == 0
    assert await project.db.fetchval("SELECT count(*) FROM ran") == len(jobs) + 40
    assert CONCURRENCY < peak <= CONCURRENCY + spare


async def test_workers_and_producers_pass_over_a_node_that_is_down(project):
    project.write("nothing", "tasks: [sql: SELECT 1]")
    up = project.env["ENLIST_BROKER_URL"]
    project.env["ENLIST_BROKER_URL"] = f"{URL(up).with_port(free_port())},{up}"
    await project.worker()
    assert (await project.enlist("submit", "nothing", "--wait", "--json")).json["state"] == "done"
