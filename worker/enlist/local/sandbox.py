"""Databases for one test of a user's packages. The databases in the settings are never touched."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any
from urllib.parse import unquote, urlsplit
from uuid import uuid4

import asyncpg

from enlist.errors import InputError
from enlist.local.connections import named_connections
from enlist.model.catalog import Catalog
from enlist.redaction import address
from enlist.runtime import setup, testing
from enlist.runtime.testing import Named, Run, finish
from enlist.settings import HOME, Settings, load_settings
from enlist.sql import quote_name

__tracebackhide__ = True  # pytest then shows the line of the test


async def _ask(url: str, method: str, query: str, *arguments: Any) -> Any:
    connection = await asyncpg.connect(url)
    try:
        return await getattr(connection, method)(query, *arguments)
    finally:
        await connection.close()


def _beside(url: str, database: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc}/{database}{'?' * bool(parts.query)}{parts.query}"


class Sandbox:
    """Each database is a copy of the one in ENLIST_TEST_DATABASE_URL or ENLIST_TEST_CONNECTION_*.

    Without that variable it is an empty one, beside the test database or on a private server.
    """

    def __init__(self, private_server: Callable[[], str], stack: ExitStack) -> None:
        self._private_server, self._stack = private_server, stack
        self._urls: dict[str, str] = {}
        finish(setup.migrate(Settings(database_url=self.url()), Catalog()))

    def url(self, connection: str = HOME) -> str:
        """The test's own database for that connection, made when it is first asked for."""
        if connection not in self._urls:
            self._urls[connection] = self._copy(self._original(connection))
        return self._urls[connection]

    def _original(self, connection: str) -> str:
        if connection == HOME:
            return os.environ.get("ENLIST_TEST_DATABASE_URL") or self._private_server()
        own = os.environ.get(f"ENLIST_TEST_CONNECTION_{connection.upper()}")
        return own or _beside(self._original(HOME), "template1")

    def _copy(self, url: str) -> str:
        # A database cannot be copied while anyone, such as a parallel test, is connected to it.
        name, server = f"enlist_test_{uuid4().hex}", _beside(url, "postgres")
        original = quote_name(unquote(urlsplit(url).path[1:]) or "template1")
        try:
            finish(_ask(server, "execute", f"CREATE DATABASE {name} TEMPLATE {original}"))
        except (OSError, asyncpg.PostgresError) as error:
            raise InputError(
                f"Cannot copy the test database at {address(url)}: {str(error).rstrip('.')}. "
                "Its role needs CREATEDB and must own it, and nothing else may be connected to it."
            ) from None
        drop = f"DROP DATABASE {name} WITH (FORCE)"
        self._stack.callback(lambda: finish(_ask(server, "execute", drop)))
        return _beside(url, name)

    def execute(self, query: str, *arguments: Any, connection: str = HOME) -> None:
        finish(_ask(self.url(connection), "execute", query, *arguments))

    def fetch(self, query: str, *arguments: Any, connection: str = HOME) -> list[tuple[Any, ...]]:
        rows = finish(_ask(self.url(connection), "fetch", query, *arguments))
        return [tuple(row) for row in rows]

    def run(
        self, package: Named, parameters: Mapping[str, Any] | None = None, **options: Any
    ) -> Run:
        return finish(self.run_async(package, parameters, **options))

    async def run_async(
        self, package: Named, parameters: Mapping[str, Any] | None = None, **options: Any
    ) -> Run:
        """`enlist.run_async`, on this test's databases."""
        name, real = package if isinstance(package, str) else package.__name__, load_settings()
        needed = named_connections(real.definitions, [name])
        others = {c: self.url(c) for c in {*needed, *real.connections, *self._urls} - {HOME}}
        settings = replace(real, broker_url=None, database_url=self.url(), connections=others)
        return await testing.run_async(name, parameters, settings=settings, **options)
