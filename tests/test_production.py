"""docs/operations.md: health, metrics, TLS, grants and the commands of docker-compose.yml."""

import asyncio
import os
import re
import shlex
import subprocess
import sys
import tomllib
import uuid

import aiohttp
import asyncpg
import pytest
import trustme
from prometheus_client.parser import text_string_to_metric_families
from ruamel.yaml import YAML
from yarl import URL

from enlist import AsyncClient
from enlist.local.process import free_port
from enlist.local.rabbitmq import RabbitMQ
from tests.conftest import administer, migrate
from tests.manual import blocks
from tests.project import REPOSITORY, eventually

PAGE = "operations.md"


def pages_of(worker):
    """A function that gets the status and text of one of the worker's pages."""
    url = re.search(r"/metrics at (\S+)", worker.log)[1]

    async def get(path):
        async with aiohttp.request("GET", url + path) as answer:
            return answer.status, await answer.text()

    return get


async def scrape(get):
    families = text_string_to_metric_families((await get("/metrics"))[1])
    return {(s.name, *sorted(s.labels.values())): s.value for f in families for s in f.samples}


async def test_the_opening_commands_lead_from_an_empty_database_to_a_ready_worker(project):
    await project.db.execute("DROP SCHEMA enlist CASCADE")
    project.write("good", "tasks: [{name: a, sql: SELECT 1}]")
    text = re.sub(r":\d+", ":0", blocks(PAGE, "sh")[0][1])  # any free port
    first, second = (shlex.split(line.removeprefix("enlist ")) for line in text.splitlines())
    await project.enlist(*first)
    worker = await project.start(*second)
    await worker.logs("is ready")
    assert await pages_of(worker)("/ready") == (200, "ready\n")
    await project.enlist("submit", "good", "--wait")


async def test_metrics_count_jobs_and_show_what_is_stuck(project):
    project.write("good", "tasks: [{name: a, sql: SELECT 1}]")
    project.write("bad", "retry: {attempts: 3, delays: [0s]}\ntasks: [{name: a, sql: SELECT 1/0}]")
    get = pages_of(await project.worker("--http", "127.0.0.1:0"))
    idle = await scrape(get)
    assert idle["enlist_jobs_total", "bad", "dead"] == idle["enlist_outbox_age_seconds",] == 0
    for package, id in [("good", "1"), ("good", "2"), ("bad", "3")]:
        await project.submit(package, id=id)
    await project.until("SELECT count(*) FROM enlist.receipts WHERE state <> 'pending'", 3)
    await project.submit("good", id="1")
    await project.publish(b"junk")
    # A commit that an unknown database has yet to follow holds up its job's messages.
    await project.db.execute("""
        INSERT INTO enlist.decisions
        VALUES (gen_random_uuid(), 'commit', 'x', '{"gone": "1.1"}', now() - interval '1 hour');
        INSERT INTO enlist.outbox (due_at, message_id, body, sender)
        VALUES (now() - interval '1 hour', 'm', '', 'x'), (now() + interval '1 day', 'n', '', NULL)
    """)
    wanted = {
        ("enlist_jobs_total", "done", "good"): 2,
        ("enlist_jobs_total", "duplicate", "good"): 1,
        ("enlist_jobs_total", "bad", "retried"): 2,
        ("enlist_jobs_total", "bad", "dead"): 1,
        ("enlist_jobs_total", "(unknown)", "dead"): 1,
        ("enlist_job_duration_seconds_count", "good"): 2,
        ("enlist_job_duration_seconds_bucket", "1800.0", "good"): 2,
        ("enlist_dead_letters",): 2,
        ("enlist_transactions_in_doubt",): 1,
    }

    async def figures():
        found = await scrape(get)
        return {key: found.get(key) for key in wanted}

    await eventually(figures, wanted)
    found = await scrape(get)
    assert 3600 <= found["enlist_outbox_age_seconds",] < 4000
    names = {re.sub("_(bucket|count|sum)$", "", name) for name, *_ in found if "enlist_" in name}
    page = (REPOSITORY / "docs" / PAGE).read_text()
    assert names == set(re.findall(r"^\| `(enlist_\w+)`", page, re.MULTILINE))


