"""`enlist dev`: on each edit, check the packages, give them databases, and replace the worker."""

import asyncio
import json
import os
import signal
import sys
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from pathlib import Path
from typing import Any

import anyio

from enlist.errors import EnlistError, InputError
from enlist.local.process import ENLIST, Process, write_private
from enlist.local.servers import Servers
from enlist.model.catalog import Catalog
from enlist.model.shelf import definition_files
from enlist.redaction import presentable
from enlist.runtime import setup
from enlist.runtime.http import read_address
from enlist.settings import DEV_FILE, FILE, HOME, Settings, load_settings
from enlist.sql import quote_name
from enlist.store.sessions import Databases

POLL_SECONDS = 0.25
SERVER_VARIABLES = ("ENLIST_DATABASE_URL", "ENLIST_BROKER_URL")

ServeConsole = Callable[[Settings, str], AbstractAsyncContextManager[str]]


class Development:
    def __init__(
        self, definitions: str | None, http: str, serving: ServeConsole, tell: Callable[[str], None]
    ) -> None:
        """Refuses what it can before the servers take their seconds to start."""
        self._http, self._serving, self._tell = http, serving, tell
        self._given: dict[str, Any] = {"definitions": definitions} if definitions else {}
        self._settings = load_settings(**self._given)
        self._announced: Settings | None = None
        self._worker: Process | None = None
        self._console = AsyncExitStack()
        read_address(http)
        definition_files(self._settings.definitions)
        for name in SERVER_VARIABLES:
            if os.environ.pop(name, None):
                tell(f"{name} is ignored here. Unset it, or other commands will still follow it.")

    async def run(self, servers: Servers) -> None:
        self._postgres = servers.postgres
        self._given |= {"database_url": servers.postgres.url, "broker_url": servers.rabbitmq.url}
        DEV_FILE.with_name(".gitignore").write_text("*\n")
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        try:
            await setup.migrate(load_settings(**self._given), Catalog())
            await self._announce({})
            seen = None
            while not stop.is_set():
                if seen != (seen := self._stamps()):
                    await self._reload()
                if self._worker and self._worker.has_ended:
                    await self._end_worker()
                    self._tell("The worker has ended. Save a file to start it again.")
                await anyio.sleep(POLL_SECONDS)
            self._tell("Stopping. The data stays in .enlist/.")
        finally:
            DEV_FILE.unlink(missing_ok=True)
            await self._console.aclose()
            await self._end_worker()

    def _stamps(self) -> dict[Path, int]:
        stamps = {}
        for path in (FILE, *self._settings.definitions.rglob("[!.]*")):
            if path.suffix.lower() in (".toml", ".yaml", ".yml", ".py", ".sql"):
                with suppress(OSError):  # an editor may be replacing it
                    stamps[path] = path.stat().st_mtime_ns
        return stamps

    async def _reload(self) -> None:
        try:
            self._settings = load_settings(**self._given)
            # In a new process, since this one could not forget the modules that it had imported.
            folder = str(self._settings.definitions)
            command = [sys.executable, "-B", "-P", "-m", "enlist.local.connections", folder]
            checked = await anyio.run_process(command, check=False, start_new_session=True)
            if checked.returncode:
                raise InputError(checked.stderr.decode(errors="replace").strip())
            named = json.loads(checked.stdout.splitlines()[-1])
            await self._announce(await self._private_databases(named))
        except EnlistError as error:
            meanwhile = "The worker keeps its old packages" if self._worker else "No worker runs"
            self._tell(f"{presentable(str(error))}\n{meanwhile} until this is mended.")
            return
        await self._end_worker()
        # Cached bytecode would hide an edit that keeps a file's size, within the same second.
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
        options = ["--grace", "2s", "--definitions", folder]
        self._worker = Process([*ENLIST, "worker", *options], None, env=environment)

    async def _private_databases(self, names: list[str]) -> dict[str, str]:
        """One for each of these connections that the user's settings lack."""
        own = load_settings(find_dev=False).connections
        lacking = {name: f"db_{name}"[:63] for name in names if name != HOME and name not in own}
        async with Databases(self._settings) as databases, databases.home.session() as db:
            for name, database in lacking.items():
                if not await db.fetchval("SELECT 1 FROM pg_database WHERE datname = $1", database):
                    await db.execute(f"CREATE DATABASE {quote_name(database)}")
                    self._tell(f'Created a private database for the connection "{name}".')
        return {name: self._postgres.url_for(database) for name, database in lacking.items()}

    async def _announce(self, connections: dict[str, str]) -> None:
        """Give the settings to the console, and to other commands."""
        settings = load_settings(**self._given, connections=connections, find_dev=False)
        if settings == self._announced:
            return
        state = {"pid": os.getpid(), "settings": {**self._given, "connections": connections}}
        draft = DEV_FILE.with_suffix(".new")
        write_private(draft, json.dumps(state, indent=2))
        draft.replace(DEV_FILE)
        await self._console.aclose()
        url = await self._console.enter_async_context(self._serving(settings, self._http))
        if not self._announced:
            self._http = url.removeprefix("http://").partition("/")[0]  # port 0 is chosen once
            self._tell(f"The console is at {url} and the servers' URLs are in {DEV_FILE}.")
        self._announced = settings

    async def _end_worker(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            await anyio.to_thread.run_sync(worker.end, signal.SIGTERM)
