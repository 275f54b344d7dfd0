"""Sets up a campaign on given servers, submits its jobs among its faults, and has it audited."""

import asyncio
import itertools
import os
import random
import shutil
import signal
import sys
import time
import uuid
from collections import Counter, defaultdict
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

import asyncpg

import enlist
from enlist.broker import topology
from enlist.broker.publisher import Publisher
from tests.campaign import auditor, workload
from tests.campaign.crew import Gauge, Post
from tests.campaign.faults import Faults
from tests.campaign.proxy import Proxy

MOST_AT_ONCE = 5
RETRY_DELAYS = (0.2, 1, 5)
UNFINISHED = " UNION ALL ".join(f"SELECT FROM ({sql}) AS t" for sql in auditor.LEFTOVERS.values())


@asynccontextmanager
async def connected(url):
    db = await asyncpg.connect(url)
    try:
        yield db
    finally:
        db.terminate()


async def insist(action, *arguments):
    """Try until it works, as a producer must."""
    deadline = time.monotonic() + 300
    while True:
        try:
            # In a task of its own, since the driver reports a closed connection by cancelling.
            attempt = asyncio.ensure_future(asyncio.wait_for(action(*arguments), 20))
            await asyncio.wait([attempt])
            if not attempt.cancelled():
                return attempt.result()
        except Exception:
            if time.monotonic() > deadline:
                raise
        finally:
            attempt.cancel()
        await asyncio.sleep(0.2)