async def test_in_an_outage_a_worker_is_live_but_not_ready(project, servers):
    get = pages_of(await project.worker("--http", "127.0.0.1:0"))
    ready = (200, "ready\n")
    assert await get("/ready") == ready
    name = await project.db.fetchval("SELECT current_database()")
    await administer(servers.postgres, f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
    await administer(
        servers.postgres,
        f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{name}'",
    )

    async def status(path):
        return (await get(path))[0]

    await eventually(lambda: status("/ready"), 503)
    assert await status("/live") == 200
    found = await scrape(get)
    assert found["enlist_ready",] == 0
    assert ("enlist_dead_letters",) not in found
    await administer(servers.postgres, f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
    await eventually(lambda: get("/ready"), ready)


async def test_an_address_in_use_is_named(project):
    async with await asyncio.start_server(print, "127.0.0.1") as taken:
        address = f"127.0.0.1:{taken.sockets[0].getsockname()[1]}"
        refusal = await project.enlist("worker", "--http", address, expect=2)
    assert f"Cannot listen on {address}" in refusal.err


async def test_tls_runs_a_job_and_refuses_a_wrong_certificate(project, own_postgres, request):
    folder, authority, port = project.folder, trustme.CA(), free_port()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    trustme.CA().cert_pem.write_to_path(folder / "other.pem")
    pem = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    pem.write_to_path(folder / "server.pem")
    files = {f"ssl_options.{key}": str(folder / "server.pem") for key in ("certfile", "keyfile")}
    rabbitmq = RabbitMQ(folder / "rabbitmq", {"listeners.ssl.1": f"127.0.0.1:{port}", **files})
    request.addfinalizer(rabbitmq.crash)
    rabbitmq.launch()
    postgres = own_postgres()
    postgres.stop()
    pem.write_to_path(key := postgres.data / "server.pem")
    key.chmod(0o600)
    os.chown(key, postgres.data.stat().st_uid, -1)
    postgres.settings |= {"ssl": "on", "ssl_cert_file": key.name, "ssl_key_file": key.name}
    postgres.start()
    rabbitmq.start()
    await migrate(postgres.url)

    documented = tomllib.loads(blocks(PAGE, "toml")[0][1])
    real = {"database_url": URL(postgres.url), "broker_url": URL(rabbitmq.url).with_port(port)}
    urls = {
        f"ENLIST_{name.upper()}": str(real[name].with_scheme(url.scheme).with_query(url.query))
        for name, url in zip(documented, map(URL, documented.values()), strict=True)
    }
    project.env |= urls
    project.write(
        "probe",
        """
        tasks:
          - {name: a, sql: SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid(), into: [ssl]}
        returns: [ssl]
    """,
    )
    await project.worker()
    done = await project.enlist("submit", "probe", "--wait", "--json")
    assert done.json["result"] == {"ssl": True}
    for name, url in urls.items():
        # 127.1 is the same host, under a name that the certificate lacks.
        for wrong in (url.replace("ca.pem", "other.pem"), url.replace("127.0.0.1", "127.1")):
            refusal = await project.enlist("migrate", env={name: wrong}, expect=3)
            assert "certificate verify failed" in refusal.err


async def test_the_documented_grants_are_enough(project, servers):
    postgres, tag = servers.postgres, uuid.uuid4().hex
    before, after, for_speed = (text for _, text in blocks(PAGE, "sql"))

    def url(role, database="home"):
        whole = URL(postgres.url_for(f"{database}_{tag}"))
        return str(whole.with_user(f"{role}_{tag}").with_password("granted") if role else whole)

    async def ask(query, role=None, database="home", method="execute"):
        db = await asyncpg.connect(url(role, database))
        try:  # roles belong to the whole server, which other tests share
            return await getattr(db, method)(re.sub(r"\benlist_(\w+)", rf"\1_{tag}", query))
        finally:
            await db.close()

    for role in ("owner", "worker", "producer"):
        await administer(postgres, f"CREATE ROLE {role}_{tag} LOGIN PASSWORD 'granted'")
    for database in ("home", "other"):
        await administer(postgres, f"CREATE DATABASE {database}_{tag}")
        table = "CREATE TABLE marks (n int); GRANT INSERT ON marks TO enlist_worker"
        await ask(table, database=database)
    project.write("one", "tasks: [{name: a, sql: INSERT INTO marks VALUES (1)}]")
    project.write(
        "both",
        """
        tasks:
          - {name: a, sql: INSERT INTO marks VALUES (2)}
          - {name: b, sql: INSERT INTO marks VALUES (3), connection: other}
          - {name: c, submit: one}
    """,
    )
    project.write("bad", "tasks: [{name: a, reject: never}]")
    project.env["ENLIST_DATABASE_URL"] = url("worker")
    project.env["ENLIST_CONNECTION_OTHER"] = url("worker", "other")

    as_owner = ("migrate", "--database-url", url("owner"))
    assert "CREATE SCHEMA enlist" in (await project.enlist(*as_owner, expect=2)).err
    await ask(before)
    await project.enlist(*as_owner)
    with pytest.raises(asyncpg.InsufficientPrivilegeError):
        await ask("SELECT enlist.submit('one')", "producer")
    await ask(after)
    await ask(
        "SELECT enlist.submit(p, id => p) FROM unnest('{one,both,bad}'::text[]) p", "producer"
    )
    assert "permission denied" not in (await project.burst()).text
    total = "SELECT sum(n) FROM marks"
    assert await ask(total, method="fetchval") == 1 + 2 + 1
    assert await ask(total, database="other", method="fetchval") == 3
    await project.enlist("dead", "replay", "bad")
    async with AsyncClient(database_url=url("producer")) as client:
        assert await client.job("both").result(60) is None
        assert (await client.job("one").status())["state"] == "done"

    async def has_procedure():
        await ask("SELECT enlist.submit('one')", "producer")
        return await ask("SELECT true FROM pg_proc WHERE proname ~ '^batch_'", method="fetchval")

    assert not await has_procedure()
    await ask(for_speed)
    await project.worker()
    await eventually(has_procedure)


async def test_the_commands_of_the_compose_file_work_without_docker(project):
    services = YAML(typ="safe").load(REPOSITORY / "docker-compose.yml")["services"]
    assert all(p.startswith("127.0.0.1:") for s in services.values() for p in s.get("ports", []))
    project.env["ENLIST_DEFINITIONS"] = str(REPOSITORY / "definitions" / "shop")
    token = services["console"]["environment"]["ENLIST_CONSOLE_TOKEN"]
    project.env["ENLIST_CONSOLE_TOKEN"] = token.partition(":-")[2].rstrip("}")
    up, *runs = blocks(PAGE, "sh")[-1][1].splitlines()
    scaled, copies = re.fullmatch(r"docker compose up --detach --scale (\w+)=(\d+)", up).groups()
    assert not {"ports", "container_name"} & set(services[scaled])  # copies could not share them
    await project.enlist(*services["migrate"]["command"])
    for name in [scaled] * int(copies) + ["console"]:
        *command, address = services[name]["command"]
        port, probe = str(free_port()), services[name]["healthcheck"]["test"][-1]
        await project.start(*command, f"127.0.0.1:{port}")
        check = [sys.executable, "-c", probe.replace(address.partition(":")[2], port)]
        await eventually(lambda c=check: subprocess.run(c, capture_output=True).returncode, 0)
    for line in runs:
        await project.enlist(*shlex.split(line.removeprefix("docker compose run --rm worker ")))
    await project.until("SELECT net + tax = 19.90 FROM invoices")
