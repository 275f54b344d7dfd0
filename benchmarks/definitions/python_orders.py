import asyncio
from decimal import Decimal

import enlist
from benchmarks.workload import INSERT_LEDGER, INSERT_ORDER, TAKE_STOCK


async def place(ctx: enlist.Context, order_id: int, sku: int, amount: Decimal) -> None:
    await ctx.db.execute(INSERT_ORDER, order_id, sku, amount)
    await ctx.db.execute(TAKE_STOCK, sku)
    await ctx.db.execute(INSERT_LEDGER, order_id, amount)


@enlist.package(isolation="read_committed")
async def order_python(ctx: enlist.Context, order_id: int, sku: int, amount: Decimal) -> None:
    await place(ctx, order_id, sku, amount)


@enlist.package(isolation="read_committed")
async def order_waiting(ctx: enlist.Context, order_id: int, sku: int, amount: Decimal) -> None:
    await asyncio.sleep(0.05)  # as for an answer from another service
    await place(ctx, order_id, sku, amount)


@enlist.package(isolation="read_committed")
def order_blocking(ctx: enlist.Context, order_id: int, sku: int, amount: Decimal) -> None:
    ctx.db.execute(INSERT_ORDER, order_id, sku, amount)
    ctx.db.execute(TAKE_STOCK, sku)
    ctx.db.execute(INSERT_LEDGER, order_id, amount)
