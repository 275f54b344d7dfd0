"""One contender's run: a fresh database and virtual host, its processes, and the audit."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pika
import psutil
import psycopg

from benchmarks import workload
from benchmarks.contenders import Contender
from enlist.errors import EnlistError
from enlist.local.process import Process
from enlist.local.servers import Servers

NAME = "benchmark"
ROOT = Path(__file__).parent.parent
STALL = 60  # seconds without a commit after which a run has failed

COMMIT_TIMES = """
    SELECT extract(epoch FROM pg_xact_commit_timestamp(xmin))::float8 FROM {} ORDER BY order_id
"""
EFFECTS = f"""
    SELECT (SELECT count(*) FROM orders), (SELECT sum({workload.ON_HAND} - on_hand) FROM stock),
           count(*), count(DISTINCT order_id)
    FROM ledger
"""


class TooShort(EnlistError):
    """Too few jobs were left to time once every worker had started."""


class Run:
    def __init__(self, servers: Servers, contender: Contender, db: psycopg.Connection) -> None:
        self.servers, self.contender, self._db = servers, contender, db
        self.peak_memory = 0  # of the largest worker process, in bytes
        self.processes: list[psutil.Process] = []
        self.database_url = servers.postgres.url_for(NAME)
        self._broker_url = servers.rabbitmq.url + NAME
        self._log = servers.rabbitmq.folder.parent / "workers.log"
        self._log.write_text("")
        self._environment = {
            **{name: value for name, value in os.environ.items() if not name.startswith("ENLIST_")},
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),
            "ENLIST_BROKER_URL": self._broker_url,
            "ENLIST_DATABASE_URL": self.database_url,
            "ENLIST_DEFINITIONS": str(ROOT / "benchmarks" / "definitions"),
            "ENLIST_QUEUE": workload.QUEUE,
            **contender.environment,
        }

    def execute(self, *command: str, **variables: str) -> str:
        environment = self._environment | variables
        done = subprocess.run(
            command, env=environment, cwd=self._log.parent, capture_output=True, text=True
        )
        self.require(done.returncode == 0, f"{' '.join(command)} failed:\n{done.stderr}")
        return done.stdout

    def submit(self, count: int, rate: int = 0) -> list[float]:
        """The times that `benchmarks.produce` reports."""
        arguments = [self.contender.app, str(count), str(rate)]
        times: list[float] = json.loads(
            self.execute(sys.executable, "-m", "benchmarks.produce", *arguments)
        )
        queues = self.servers.rabbitmq.ctl("list_queues", "-p", NAME, "name", "type")
        self.require(f"{workload.QUEUE}\tquorum" in queues.splitlines(), "not a quorum queue")
        return times

    def queue(self, name: str = workload.QUEUE) -> tuple[int, int]:
        """How many messages wait, and how many consumers there are."""
        with pika.BlockingConnection(pika.URLParameters(self._broker_url)) as broker:
            try:
                found = broker.channel().queue_declare(name, passive=True).method
            except pika.exceptions.ChannelClosedByBroker:  # nobody has declared it yet
                return 0, 0
        return found.message_count, found.consumer_count

    @contextmanager
    def workers(self, count: int) -> Iterator[list[Process]]:
        """Entered once all of them consume."""
        command = self.contender.worker.format(app=self.contender.app).split()

        def all_consume() -> bool:
            self.require(not any(worker.has_ended for worker in started), "a worker ended")
            return self.queue(self.contender.roll_call)[1] >= count

        with ExitStack() as stack:
            started = []
            for _ in range(count):
                worker = Process(command, self._log, env=self._environment, cwd=self._log.parent)
                stack.callback(worker.end)
                started.append(worker)
            started[0].wait_until(all_consume)
            for parent in (psutil.Process(worker.pid) for worker in started):
                self.processes += [parent, *parent.children(recursive=True)]
            stack.callback(self.processes.clear)
            yield started
            self.require(all_consume(), "a worker stopped consuming")

    def wait_for(self, count: int) -> None:
        done, progressed = 0, time.monotonic()
        while done < count:
            time.sleep(0.25 + done / 200_000)  # counting must not take the workers' processor
            sizes = (each.memory_info().rss for each in self.processes if each.is_running())
            self.peak_memory = max([self.peak_memory, *sizes])
            [(now,)] = self._db.execute("SELECT count(*) FROM ledger")
            if now > done:
                done, progressed = now, time.monotonic()
            self.require(time.monotonic() - progressed < STALL, f"stalled at {done} of {count}")

    def commit_times(self, count: int) -> list[float]:
        """When PostgreSQL committed each job, by order id. Fails unless each took effect once."""
        [effects] = self._db.execute(EFFECTS)
        self.require(set(effects) == {count}, f"{count} jobs left these counts: {effects}")
        return self._commit_times("ledger")

    def _commit_times(self, table: str) -> list[float]:
        return [committed for (committed,) in self._db.execute(COMMIT_TIMES.format(table))]

    def rate(self, count: int, since: float = 0) -> float:
        """Orders a second, after the warm-up and after the time `since`."""
        # An order's first and last rows count half each: a follow-up job may write the last.
        times = sorted(self._commit_times("orders") + self.commit_times(count))
        times = [each for each in times[2 * workload.warm_up(count) :] if each >= since]
        if len(times) <= count / 2:
            raise TooShort(f"{self.contender.title}: most jobs ran during start-up. Raise --jobs.")
        return (len(times) / 2 - 1) / (times[-1] - times[0])

    def drain(self, count: int, workers: int) -> float:
        """The rate at which workers, once all have started, clear a backlog."""
        self.submit(count)
        return self.clear(count, workers)

    def clear(self, count: int, workers: int) -> float:
        """`drain`, for jobs that are already submitted."""
        with self.workers(workers):
            since = time.time()
            self.wait_for(count)
        return self.rate(count, since)

    def require(self, holds: bool, otherwise: str) -> None:
        if not holds:
            log = self._log.read_text(errors="replace")[-3000:]
            raise EnlistError(f"{self.contender.title}: {otherwise}\n{log}")


@contextmanager
def fresh_run(servers: Servers, contender: Contender) -> Iterator[Run]:
    servers.rabbitmq.ctl("add_vhost", NAME, "--default-queue-type", "quorum")
    servers.rabbitmq.ctl("set_permissions", "-p", NAME, "enlist", ".*", ".*", ".*")
    with psycopg.connect(servers.postgres.url, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {NAME}")
        with psycopg.connect(servers.postgres.url_for(NAME), autocommit=True) as db:
            db.execute(workload.SCHEMA)
            run = Run(servers, contender, db)
            if contender.set_up:
                run.execute(*contender.set_up.split())
            db.execute("CHECKPOINT")  # so that no run pays for the writes of the one before
            yield run
        admin.execute(f"DROP DATABASE {NAME} WITH (FORCE)")
    servers.rabbitmq.ctl("delete_vhost", NAME)
