"""`enlist worker` and `enlist migrate`."""

import asyncio
import gc
import signal
import sys
from contextlib import AsyncExitStack, suppress

import click
import uvloop

from enlist.cli.options import json_option, with_settings
from enlist.cli.output import print_json, say
from enlist.errors import PackageError
from enlist.runtime import logs
from enlist.settings import Settings

STRAGGLER_SECONDS = 2
COLLECT_SECONDS = 15


def _collect_garbage() -> None:
    """Broken connections leave few objects with large buffers, which set off no collection."""
    gc.collect()
    asyncio.get_running_loop().call_later(COLLECT_SECONDS, _collect_garbage)


@click.command()
@click.option("--queue", "queues", multiple=True, help="Consume only this queue. Repeatable.")
@click.option("--concurrency", metavar="N", help="Jobs at once.  [default: 16]")
@click.option("--burst", is_flag=True, help="Exit once nothing is queued, running or due.")
@click.option("--grace", metavar="TIME", help="For running jobs after SIGTERM.  [default: 25s]")
@click.option("--http", metavar="HOST:PORT", help="Serve /live, /ready and /metrics.")
@click.option("--json", "log_format", flag_value="json", default=None, help="Log JSON lines.")
@with_settings
def worker(settings: Settings, queues: tuple[str, ...], burst: bool, http: str | None) -> None:
    """Run jobs until SIGTERM or Ctrl-C."""
    # Until the worker runs, there is nothing to finish.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    from enlist.runtime.worker import Worker
    from enlist.tasks import load_packages

    logs.configure(settings.log_format == "json")
    catalog = load_packages(settings)

    async def main() -> None:
        running = Worker(settings, catalog, queues)
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, running.stop)
        async with AsyncExitStack() as stack:
            if http:
                from enlist.runtime.health import serving

                await stack.enter_async_context(serving(running, http))
            # The collector need not walk the modules again and again, nor stop every few jobs.
            gc.freeze()
            gc.set_threshold(10_000)
            _collect_garbage()
            await running.run(burst)

    runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)
    try:
        runner.run(main())
    finally:
        # Closing waits for every task, and one that a job has left may ignore its cancellation.
        runner.get_loop().call_later(STRAGGLER_SECONDS, runner.get_loop().stop)
        with suppress(RuntimeError):
            runner.close()


@click.command()
@json_option
@with_settings
def migrate(settings: Settings, as_json: bool) -> None:
    """Create or upgrade the schema, and declare the queues."""
    from enlist.model.catalog import Catalog
    from enlist.runtime import setup
    from enlist.tasks import load_packages

    has_packages = settings.broker_url and settings.definitions.is_dir()
    catalog = Catalog()
    # A package's mistake is no reason to leave the schema out; the worker will report it, and
    # declares its queues itself.
    with suppress(PackageError):
        catalog = load_packages(settings) if has_packages else catalog
    applied, queues = uvloop.run(setup.migrate(settings, catalog))
    if as_json:
        return print_json({"applied": applied, "queues": queues})
    say(f"Applied {', '.join(applied)}." if applied else "The schema is up to date.")
    unset = "No broker is set, so no queue was declared."
    return say(f"Declared {', '.join(queues)}." if queues else unset)
