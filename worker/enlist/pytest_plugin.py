"""The `enlist_test` fixture. pytest loads this in every run, so it imports the rest on use."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from enlist.local.sandbox import Sandbox


@pytest.fixture(scope="session")
def _enlist_server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Callable[[], str]]:
    """Gives the URL of a private PostgreSQL, which starts when it is first asked for."""
    with ExitStack() as stack:

        @cache
        def start() -> str:
            from enlist.local.postgres import Postgres

            server = Postgres(tmp_path_factory.mktemp("enlist") / "postgres", {"fsync": "off"})
            stack.callback(server.crash)
            server.start()
            return server.url_for("template1")

        yield start


@pytest.fixture
def enlist_test(_enlist_server: Callable[[], str]) -> Iterator["Sandbox"]:
    """Runs Enlist packages on databases that exist for this test alone, with no broker."""
    from enlist.local.sandbox import Sandbox

    with ExitStack() as stack:
        yield Sandbox(_enlist_server, stack)
