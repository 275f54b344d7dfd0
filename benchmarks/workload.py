"""The order job: its tables, its three statements and its input."""

import random
from typing import Any

Row = dict[str, Any]

QUEUE = "orders"
SKUS = 10_000
ON_HAND = 1_000_000

SCHEMA = f"""
    CREATE TABLE orders (order_id bigint PRIMARY KEY, sku int NOT NULL, amount numeric NOT NULL);
    CREATE TABLE stock (sku int PRIMARY KEY, on_hand int NOT NULL);
    CREATE TABLE ledger (order_id bigint NOT NULL, amount numeric NOT NULL);
    INSERT INTO stock SELECT generate_series(1, {SKUS}), {ON_HAND};
    ANALYZE stock;
"""

INSERT_ORDER = "INSERT INTO orders VALUES ($1, $2, $3)"
TAKE_STOCK = "UPDATE stock SET on_hand = on_hand - 1 WHERE sku = $1"
INSERT_LEDGER = "INSERT INTO ledger VALUES ($1, $2)"


def orders(count: int) -> list[Row]:
    skus = random.Random(0).choices(range(1, SKUS + 1), k=count)
    return [{"order_id": n, "sku": sku, "amount": "19.90"} for n, sku in enumerate(skus)]


def warm_up(count: int) -> int:
    """How many of the first jobs no figure counts: they open connections and fill caches."""
    return count // 10
