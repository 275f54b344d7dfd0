"""Drives Enlist as a user does: files in a folder, commands, worker processes and raw AMQP."""

import asyncio
import inspect
import json
import os
import signal
import sys
import textwrap
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import aiormq
from pamqp.commands import Basic

from enlist.broker import topology
from enlist.broker.publisher import Publisher
from enlist.runtime.attempts import Runner
from enlist.runtime.once import run_once
from enlist.settings import load_settings
from enlist.tasks import load_packages

REPOSITORY = Path(__file__).parents[1]
PATIENCE = 60


async def eventually(check, expected=True, timeout=PATIENCE):
    """Poll until `check()` gives `expected`; for True, any true value will do, and is returned."""
    deadline = time.monotonic() + timeout
    while True:
        found = check()
        found = await found if inspect.isawaitable(found) else found
        if found if expected is True else found == expected:
            return found
        assert time.monotonic() < deadline, f"waited for {expected!r}, and last saw {found!r}"
        await asyncio.sleep(0.02)


@dataclass
class Finished:
    code: int
    out: str
    err: str

    @property
    def text(self):
        return self.out + self.err

    @property
    def json(self):
        return json.loads(self.out, parse_float=Decimal)


class Process:
    """A command in the background, such as a worker, with all its output in `log`."""

    def __init__(self, process, path):
        self.process, self.path = process, path

    @property
    def log(self):
        return self.path.read_text(errors="replace")

    async def logs(self, text):
        def has_logged():
            has_ended, log = self.process.returncode is not None, self.log
            assert text in log or not has_ended, f"it exited, saying:\n{log}"
            return text in log

        await eventually(has_logged)

    async def wait(self):
        return await asyncio.wait_for(self.process.wait(), PATIENCE)

    async def stop(self, number=signal.SIGTERM):
        with suppress(ProcessLookupError):
            self.process.send_signal(number)
        return await self.wait()

    async def kill(self):
        return await self.stop(signal.SIGKILL)


class Project:
    def __init__(self, folder, database_url, broker_url, db):
        self.folder, self.db = folder, db
        self.queue = f"test.{uuid.uuid4().hex}"
        self.definitions = folder / "definitions"
        self.definitions.mkdir(exist_ok=True)
        self.env = {
            "ENLIST_DATABASE_URL": database_url,
            "ENLIST_BROKER_URL": broker_url,
            "ENLIST_QUEUE": self.queue,
            "ENLIST_DEFINITIONS": str(self.definitions),
        }
        self.processes = []
        self._broker_url, self._amqp = broker_url, None

    def write(self, name, text):
        """Write a file in the definitions folder; a bare name gets `.yaml`."""
        path = self.definitions / (name if "." in name else f"{name}.yaml")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return path

    @property
    def settings(self):
        keys = {name.removeprefix("ENLIST_").lower(): value for name, value in self.env.items()}
        named = [key for key in keys if key.startswith("connection_")]
        connections = {key.removeprefix("connection_"): keys.pop(key) for key in named}
        return load_settings(**keys, connections=connections)

    async def run(self, package, parameters=None, id=None, **options):
        """`enlist run` in this process, which is much quicker than the command."""
        runner = Runner(self.settings, load_packages(self.settings, only=[package]))
        return await run_once(runner, package, parameters or {}, id or str(uuid.uuid4()), **options)

    async def _spawn(self, arguments, env, **streams):
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("ENLIST_") or "LOCAL" in name
        }
        return await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "enlist", *map(str, arguments)),
            cwd=self.folder,
            env=inherited | self.env | (env or {}),
            **streams,
        )

    async def enlist(self, *arguments, expect=0, env=None, input=b""):
        """Run a command to its end. With `expect=None`, any exit code will do."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
        process = await self._spawn(arguments, env, **pipes)
        try:
            out, err = await asyncio.wait_for(process.communicate(input), 2 * PATIENCE)
        finally:
            with suppress(ProcessLookupError):
                process.kill()
        finished = Finished(process.returncode, out.decode(), err.decode())
        assert expect in (None, finished.code), finished.text
        assert "Traceback (most recent call last)" not in finished.err, finished.err
        return finished

    async def start(self, *arguments, env=None):
        path = self.folder / f"process-{len(self.processes)}-{uuid.uuid4().hex[:4]}.log"
        with path.open("wb") as log:
            self.processes.append(
                Process(await self._spawn(arguments, env, stdout=log, stderr=log), path)
            )
        return self.processes[-1]

    async def worker(self, *options, env=None):
        """Start a worker, and wait until it consumes."""
        worker = await self.start("worker", *options, env=env)
        await worker.logs("is ready")
        return worker

    async def burst(self, *options, env=None):
        """Run a worker until nothing is left to do."""
        return await self.enlist("worker", "--burst", *options, env=env)

    async def channel(self):
        """A plain AMQP channel, as a producer in any language has."""
        if not self._amqp or self._amqp.is_closed:
            self._amqp = await aiormq.connect(self.env["ENLIST_BROKER_URL"].split(",")[0])
        return await self._amqp.channel()

    async def _ask(self, question):
        publisher = Publisher(self.env["ENLIST_BROKER_URL"], PATIENCE)
        try:
            return await publisher.ask(question)
        finally:
            await publisher.close()

    async def declare(self):
        await self._ask(lambda connection: topology.declare_queue(connection, self.queue))

    async def publish(self, *bodies, **properties):
        """Put bytes, or dicts as JSON, on the job queue."""
        await self.declare()
        channel = await self.channel()
        await asyncio.gather(
            *(
                channel.basic_publish(
                    body if isinstance(body, bytes) else json.dumps(body).encode(),
                    routing_key=self.queue,
                    properties=Basic.Properties(**{"delivery_mode": 2, **properties}),
                )
                for body in bodies
            )
        )
        await channel.close()

    async def submit(self, package, parameters=None, id=None):
        id = id or str(uuid.uuid4())
        await self.publish({"id": id, "package": package, "parameters": parameters or {}})
        return id

    async def ready(self, suffix=""):
        """How many messages wait in the job queue, or in the one with that suffix."""
        found = await self._ask(lambda connection: topology.count(connection, self.queue + suffix))
        return found[0] if found else 0

    async def column(self, query, *arguments):
        return [row[0] for row in await self.db.fetch(query, *arguments)]

    async def until(self, query, expected=True, timeout=PATIENCE):
        """Wait until a query's one value is `expected`."""
        return await eventually(lambda: self.db.fetchval(query), expected, timeout)

    async def close(self):
        for process in self.processes:
            await process.kill()
            print(f"--- {process.path.name}\n{process.log[-5000:]}")
        if self._amqp:
            await self._amqp.close()
