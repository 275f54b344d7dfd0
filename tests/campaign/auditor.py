"""Compares what the servers hold with what the workload must have left. It imports no Enlist."""

from collections import Counter
from contextlib import AsyncExitStack

import aiormq
import asyncpg

from tests.campaign.workload import ACCOUNTS, KINDS, OPENING_BALANCE

PREPARED = "SELECT gid FROM pg_prepared_xacts WHERE database = current_database()"
LEFTOVERS = {
    "left in the outbox": "SELECT message_id FROM enlist.outbox",
    "left undecided": "SELECT id FROM enlist.decisions",
    "left pending": "SELECT job_id FROM enlist.receipts WHERE state = 'pending'",
}


async def queued(broker_url, queues, is_exact=True):
    """The ready messages of each queue."""
    connection = await aiormq.connect(broker_url)
    try:
        channel, counts = await connection.channel(), {}
        for queue in queues:
            counts[queue] = (await channel.queue_declare(queue, passive=True)).message_count
            # A queue that is still electing its leader reports none, but answers no `get`.
            if is_exact and not counts[queue]:
                counts[queue] = int((await channel.basic_get(queue)).delivery_tag is not None)
        return counts
    finally:
        await connection.close()


def _expected(transfers):
    rows, dead = Counter(), Counter()
    balances = {place: [OPENING_BALANCE] * ACCOUNTS for place in ("home", "other")}
    for transfer in transfers:
        kind = KINDS[transfer.kind]
        rows.update((transfer.n, "home", step) for step in kind.home)
        rows.update((transfer.n, "other", step) for step in kind.other)
        if kind.home:
            balances["home"][transfer.payer] -= transfer.amount
            balances["other" if kind.other else "home"][transfer.payee] += transfer.amount
        elif kind.jobs:
            dead[f"job-{transfer.n}", "attempts_used_up"] = 1
    return rows, balances, dead


async def audit(transfers, home_url, other_url, broker_url, queues):
    """Every check by its name, with the cases that break it. No worker may be running."""
    rows, balances, dead = _expected(transfers)
    found, wrong_balances, money, prepared = Counter(), [], 0, []
    async with AsyncExitStack() as stack:
        for place, url in (("other", other_url), ("home", home_url)):
            db = await asyncpg.connect(url)
            stack.push_async_callback(db.close)
            found.update((n, place, step) for n, step in await db.fetch("TABLE ledger"))
            prepared += [gid for (gid,) in await db.fetch(PREPARED)]
            for account, balance in await db.fetch("TABLE accounts"):
                money += balance - OPENING_BALANCE
                if balance != balances[place][account]:
                    wrong_balances.append((place, account, balance - balances[place][account]))
        letters = await db.fetch("SELECT job_id, reason FROM enlist.dead_letters")
        left = {name: [row[0] for row in await db.fetch(sql)] for name, sql in LEFTOVERS.items()}
    surplus, letters = found - rows, Counter(map(tuple, letters))
    followed = [row for row in surplus if row[2] == "followed" and row not in rows]
    return {
        "effects lost": list(rows - found),
        "effects repeated": [row for row in surplus if row in rows],
        "follow-ups of rolled-back jobs": followed,
        "other effects that must not be": list(surplus.keys() - rows.keys() - set(followed)),
        "dead letters missing": list(dead - letters),
        "dead letters that must not be": list(letters - dead),
        "wrong balances": wrong_balances,
        "money made or lost": [money] if money else [],
        "left prepared": prepared,
        **left,
        "left on a queue": [item for item in (await queued(broker_url, queues)).items() if item[1]],
    }
