"""`enlist demo`: put a shop through duplicates, failures and a crash, then audit its tables."""

import signal
from collections.abc import Callable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import NamedTuple

import anyio

from enlist.client.asynchronous import AsyncClient
from enlist.errors import EnlistError
from enlist.local.process import ENLIST, Process, environment
from enlist.settings import Settings
from enlist.store import schema
from enlist.store.sessions import Databases

# A wheel has its own copy; a checkout has the original.
SHOP = Path(__file__).with_name("shop")
if not SHOP.is_dir():
    SHOP = Path(__file__).parents[3] / "definitions" / "shop"

QUEUE = "shop"
ORDERS = 200
CONCURRENCY = 4
PATIENCE = 60
SOLD_OUT, NO_SUCH_SKU = 9, 404
SKUS = dict.fromkeys(range(20, ORDERS, 40), SOLD_OUT) | {113: NO_SUCH_SKU}
REPEATED = range(5, ORDERS, 10)

BLOCKED = f"""
    SELECT count(*) = {2 * CONCURRENCY} FROM pg_locks
    WHERE relation = 'stock'::regclass AND NOT granted
"""
FAILED = f"SELECT count(DISTINCT job_id) >= {len(SKUS) - 1} FROM enlist.attempts"
FINISHED = f"""
    SELECT (SELECT count(DISTINCT order_id) FROM invoices)
         + (SELECT count(*) FROM enlist.dead_letters) >= {ORDERS}
"""
AUDIT = f"""
    SELECT count(*), count(*) FILTER (WHERE orders = 1 AND invoices = 1 AND NOT dead),
           count(*) FILTER (WHERE orders > 1 OR invoices > 1),
           count(*) FILTER (WHERE (orders = 0 OR invoices = 0) AND NOT dead),
           count(*) FILTER (WHERE orders = 0 AND invoices = 0 AND dead)
    FROM generate_series(1, {ORDERS}) AS n, LATERAL (SELECT
        (SELECT count(*) FROM orders WHERE order_id = n) AS orders,
        (SELECT count(*) FROM invoices WHERE order_id = n) AS invoices,
        EXISTS (SELECT FROM enlist.dead_letters WHERE job_id = 'order-' || n) AS dead) AS found
"""


class Audit(NamedTuple):
    submitted: int
    done_once: int
    repeated: int
    lost: int
    dead: int

    @property
    def passed(self) -> bool:
        return self == (ORDERS, ORDERS - 1, 0, 0, 1)


async def run_shop(database: str, broker: str, folder: Path, tell: Callable[[str], None]) -> Audit:
    log = folder / "workers.log"
    # Built from nothing, and run in `folder`, so that none of the user's own settings applies.
    variables = environment(
        folder,
        ENLIST_DATABASE_URL=database,
        ENLIST_BROKER_URL=broker,
        ENLIST_DEFINITIONS=str(SHOP),
        ENLIST_QUEUE=QUEUE,
        ENLIST_CONCURRENCY=str(CONCURRENCY),
        ENLIST_FAST_PATH="false",  # so that each job waits on a connection of its own
    )

    def enlist(*arguments: str) -> Process:
        process = Process([*ENLIST, *arguments], log, env=variables, cwd=folder)
        stack.callback(process.end)
        return process

    async def holds(query: str) -> bool:
        with anyio.move_on_after(PATIENCE):
            while not await db.fetchval(query):  # noqa: ASYNC110  # only the tables can tell
                await anyio.sleep(0.05)
            return True
        return False

    async def wait_for(query: str, what: str) -> None:
        if not await holds(query):
            raise EnlistError(f"Waited {PATIENCE} s for {what}.\n{log.read_text()[-3000:]}")

    async def submit(n: int) -> None:
        order = {"order_id": n, "sku": SKUS.get(n, n % 8 + 1), "amount": "19.90"}
        await client.submit("place_order", order, id=f"order-{n}")

    settings = Settings(broker_url=broker, database_url=database, queue=QUEUE)
    async with AsyncExitStack() as stack:
        home = (await stack.enter_async_context(Databases(settings))).home
        await schema.migrate(home)
        db = await stack.enter_async_context(home.session())
        enlist("run", "open_shop").finish()
        doomed, survivor = enlist("worker"), enlist("worker")
        client = await stack.enter_async_context(AsyncClient(settings=settings))

        # While the stock is locked, jobs stop between writing their order and committing it.
        async with home.transaction() as holder:
            await holder.execute("LOCK TABLE stock IN EXCLUSIVE MODE")
            for n in sorted([*range(1, ORDERS + 1), *REPEATED]):
                await submit(n)
            tell(f"Submitted {ORDERS} orders to two workers, {len(REPEATED)} of them twice.")
            await wait_for(BLOCKED, "both workers to be in mid-job")
            doomed.end(signal.SIGKILL)
            tell(f"Killed one worker with SIGKILL, in the middle of {CONCURRENCY} jobs.")

        await wait_for(FAILED, "the orders for a sold-out product to fail")
        tell(f"{len(SKUS) - 1} orders failed, as their product is sold out. Restocking it.")
        await client.submit("restock", {"sku": SOLD_OUT})
        await holds(FINISHED)  # if they never do, the audit tells
        survivor.end(signal.SIGTERM)
        enlist("worker", "--burst").finish()  # a copy that is still queued gets its chance too
        for job_id, error in await db.fetch("SELECT job_id, error FROM enlist.dead_letters"):
            tell(f"{job_id} became a dead letter: {error}")
        return Audit(*await db.fetchrow(AUDIT))
