"""A marked password appears in no log, error, page, metric or dead letter."""

import re
import uuid
from urllib.parse import quote, urlsplit

import aiohttp

from enlist.local.process import free_port
from tests.conftest import administer

MARK = "m4rked"
PASSWORD = f"{MARK}/pass@word#1"


def with_password(url, user, port=None):
    parts = urlsplit(url)
    place = f"{user}:{quote(PASSWORD, safe='')}@{parts.hostname}:{port or parts.port}"
    return parts._replace(netloc=place).geturl()


async def test_a_password_appears_nowhere_even_when_a_task_spills_it(project, servers):
    user, home = f"user_{uuid.uuid4().hex}", project.env["ENLIST_DATABASE_URL"]
    await administer(servers.postgres, f"CREATE ROLE {user} LOGIN SUPERUSER PASSWORD '{PASSWORD}'")
    project.env["ENLIST_DATABASE_URL"] = with_password(home, user)
    project.env["ENLIST_CONNECTION_REFUSED"] = with_password(home, "nobody")
    project.write(
        "spills.py",
        """
        import logging, os, urllib.parse, enlist

        @enlist.package(retry={"attempts": 2})
        async def spill(ctx):
            url = os.environ["ENLIST_DATABASE_URL"]
            bare = urllib.parse.unquote(urllib.parse.urlsplit(url).password)
            text = f"spilt {url} {bare} {os.environ['ENLIST_BROKER_URL']}"
            logging.warning(text)
            if ctx.job_id == "server":
                await ctx.db.execute("SELECT $1::text::int", text)
            raise ValueError(text)
        """,
    )
    project.write("refused", "tasks: [{connection: refused, sql: SELECT 1}]")
    port, said = free_port(), []
    as_json = await project.worker("--json", "--http", f"127.0.0.1:{port}")
    await project.submit("spill", id="python")
    await project.submit("refused", id="refused")
    await as_json.logs("waits, at no cost")
    await project.until("SELECT count(*) FROM enlist.dead_letters", 1)

    console = await project.start("console", "--http", f"127.0.0.1:{free_port()}")
    await console.logs("is ready at")
    site = re.search(r"http://[\d.:]+", console.log)[0]
    paths = [
        "/",
        "/dead",
        "/dead/letters",
        "/dead/1",
        "/dead/export",
        "/job?id=python",
        "/packages",
    ]
    addresses = [site + path for path in paths]
    addresses += [f"http://127.0.0.1:{port}/{path}" for path in ("metrics", "ready")]
    async with aiohttp.ClientSession(raise_for_status=True) as http:
        for address in addresses:
            async with http.get(address) as page:
                said.append(await page.text())
    assert "spilt" in said[3]
    await as_json.stop()
    await project.enlist("cancel", "refused")  # or a burst that met it would wait with it

    await project.submit("spill", id="server")
    said += [as_json.log, console.log, (await project.burst()).text]
    assert "spilt" in said[-1]
    for command in ("status", "job python", "dead show server", "run spill"):
        said.append((await project.enlist(*command.split(), expect=None)).text)
    for name, url in (
        ("DATABASE", with_password(home, user, free_port())),
        ("DATABASE", f"postgresql://{user}:{PASSWORD}@127.0.0.1:{free_port()}/unescaped"),
        ("BROKER", with_password(servers.rabbitmq.url, "nobody")),
    ):
        ended = await project.enlist("worker", env={f"ENLIST_{name}_URL": url}, expect=None)
        assert ended.code in (2, 3)
        said.append(ended.text)
    said += await project.column("SELECT letter::text FROM enlist.dead_letters letter")

    for secret in (MARK, urlsplit(servers.rabbitmq.url).password):
        assert [text for text in said if secret in text] == []
