import asyncio
import ipaddress
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import aio_pika
import psutil
import psycopg
import pytest
from yarl import URL

from enlist.errors import EnlistError, InputError
from enlist.local import install
from enlist.local.postgres import Postgres
from enlist.local.rabbitmq import RabbitMQ
from enlist.local.servers import private_servers

QUORUM = {"x-queue-type": "quorum"}
HOLDER = """
import signal
from enlist.local.servers import private_servers
signal.signal(signal.SIGINT, signal.default_int_handler)
with private_servers():
    print("ready", flush=True)
    signal.pause()
"""


def eventually(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def query(postgres, sql):
    with psycopg.connect(postgres.url, autocommit=True) as db:
        cursor = db.execute(sql)
        return cursor.fetchone() if cursor.description else None


def publish(url, body):
    async def send():
        async with await aio_pika.connect(url) as broker:
            channel = await broker.channel()
            await channel.declare_queue("kept", durable=True, arguments=QUORUM)
            await channel.default_exchange.publish(aio_pika.Message(body, delivery_mode=2), "kept")

    asyncio.run(send())


def receive(url):
    async def take():
        async with await aio_pika.connect(url) as broker:
            queue = await (await broker.channel()).get_queue("kept")
            async with queue.iterator(no_ack=True, timeout=90) as messages:
                return (await anext(messages)).body

    return asyncio.run(take())


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def names(processes):
    found = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found.add(process.name())
    return found


@contextmanager
def holder(temporary):
    """Another program that uses private servers, with `temporary` as its temporary folder."""
    environment = os.environ | {"TMPDIR": str(temporary)}
    command = [sys.executable, "-c", HOLDER]
    with psutil.Popen(command, env=environment, stdout=subprocess.PIPE) as program:
        try:
            yield program
        finally:
            if program.poll() is None:
                program.kill()


def assert_private(servers, processes):
    listening, commands = [], ""
    for process in processes:
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            commands += " ".join(process.cmdline())
            listening += [c.laddr for c in process.net_connections() if c.status == "LISTEN"]
    assert servers.rabbitmq.port in {address.port for address in listening}
    assert all(ipaddress.ip_address(address.ip).is_loopback for address in listening)
    for server in servers:
        assert URL(server.url).password not in commands + server.log.read_text()
        assert server.folder.stat().st_mode & 0o077 == 0
    assert query(
        servers.postgres,
        "SELECT current_setting('listen_addresses'), current_setting('fsync'), upper('é')",
    ) == ("127.0.0.1", "on", "É")
    with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
        psycopg.connect(servers.postgres.url, password="wrong")


def test_the_servers_are_private_and_keep_their_data_in_a_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PGPORT", "nonsense")
    monkeypatch.setenv("RABBITMQ_NODE_PORT", "nonsense")
    folder = tmp_path / "a folder, é"
    before = set(psutil.Process().children(recursive=True))
    with private_servers(folder) as first:
        started = set(psutil.Process().children(recursive=True)) - before
        assert_private(first, started)
        query(first.postgres, "CREATE TABLE kept AS SELECT 1 AS n")
        publish(first.rabbitmq.url, b"one")
        with pytest.raises(InputError, match="already runs in"), private_servers(folder):
            pass
    eventually(lambda: not any(map(is_alive, started)))
    with private_servers(folder) as second:
        assert [URL(s.url).password for s in first] == [URL(s.url).password for s in second]
        assert receive(second.rabbitmq.url) == b"one"
        query(second.postgres, "UPDATE kept SET n = n + 1")
        for server in second:
            server.crash()
        second.postgres.start()
        assert query(second.postgres, "SELECT n FROM kept") == (2,)
    assert second.postgres.log.read_text().count("not properly shut down") == 1


@pytest.mark.parametrize(
    ("how", "when"),
    [
        (signal.SIGINT, "starting"),
        (signal.SIGTERM, "starting"),
        (signal.SIGKILL, "ready"),
    ],
)
def test_a_signal_to_the_program_ends_its_servers_and_removes_their_data(tmp_path, how, when):
    with holder(tmp_path) as program:
        if when == "ready":
            assert program.stdout.readline() == b"ready\n"
        eventually(lambda: {"beam.smp", "postgres"} <= names(program.children(recursive=True)))
        started = program.children(recursive=True)
        assert list(tmp_path.iterdir())
        program.send_signal(how)
        program.wait(90)
    if how != signal.SIGKILL:
        assert not list(tmp_path.iterdir())
    eventually(lambda: not any(map(is_alive, started)) and not list(tmp_path.iterdir()))


def test_nodes_form_a_cluster(tmp_path):
    with ExitStack() as stack:
        first = RabbitMQ(tmp_path / "first")
        second = RabbitMQ(tmp_path / "second", join=first)
        for node in (first, second):
            node.start()
            stack.callback(node.crash)
        publish(first.url, b"one")
        assert receive(second.url) == b"one"


def test_a_server_that_cannot_start_says_why_and_starts_once_mended(tmp_path):
    postgres = Postgres(tmp_path, {"work_mem": "it's plenty"})
    with pytest.raises(EnlistError, match='"work_mem": "it\'s plenty"'):
        postgres.start()
    postgres.settings["work_mem"] = "9MB"
    with postgres:
        assert query(postgres, "SHOW work_mem") == ("9MB",)


def test_an_interrupted_download_is_fetched_again_and_a_whole_one_is_not(tmp_path, monkeypatch):
    def fetch(command, **_):
        fetched.append(command)
        if len(fetched) == 1:
            Path(command[-1], "half").touch()
            raise KeyboardInterrupt
        return process([shutil.which("true")], None)

    fetched, process = [], install.Process
    monkeypatch.setattr(install, "cache", lambda: tmp_path)
    monkeypatch.setattr(install, "Process", fetch)
    with pytest.raises(KeyboardInterrupt):
        install.programs(install.POSTGRES)
    assert install.programs(install.POSTGRES) == install.programs(install.POSTGRES)
    assert len(fetched) == 2
    assert not list(tmp_path.rglob("half"))


def test_a_failed_fetch_names_the_cause_and_the_cure(tmp_path, monkeypatch):
    (tmp_path / "rattler.py").write_text("raise OSError('the network is down')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(install, "cache", lambda: tmp_path)
    with pytest.raises(EnlistError, match=r"fetch RabbitMQ .* the network is down\nCheck"):
        install.programs(install.RABBITMQ)


def test_a_version_that_is_not_one_is_refused(monkeypatch):
    monkeypatch.setenv("ENLIST_LOCAL_POSTGRES", "../latest")
    with pytest.raises(InputError, match=r"ENLIST_LOCAL_POSTGRES is '\.\./latest'"):
        install.programs(install.POSTGRES)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "rattler", None)
    with pytest.raises(InputError, match=r'pip install "\.\[local\]"'), private_servers():
        pass
