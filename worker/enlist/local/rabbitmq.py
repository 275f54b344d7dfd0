"""A private RabbitMQ node, alone or in a cluster on loopback."""

import signal
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from enlist.errors import EnlistError
from enlist.local import install
from enlist.local.process import (
    LOOPBACK,
    PATIENCE,
    Process,
    Server,
    environment,
    free_port,
    is_listening,
    kept_secret,
    write_private,
)

# For the node and for every helper that it or rabbitmqctl starts: loopback only, no name
# service left running as a daemon, and no scheduler that spins while it waits.
ERLANG_FLAGS = (
    "-kernel inet_dist_use_interface {127,0,0,1} -start_epmd false "
    "+sbwt none +sbwtdcpu none +sbwtdio none"
)


@dataclass
class _Cluster:
    """What nodes share. Erlang's name service, epmd, runs until the last of them has stopped."""

    password: str
    cookie: str
    epmd_port: int = field(default_factory=free_port)
    epmd: Process | None = None
    nodes: list[str] = field(default_factory=list)
    started: set[str] = field(default_factory=set)


class RabbitMQ(Server):
    """`config` holds lines of rabbitmq.conf. With `join`, start this node after that one."""

    _clean_stop = signal.SIGTERM

    def __init__(
        self, folder: Path, config: dict[str, str] | None = None, *, join: "RabbitMQ | None" = None
    ) -> None:
        self.bin = install.programs(install.RABBITMQ)
        super().__init__(folder)
        cookie = self.folder / ".erlang.cookie"
        if join:
            self._cluster: _Cluster = join._cluster
            write_private(cookie, self._cluster.cookie)
        else:
            self._cluster = _Cluster(kept_secret(self.folder / "password"), kept_secret(cookie))
        # The data is tied to this name, so it must be the same in every run.
        self.node = f"enlist{len(self._cluster.nodes) + 1}@localhost"
        self._cluster.nodes.append(self.node)
        self.url = f"amqp://enlist:{self._cluster.password}@{LOOPBACK}:{self.port}/"
        self.config = {
            "listeners.tcp.1": f"{LOOPBACK}:{self.port}",
            "distribution.listener.interface": LOOPBACK,
            "default_user": "enlist",
            "default_pass": f"'{self._cluster.password}'",
        }
        if join:
            self.config["cluster_formation.peer_discovery_backend"] = "classic_config"
            for number, node in enumerate(self._cluster.nodes, 1):
                self.config[f"cluster_formation.classic_config.nodes.{number}"] = node
        self.config |= config or {}
        self._environment = environment(
            self.bin,
            HOME=str(self.folder),
            ERL_FLAGS=ERLANG_FLAGS,
            ERL_EPMD_ADDRESS=LOOPBACK,
            ERL_EPMD_PORT=str(self._cluster.epmd_port),
            ERL_CRASH_DUMP_SECONDS="0",
            RABBITMQ_NODENAME=self.node,
            RABBITMQ_DIST_PORT=str(free_port()),
            RABBITMQ_CONFIG_FILE=str(self.folder / "rabbitmq.conf"),
            RABBITMQ_ENABLED_PLUGINS_FILE=str(self.folder / "enabled_plugins"),
            RABBITMQ_MNESIA_BASE=str(self.folder / "data"),
            RABBITMQ_LOG_BASE=str(self.folder),
            RABBITMQ_LOGS="-",
            # Makes the start script become the node, so that our signals reach it.
            RUNNING_UNDER_SYSTEMD="true",
        )

    def ctl(self, *args: str) -> str:
        """What `rabbitmqctl` prints."""
        done = subprocess.run(
            [self.bin / "rabbitmqctl", "--quiet", *args],
            env=self._environment,
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        if done.returncode:
            raise EnlistError(f"rabbitmqctl failed: {done.stderr or done.stdout}".strip())
        return done.stdout

    def _spawn(self) -> Process:
        lines = "".join(f"{key} = {value}\n" for key, value in self.config.items())
        write_private(self.folder / "rabbitmq.conf", lines)
        (self.folder / "enabled_plugins").write_text("[].\n")
        cluster = self._cluster
        cluster.started.add(self.node)
        if cluster.epmd is None:
            cluster.epmd = self._run("epmd")
            cluster.epmd.wait_until(lambda: is_listening(cluster.epmd_port))
        return self._run("rabbitmq-server")

    def _run(self, program: str) -> Process:
        return Process([self.bin / program], self.log, env=self._environment, cwd=self.folder)

    def _is_ready(self) -> bool:
        return is_listening(self.port)

    def _end(self, how: signal.Signals | None) -> None:
        cluster = self._cluster
        try:
            super()._end(how)
        finally:
            cluster.started.discard(self.node)
            if cluster.epmd and not cluster.started:
                epmd, cluster.epmd = cluster.epmd, None
                epmd.end()
