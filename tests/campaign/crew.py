"""Worker processes that are started again when they end, as a supervisor would."""

import asyncio
import os
import signal
import sys
import time
from statistics import median

import psutil

from enlist.local.process import LIFELINE

PATIENCE = 120
UNREACHABLE = 3  # a worker's exit code if a server is down when it starts


class Post:
    """One worker after another. `mishaps` are the ends and errors that nobody asked for."""

    def __init__(self, log, env):
        self.log, self._env = log, env
        self.process, self.mishaps = None, []
        self.is_ready, self.in_use = asyncio.Event(), asyncio.Lock()
        self._expected = None

    async def run(self, *options):
        watched, lifeline = os.pipe()  # the worker is killed when this closes, however we end
        self.process = process = await asyncio.create_subprocess_exec(
            *("/bin/sh", "-c", LIFELINE, "KILL"),
            *(sys.executable, "-m", "enlist", "worker", "--grace", "5s", *options),
            cwd=self.log.parent,
            env=self._env,
            stdin=watched,
            stderr=asyncio.subprocess.PIPE,
            start_new_session=True,
        )
        os.close(watched)
        self._expected = 0 if options else UNREACHABLE
        try:
            with self.log.open("ab", buffering=0) as log:
                async for line in process.stderr:
                    log.write(line)
                    if b"is ready" in line and not options:
                        self._expected = None
                        self.is_ready.set()
                    elif line.startswith(b"Traceback"):
                        self.mishaps.append(f"a traceback in {self.log.name}")
            self.is_ready.clear()
            if (code := await process.wait()) != self._expected:
                self.mishaps.append(f"exit code {code} in {self.log.name}")
        finally:
            os.close(lifeline)

    async def keep_filled(self):
        while True:
            await self.run()

    async def end(self, number):
        await asyncio.wait_for(self.is_ready.wait(), PATIENCE)
        self.is_ready.clear()
        process, self._expected = self.process, 0 if number == signal.SIGTERM else -number
        process.send_signal(number)
        await asyncio.wait_for(process.wait(), PATIENCE)


class Gauge:
    """The memory and connections of one process over time."""

    def __init__(self, pid):
        self._process, self._started, self.samples = psutil.Process(pid), time.monotonic(), []

    def is_alive(self):
        return self._process.is_running()

    def sample(self):
        megabytes = self._process.memory_info().rss / 2**20
        seconds = time.monotonic() - self._started
        self.samples.append((seconds, megabytes, len(self._process.net_connections())))

    def periods(self, count):
        """For each period: its end, the median memory, and the median and most connections."""
        size = max(1, -(-len(self.samples) // count))
        for start in range(0, len(self.samples), size):
            seconds, megabytes, connections = zip(*self.samples[start : start + size], strict=True)
            yield seconds[-1], median(megabytes), median(connections), max(connections)

    def growth(self):
        """The last quarter against the second, since the first is warming up."""
        if len(self.samples) < 120:
            return []
        _, before, _, after = self.periods(4)
        limits = {"MiB": (1, before[1] * 1.15), "connections": (2, before[3])}
        return [
            f"{before[i]:.0f} to {after[i]:.0f} {unit}"
            for unit, (i, limit) in limits.items()
            if after[i] > limit
        ]
