from decimal import Decimal

import enlist

TAX_RATE = Decimal("0.07")


@enlist.package(description="Split an order's amount into net and tax.")
async def write_invoice(ctx: enlist.Context, order_id: int, amount: Decimal) -> None:
    net = round(amount / (1 + TAX_RATE), 2)
    await ctx.db.execute("INSERT INTO invoices VALUES ($1, $2, $3)", order_id, net, amount - net)
