import enlist


@enlist.package(retry={"attempts": 40, "delays": ["0s", "200ms", "1s"]})
async def scripted(ctx, n: int, payer: int, payee: int, amount: int):
    """Reads a balance and writes it back, which only its isolation makes safe."""
    for account, change in ((payer, -amount), (payee, amount)):
        balance = await ctx.db.fetchval("SELECT balance FROM accounts WHERE id = $1", account)
        await ctx.db.execute(
            "UPDATE accounts SET balance = $2 WHERE id = $1", account, balance + change
        )
    await ctx.db.execute("INSERT INTO ledger VALUES ($1, 'paid')", n)
