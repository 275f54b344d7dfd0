"""`enlist console`."""

import signal
from typing import TYPE_CHECKING

import click

from enlist.cli.common import run_async, say, with_settings

if TYPE_CHECKING:
    from enlist.settings import Settings


@click.command()
@click.option("--http", metavar="HOST:PORT", default="127.0.0.1:8420", show_default=True)
@with_settings
def console(settings: "Settings", http: str) -> None:
    """Serve the web console.

    Any address but loopback needs a token in ENLIST_CONSOLE_TOKEN, which visitors must then give.
    """
    import asyncio

    from enlist.console.app import serving

    async def main() -> None:
        stopping = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stopping.set)
        async with serving(settings, http) as url:
            say(f"The console is ready at {url}")
            await stopping.wait()

    run_async(main())
