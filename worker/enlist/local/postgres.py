"""A private PostgreSQL server."""

import fcntl
import os
import pwd
import shutil
import signal
import sys
from pathlib import Path
from typing import Any
from urllib.parse import quote

from enlist.local import install
from enlist.local.process import LOOPBACK, Process, Server, environment, kept_secret

DEFAULTS = {
    "listen_addresses": LOOPBACK,
    "unix_socket_directories": "",
    "max_connections": "200",
    "max_prepared_transactions": "100",
    "shared_buffers": "128MB",
    "timezone": "UTC",
}
LOCALE = "en_US.UTF-8" if sys.platform == "darwin" else "C.UTF-8"


class Postgres(Server):
    """`settings` are lines of postgresql.conf; a file that one names belongs in `data`."""

    _clean_stop = signal.SIGINT

    def __init__(self, folder: Path, settings: dict[str, str] | None = None) -> None:
        self.bin = install.programs(install.POSTGRES)
        super().__init__(folder)
        self.settings = DEFAULTS | (settings or {})
        # All that the server's own user can reach of the folder.
        self._home = self.folder / "home"
        self._home.mkdir(0o700, exist_ok=True)
        self._password = kept_secret(self._home / "password")
        self.data = self._home / "data"
        self.url = self.url_for("postgres")

    def url_for(self, database: str) -> str:
        address = f"{LOOPBACK}:{self.port}"
        return f"postgresql://postgres:{self._password}@{address}/{quote(database, safe='')}"

    def _spawn(self) -> Process:
        home = str(self._home)
        options: dict[str, Any] = {"env": environment(self.bin), "cwd": "/"}
        if os.geteuid() == 0:  # which PostgreSQL refuses
            user = pwd.getpwnam("nobody")
            for path in (self._home, self._home / "password"):
                os.chown(path, user.pw_uid, user.pw_gid)
            options |= {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
            if sys.platform == "linux":
                # Handed over open, so the folders above can stay closed to that user.
                opened = os.open(self._home, os.O_RDONLY)
                handle = fcntl.fcntl(opened, fcntl.F_DUPFD_CLOEXEC, 10)  # LIFELINE closes 9
                os.close(opened)
                self._held.callback(os.close, handle)
                home, options["pass_fds"] = f"/proc/self/fd/{handle}", [handle]
        if not self.data.exists():
            self._create(home, options)
        settings = self.settings | {"port": str(self.port)}
        (self.data / "postgresql.conf").write_text(
            "".join(f"{name} = {_quoted(value)}\n" for name, value in settings.items())
        )
        # SIGQUIT is the immediate shutdown: no checkpoint, but shared memory is given back.
        command = [str(self.bin / "postgres"), "-D", f"{home}/data"]
        return Process(command, self.log, abort=signal.SIGQUIT, **options)

    def _create(self, home: str, options: dict[str, Any]) -> None:
        """Under another name first, so that an interrupted run leaves no half of a database."""
        shutil.rmtree(self._home / "new", ignore_errors=True)
        command = [str(self.bin / "initdb"), "-D", f"{home}/new", f"--pwfile={home}/password"]
        command += ["-U", "postgres", "-A", "scram-sha-256", "-E", "UTF8", f"--locale={LOCALE}"]
        Process([*command, "--no-sync", "--no-instructions"], self.log, **options).finish()
        (self._home / "new").rename(self.data)

    def _is_ready(self) -> bool:
        try:
            lines = (self.data / "postmaster.pid").read_text().split()
        except FileNotFoundError:
            return False
        return lines[:1] == [str(self.pid)] and lines[-1] in ("ready", "standby")


def _quoted(value: str) -> str:
    return "'" + value.replace("\\", "\\\\").replace("'", "''") + "'"
