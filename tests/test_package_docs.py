"""Every package in the reference and in the guide for newcomers runs."""

import re

from tests.manual import blocks

TABLES = """
    CREATE TABLE orders (id bigint, sku bigint, quantity int, amount numeric);
    CREATE TABLE stock AS SELECT 7 AS sku, 5 AS on_hand;
    CREATE TABLE shipments (id bigint CHECK (id < 1000));
    CREATE TABLE refunds (id bigint, why text);
    CREATE TABLE problems (job text, attempt int, task text, error text);
"""
# Each example starts with a comment that names its file, and perhaps parameters to try.
HEADING = re.compile(r"# definitions/(\w+)\.yaml(?:; try: (.*))?\n")


async def test_the_examples_do_what_their_pages_say(project):
    await project.db.execute(TABLES)
    given = {}
    for _, package in blocks("packages.md") + blocks("coming-from.md"):
        name, parameters = HEADING.match(package).groups("")
        project.write(name, package)
        given[name] = dict(pair.split("=") for pair in parameters.split())
    assert len(given) == 4

    async def run(name):
        return await project.run(name, given[name])

    assert (await run("place_order")).result == {"on_hand": 4}
    assert (await run("nightly")).attempt.failure
    assert (await run("ship_or_refund")).attempt.failure
    assert str((await run("close_orders")).result["total"]) == "19.90"
    assert await project.column("SELECT id FROM refunds") == [1042]
    assert [task[:4] for task in await project.column("SELECT task FROM problems")] == [
        "arch",
        "ship",
    ]
