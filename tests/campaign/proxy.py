"""A TCP proxy on loopback whose connections can be cut or silenced."""

import asyncio
import time
from urllib.parse import urlsplit

LOOPBACK = "127.0.0.1"


class _End(asyncio.Protocol):
    def __init__(self, link, is_client):
        self.link, self.is_client, self.transport = link, is_client, None

    def connection_made(self, transport):
        self.transport = transport
        if self.is_client:
            self.link.dialling = asyncio.ensure_future(self.link.dial())

    def data_received(self, data):
        self.link.carry(data, self.is_client)

    def connection_lost(self, error):
        # In a silence, neither side hears that the other has gone.
        if not self.link.is_silent:
            self.link.cut()


class Link:
    def __init__(self, proxy):
        self.proxy, self.is_silent, self.used_at = proxy, False, 0
        self.client, self.server = _End(self, True), _End(self, False)
        self._early = b""  # what the client says before the server has answered

    async def dial(self):
        loop = asyncio.get_running_loop()
        self.proxy.calls += 1
        try:
            await loop.create_connection(lambda: self.server, LOOPBACK, self.proxy.target)
        except OSError:
            return self.cut()
        if self.client.transport.is_closing():
            return self.cut()
        self.proxy.links.add(self)
        return self.server.transport.write(self._early)

    def carry(self, data, is_from_client):
        if is_from_client and self not in self.proxy.links:
            self._early += data
            return
        target = (self.server if is_from_client else self.client).transport
        if self.is_silent or target.is_closing():
            return
        self.used_at = time.monotonic()
        for trap in self.proxy.traps if is_from_client else ():
            text, lets_pass, sprung = trap
            if text in data and not sprung.done():
                if lets_pass:
                    target.write(data)
                self.is_silent = True
                sprung.set_result(self)
                return
        target.write(data)

    def cut(self):
        self.proxy.links.discard(self)
        for end in (self.client, self.server):
            if end.transport:
                end.transport.close()


class Proxy:
    """`url` leads to the same server as the URL given, once `async with` has begun."""

    def __init__(self, url):
        self._url, self.target = url, urlsplit(url).port
        self.links, self.traps, self.calls = set(), [], 0

    async def __aenter__(self):
        loop = asyncio.get_running_loop()
        self._server = await loop.create_server(lambda: Link(self).client, LOOPBACK, 0)
        port = self._server.sockets[0].getsockname()[1]
        self.url = self._url.replace(f"{LOOPBACK}:{self.target}", f"{LOOPBACK}:{port}")
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.cut()

    def cut(self):
        for link in list(self.links):
            link.cut()

    def trap(self, text, lets_pass=True):
        """A future of the next link whose client sends `text`. That link is silent from then on."""
        trap = text, lets_pass, asyncio.get_running_loop().create_future()
        self.traps.append(trap)
        trap[2].add_done_callback(lambda _: self.traps.remove(trap))
        return trap[2]
