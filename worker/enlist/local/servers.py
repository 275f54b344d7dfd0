"""Both private servers, for as long as a `with` block lasts."""

import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from enlist.local.postgres import Postgres
from enlist.local.rabbitmq import RabbitMQ

# Its input ends without a line only if we were killed. The servers then need a moment to go.
JANITOR = 'read -r _ || { sleep 2; rm -rf -- "$0"; }'


class Servers(NamedTuple):
    postgres: Postgres
    rabbitmq: RabbitMQ


@contextmanager
def private_servers(folder: Path | None = None) -> Iterator[Servers]:
    """Data and passwords stay in `folder` for the next run; without one, nothing is left."""
    with ExitStack() as stack:
        stack.enter_context(_sigterm_unwinds())
        home = folder or stack.enter_context(_temporary_folder())
        postgres, rabbitmq = Postgres(home / "postgres"), RabbitMQ(home / "rabbitmq")
        stack.callback(rabbitmq.crash)
        rabbitmq.launch()  # the slower of the two boots while the other starts
        for server in (postgres, rabbitmq):
            server.start()
            # A clean stop takes seconds, and is wasted on data that is about to be deleted.
            stack.callback(server.stop if folder else server.crash)
        yield Servers(postgres, rabbitmq)


@contextmanager
def _temporary_folder() -> Iterator[Path]:
    folder = tempfile.mkdtemp(prefix="enlist-")
    janitor = subprocess.Popen(
        ["/bin/sh", "-c", JANITOR, folder], stdin=subprocess.PIPE, start_new_session=True
    )
    try:
        yield Path(folder)
    finally:
        shutil.rmtree(folder)
        janitor.communicate(b"\n")


@contextmanager
def _sigterm_unwinds() -> Iterator[None]:
    """By default SIGTERM skips every `finally`. A handler that the program has set stays."""
    with ExitStack() as stack:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, signal.SIG_DFL)
        yield
