"""Serves a web application at the address given with `--http`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

from aiohttp import web

from enlist.errors import InputError
from enlist.values import brief


def read_address(address: str) -> tuple[str, int]:
    """HOST:PORT. With no host it is loopback; port 0 takes any free one."""
    try:
        parts = urlsplit(f"//{address if ':' in address else f':{address}'}")
        if parts.port is not None and not (parts.path or parts.username):
            return parts.hostname or "127.0.0.1", parts.port
    except ValueError:
        pass
    raise InputError(f"--http must be HOST:PORT, such as 127.0.0.1:8080, not {brief(address)}.")


async def _live(_: web.Request) -> web.Response:
    # Any answer shows that the event loop turns. A restart would not cure an outage.
    return web.Response(text="live\n")


@asynccontextmanager
async def listening(app: web.Application, address: str) -> AsyncIterator[str]:
    """Adds /live, and yields the URL."""
    app.router.add_get("/live", _live)
    host, port = read_address(address)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except (OSError, UnicodeError) as error:
            raise InputError(
                f"Cannot listen on {address}: {error}. Choose another address with --http."
            ) from None
        yield f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()
