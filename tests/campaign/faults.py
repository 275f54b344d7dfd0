"""The faults. Each returns once it has ended, and several may be under way together."""

import asyncio
import signal
from collections import defaultdict
from functools import partial


class Faults:
    """`longest` bounds the seconds of a silence or a freeze."""

    def __init__(self, stage, chance, longest):
        self.stage, self.chance, self.longest = stage, chance, longest
        self._turns = defaultdict(asyncio.Lock)  # one fault at a time for each server
        home, other = stage.proxies[:2]
        broker = "leader killed" if len(stage.brokers) > 1 else "RabbitMQ crashed"
        self.traps = {
            "cut after COMMIT": (12, partial(self.trap, home, b"commit; COMMIT;", True, False)),
            "silence after COMMIT": (4, partial(self.trap, home, b"commit; COMMIT;", True, True)),
            "cut after PREPARE": (6, partial(self.trap, other, b"PREPARE TRANS", True, False)),
            "COMMIT PREPARED lost": (6, partial(self.trap, other, b"COMMIT PREP", False, False)),
        }
        self.kinds = {
            "SIGKILL": (16, partial(self.end_worker, signal.SIGKILL)),
            "SIGTERM": (8, partial(self.end_worker, signal.SIGTERM)),
            "SIGSTOP": (8, self.freeze_worker),
            "home crashed": (4, partial(self.crash, stage.home)),
            "other database crashed": (4, partial(self.crash, stage.other)),
            broker: (2 if len(stage.brokers) == 1 else 20, self.crash_broker),
            "memory alarm": (2, self.alarm),
            "connections cut": (20, self.cut),
            "connections silenced": (8, self.silence),
            **self.traps,
        }

    def deal(self, count, only=None):
        """Every kind once, if there is room, and the rest by weight."""
        names = list(only or self.kinds)
        weights = [self.kinds[name][0] for name in names]
        deck = names[:count] + self.chance.choices(names, weights, k=max(0, count - len(names)))
        return self.chance.sample(deck, count)

    async def inflict(self, name):
        """False if it found nothing to hit."""
        return await self.kinds[name][1]() is not False

    async def _last(self):
        """Mostly short; one in ten is long enough for heartbeats and the watchdog to act."""
        longest = self.longest if self.chance.random() < 0.1 else min(4, self.longest)
        await asyncio.sleep(self.chance.uniform(longest / 3, longest))

    async def end_worker(self, number):
        post = self.chance.choice(self.stage.victims)
        async with post.in_use:
            await post.end(number)

    async def freeze_worker(self):
        post = self.chance.choice([self.stage.survivor, *self.stage.victims])
        async with post.in_use:
            await post.is_ready.wait()
            post.process.send_signal(signal.SIGSTOP)
            await self._last()
            post.process.send_signal(signal.SIGCONT)

    async def crash(self, server):
        async with self._turns[server]:
            await asyncio.to_thread(server.crash)
            await asyncio.sleep(self.chance.uniform(0, 1))
            await asyncio.to_thread(server.start)

    async def crash_broker(self):
        async with self._turns["broker"]:
            leader = self.stage.brokers[0]
            if len(self.stage.brokers) > 1:
                listed = await asyncio.to_thread(leader.ctl, "list_queues", "name", "leader")
                node = dict(line.split("\t") for line in listed.splitlines())[self.stage.queue]
                leader = next(broker for broker in self.stage.brokers if broker.node == node)
            await self.crash(leader)

    async def alarm(self):
        async with self._turns["broker"]:
            ctl = partial(asyncio.to_thread, self.chance.choice(self.stage.brokers).ctl)
            await ctl("set_vm_memory_high_watermark", "0.0001")
            await asyncio.sleep(self.chance.uniform(0, min(3, self.longest)))
            await ctl("set_vm_memory_high_watermark", "0.6")

    def _busiest(self, most):
        proxy = self.chance.choice([p for p in self.stage.proxies if p.links] or self.stage.proxies)
        return sorted(proxy.links, key=lambda link: -link.used_at)[: self.chance.randint(1, most)]

    async def cut(self):
        for link in (links := self._busiest(20)):
            link.cut()
        return bool(links)

    async def silence(self):
        for link in (links := self._busiest(3)):
            link.is_silent = True
        await self._last()
        for link in links:
            link.cut()
        return bool(links)

    async def trap(self, proxy, text, lets_pass, stays_silent):
        sprung = proxy.trap(text, lets_pass)
        drained = asyncio.ensure_future(self.stage.is_drained.wait())
        await asyncio.wait([sprung, drained], return_when=asyncio.FIRST_COMPLETED)
        drained.cancel()
        if sprung.cancel():
            return False
        if stays_silent:
            await self._last()
        sprung.result().cut()
        return True
