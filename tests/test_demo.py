import json
import shutil
import uuid
from contextlib import nullcontext
from types import SimpleNamespace

import psycopg
from click.testing import CliRunner

from enlist.cli.local import demo
from enlist.local import demo as shop
from tests.project import Project


async def test_the_demo_passes_its_audit_whatever_the_folders_settings(tmp_path):
    user = Project(tmp_path, "nonsense", "nonsense", None)
    (tmp_path / "enlist.toml").write_text("nonsense")
    done = await user.enlist("demo", "--json")
    counts = {"submitted": 200, "done_once": 199, "repeated": 0, "lost": 0, "dead": 1}
    assert done.json == {**counts, "passed": True}
    assert "Killed one worker" in done.err


def test_the_audit_fails_for_a_shop_that_repeats_and_loses_orders(servers, tmp_path, monkeypatch):
    package = shutil.copytree(shop.SHOP, tmp_path / "shop") / "place_order.yaml"
    sabotage = """
  - {name: repeat, sql: 'INSERT INTO orders SELECT 7, 1, 1, 1 WHERE :order_id = 7'}
  - {name: lose, sql: 'DELETE FROM orders WHERE order_id = :order_id AND order_id IN (8, 9)'}
returns:"""
    package.write_text(package.read_text().replace("\nreturns:", sabotage))
    name = f"demo_{uuid.uuid4().hex}"
    with psycopg.connect(servers.postgres.url, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
    postgres = SimpleNamespace(url=servers.postgres.url_for(name), folder=tmp_path / "postgres")
    shared = nullcontext((postgres, servers.rabbitmq))
    monkeypatch.setattr("enlist.local.servers.private_servers", lambda: shared)
    monkeypatch.setattr(shop, "SHOP", package.parent)
    monkeypatch.setattr(shop, "QUEUE", name)
    done = CliRunner().invoke(demo, ["--json"], catch_exceptions=False)
    counts = {"submitted": 200, "done_once": 196, "repeated": 1, "lost": 2, "dead": 1}
    assert (done.exit_code, json.loads(done.stdout)) == (1, {**counts, "passed": False})