class Stage:
    """Workers and the producer reach every server through a proxy; the auditor goes direct."""

    def __init__(self, folder, home, other, brokers, say=print):
        self.folder, self.home, self.other, self.brokers = folder, home, other, brokers
        self.say, self.queue = say, f"campaign.{uuid.uuid4().hex[:8]}"
        self.home_url = home.url_for(f"{self.queue}.home")
        self.other_url = other.url_for(f"{self.queue}.other")
        self.definitions = folder / "definitions"
        shutil.copytree(Path(__file__).with_name("definitions"), self.definitions)
        self.submitted, self.inflicted = Counter(), Counter()
        self.is_drained = asyncio.Event()
        self.gauge = None
        retries = (topology.retry_queue(self.queue, delay) for delay in RETRY_DELAYS)
        self.queues = [self.queue, topology.dead_queue(self.queue), *retries]

    async def prepare(self):
        for server, place in ((self.home, "home"), (self.other, "other")):
            async with connected(server.url) as db:
                await db.execute(f'CREATE DATABASE "{self.queue}.{place}"')
            async with connected(server.url_for(f"{self.queue}.{place}")) as db:
                await db.execute(workload.TABLES)
        env = self._env(self.home_url, self.other_url, self.brokers[0].url)
        migrating = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "enlist", "migrate", env=env, stdout=asyncio.subprocess.DEVNULL
        )
        assert await migrating.wait() == 0
        # RabbitMQ can leave a queue without a leader if it crashes in that queue's first moment.
        publisher = Publisher(self.brokers[0].url, 60)
        await asyncio.gather(*(publisher.declare(self.queue, delay) for delay in RETRY_DELAYS))
        await publisher.close()

    def _env(self, home, other, *brokers):
        return os.environ | {
            "ENLIST_DATABASE_URL": home,
            "ENLIST_CONNECTION_OTHER": other,
            "ENLIST_BROKER_URL": ",".join(brokers),
            "ENLIST_QUEUE": self.queue,
            "ENLIST_DEFINITIONS": str(self.definitions),
        }

    async def run(self, seed, jobs, faults, *, victims=2, only=None, patience=240):
        """Every check by its name, with the cases that break it."""
        async with AsyncExitStack() as stack:
            urls = self.home_url, self.other_url, *(broker.url for broker in self.brokers)
            self.proxies = [await stack.enter_async_context(Proxy(url)) for url in urls]
            env = self._env(*(proxy.url for proxy in self.proxies))
            self.client = await stack.enter_async_context(
                enlist.AsyncClient(
                    env["ENLIST_BROKER_URL"],
                    env["ENLIST_DATABASE_URL"],
                    queue=self.queue,
                    timeout=5,
                )
            )
            posts = [Post(self.folder / f"worker-{n}.log", env) for n in range(1 + victims)]
            self.survivor, *self.victims = posts
            async with asyncio.TaskGroup() as group:
                keepers = [group.create_task(post.keep_filled()) for post in posts]
                async with asyncio.timeout(patience):
                    await asyncio.gather(*(post.is_ready.wait() for post in posts))
                watching = group.create_task(self._watch())
                trouble = Faults(self, random.Random(seed), longest=min(35, 1 + jobs / 2000))
                await self._perform(seed, jobs, trouble, trouble.deal(faults, only), patience)
                watching.cancel()
                for post, keeper in zip(posts, keepers, strict=True):
                    await post.end(signal.SIGTERM)
                    keeper.cancel()
            # A second copy that a stopping worker gave back has yet to find its receipt.
            if any((await auditor.queued(urls[2], self.queues)).values()):
                with suppress(TimeoutError):
                    await asyncio.wait_for(self.survivor.run("--burst"), patience)
        findings = await auditor.audit(workload.transfers(seed, jobs), *urls[:3], self.queues)
        return findings | {
            "mishaps of workers": [mishap for post in posts for mishap in post.mishaps],
            "growth of the surviving worker": self.gauge.growth(),
        }

    async def _perform(self, seed, jobs, faults, deck, patience):
        """Faults are spread evenly over the jobs, and only so many jobs are queued ahead."""
        spacing = jobs / (len(deck) + 1)
        size = round(min(500, max(50, spacing / 2)))
        stream, dealt, sent, rows = workload.transfers(seed, jobs), 0, 0, 0
        under_way = set()
        async with asyncio.TaskGroup() as group:
            while batch := list(itertools.islice(stream, size)):
                async with asyncio.timeout(patience):
                    while await insist(self._backlog) > 4 * size:  # noqa: ASYNC110
                        await asyncio.sleep(0.2)
                sent += sum(workload.KINDS[transfer.kind].jobs for transfer in batch)
                rows += sum(len(workload.KINDS[transfer.kind].home) for transfer in batch)
                while dealt < len(deck) and sent >= (dealt + 1) * spacing:
                    if len(under_way) >= MOST_AT_ONCE:
                        await asyncio.wait(under_way, return_when=asyncio.FIRST_COMPLETED)
                    task = group.create_task(self._inflict(faults, deck[dealt]))
                    # A trap needs jobs to spring it, so the jobs must not wait for it.
                    if deck[dealt] not in faults.traps:
                        under_way.add(task)
                        task.add_done_callback(under_way.discard)
                    dealt += 1
                await self._submit(batch)
            await asyncio.gather(*under_way)
            await self._drain(rows, patience)
            self.is_drained.set()

    async def _inflict(self, faults, name):
        if await faults.inflict(name):
            self.inflicted[name] += 1

    async def _submit(self, batch):
        by_kind = defaultdict(list)
        for n, kind, payer, payee, amount in batch:
            by_kind[kind].append({"n": n, "payer": payer, "payee": payee, "amount": amount})
        sending = [insist(self._send, kind, rows) for kind, rows in by_kind.items()]
        await asyncio.gather(*sending)
        self.submitted.update(transfer.kind for transfer in batch)

    async def _send(self, kind, rows):
        package, options = workload.KINDS[kind].package, {"id": "job-{n}"}
        if kind.startswith("submitted"):
            async with connected(self.proxies[0].url) as db:
                await db.execute("BEGIN")
                await self.client.submit_many(package, rows, connection=db, **options)
                await db.execute("COMMIT" if workload.KINDS[kind].jobs else "ROLLBACK")
        else:
            delay = "1s" if kind == "delayed" else None
            rows = rows * 2 if kind == "sent twice" else rows
            await self.client.submit_many(package, rows, delay=delay, **options)

    async def _backlog(self):
        url = random.choice(self.brokers).url
        return (await auditor.queued(url, [self.queue], is_exact=False))[self.queue]

    async def _drain(self, rows, patience):
        """Wait until all is done, or nothing has moved for too long; the auditor will say which."""
        best, moved_at = 0, time.monotonic()
        async with connected(self.home_url) as db:
            while time.monotonic() - moved_at < patience:
                if (count := await db.fetchval("SELECT count(*) FROM ledger")) > best:
                    best, moved_at = count, time.monotonic()
                if count >= rows and not await db.fetch(f"{UNFINISHED} LIMIT 1"):
                    queued = await auditor.queued(self.brokers[0].url, self.queues)
                    if not any(queued.values()) and not await db.fetch(f"{UNFINISHED} LIMIT 1"):
                        return
                await asyncio.sleep(0.3)

    @property
    def jobs(self):
        return sum(workload.KINDS[kind].jobs * n for kind, n in self.submitted.items())

    async def _watch(self):
        self.gauge = Gauge(self.survivor.process.pid)
        for tick in itertools.count(1):
            await asyncio.sleep(1)
            assert not self.survivor.mishaps or self.gauge.is_alive(), self.survivor.mishaps
            self.gauge.sample()
            if tick % 15 == 0:
                seconds, megabytes, connections = self.gauge.samples[-1]
                self.say(
                    f"{seconds:5.0f} s {self.jobs:>10,} jobs {self.inflicted.total():>4} faults;"
                    f" the surviving worker has {megabytes:.0f} MiB and {connections} connections"
                )
