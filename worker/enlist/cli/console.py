"""`enlist console`."""

import signal

import anyio
import click

from enlist.cli.options import console_option, with_settings
from enlist.cli.output import say
from enlist.settings import Settings


@click.command()
@console_option
@with_settings
async def console(settings: Settings, http: str) -> None:
    """Serve the web console.

    Any address but loopback needs a token in ENLIST_CONSOLE_TOKEN, which visitors must then give.
    """
    from enlist.console.app import serving

    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with serving(settings, http) as url:
            say(f"The console is ready at {url}")
            await anext(signals)
