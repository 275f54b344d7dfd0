"""What both private servers need: a process that cannot outlive this one, a port, a secret."""

import fcntl
import os
import random
import secrets
import signal
import socket
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from enlist.errors import EnlistError, InputError

ENLIST = (sys.executable, "-P", "-m", "enlist")
LOOPBACK = "127.0.0.1"
PATIENCE = 120  # seconds for a start or a clean stop, on a loaded machine

# Nothing is written to the wrapper's input, so `read` returns only when this process has died,
# in whatever way. The signal in $0 then goes to the program's whole group.
LIFELINE = 'exec 9<&0; (read -r _ <&9; kill -s "$0" 0) >/dev/null 2>&1 & exec "$@" </dev/null 9<&-'

_claims: list[socket.socket] = []


class Process:
    """A program in a session of its own, so that Ctrl-C reaches us and we choose the order."""

    def __init__(
        self,
        command: Sequence[str | Path],
        log: Path | None,
        abort: signal.Signals = signal.SIGKILL,
        **options: Any,
    ) -> None:
        self._name, self._log, self._abort = Path(command[0]).name, log, abort
        with ExitStack() as stack:
            if log:
                options["stdout"] = options["stderr"] = stack.enter_context(log.open("ab"))
            self._child = subprocess.Popen(
                ["/bin/sh", "-c", LIFELINE, abort.name.removeprefix("SIG"), *command],
                stdin=subprocess.PIPE,
                start_new_session=True,
                **options,
            )
        self.pid = self._child.pid

    @property
    def has_ended(self) -> bool:
        return self._child.poll() is not None

    def wait_until(self, ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE
        while not ready():
            if self.has_ended:
                raise self._failure("ended before it was ready")
            if time.monotonic() > deadline:
                raise self._failure(f"was not ready within {PATIENCE} s")
            time.sleep(0.02)

    def finish(self) -> None:
        """Wait for a program that ends by itself."""
        try:
            if self._child.wait() != 0:
                raise self._failure("failed")
        finally:
            self.end()

    def end(self, how: signal.Signals | None = None) -> None:
        """Send `how`, or else the abort signal, and return once the program is gone."""
        try:
            self._child.send_signal(how or self._abort)
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(PATIENCE)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
            self._child.communicate()

    def _failure(self, what: str) -> EnlistError:
        # The log may be in a temporary folder, gone by the time that the user reads this.
        lines = self._log.read_text(errors="replace").splitlines() if self._log else []
        return EnlistError("\n  ".join([f"{self._name} {what}:", *filter(None, lines[-40:])]))


class Server(ABC):
    """A server that owns a folder. A new start keeps the port and the data."""

    _clean_stop: signal.Signals

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.log = self.folder / "server.log"
        self.port = free_port()
        self._process: Process | None = None
        self._held = ExitStack()
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self.folder.chmod(0o700)
        except OSError as error:
            raise InputError(
                f"Cannot keep a server's data in {folder}: {error.strerror}. Choose another folder."
            ) from error

    @abstractmethod
    def _spawn(self) -> Process: ...

    @abstractmethod
    def _is_ready(self) -> bool: ...

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def launch(self) -> Process:
        """Begin to start, without waiting; `start` then waits."""
        if self._process is None:
            lock = self._held.enter_context((self.folder / "lock").open("w"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"A server already runs in {self.folder}. Stop it, or use another folder."
                ) from None
            self._process = self._spawn()
        return self._process

    def start(self) -> None:
        try:
            self.launch().wait_until(self._is_ready)
        except BaseException:
            self.crash()
            raise

    def stop(self) -> None:
        self._end(self._clean_stop)

    def crash(self) -> None:
        """End at once, so that the next start has to recover."""
        self._end(None)

    def _end(self, how: signal.Signals | None) -> None:
        process, self._process = self._process, None
        with self._held:
            if process:
                process.end(how)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def free_port() -> int:
    """A loopback port that stays free while its server starts or is down.

    It lies below the range that outgoing connections draw from, and holding the same number
    in UDP keeps other callers of this function, in any process, away from it.
    """
    for port in random.SystemRandom().sample(range(16000, 32000), 1000):
        claim = socket.socket(type=socket.SOCK_DGRAM)
        try:
            claim.bind((LOOPBACK, port))
            with socket.socket() as trial:
                trial.bind((LOOPBACK, port))
        except OSError:
            claim.close()
        else:
            _claims.append(claim)
            return port
    raise EnlistError(f"Found no free port on {LOOPBACK}. Is the loopback interface up?")


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


def write_private(file: Path, text: str) -> None:
    file.touch(0o600)
    file.write_text(text)


def kept_secret(file: Path) -> str:
    """The random secret in `file`, made on first use."""
    if not (file.exists() and file.stat().st_size):
        write_private(file, secrets.token_hex(16))
    return file.read_text()


def environment(programs: Path, **variables: str) -> dict[str, str]:
    """Built from nothing, because a user's PGDATA or RABBITMQ_NODENAME is for another server."""
    return {"PATH": f"{programs}{os.pathsep}{os.defpath}", "LANG": "C.UTF-8", **variables}
