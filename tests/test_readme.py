import shutil
import subprocess
import sys

import anyio

from tests.manual import blocks
from tests.project import REPOSITORY


async def test_the_readmes_package_is_the_shops_and_its_example_runs(project):
    (_, package), (_, example) = blocks("../README.md")
    shop = REPOSITORY / "definitions" / "shop"
    assert package == (shop / "place_order.yaml").read_text()

    shutil.copytree(shop, project.definitions, dirs_exist_ok=True)
    assert not (await project.run("open_shop")).attempt.failure
    await project.worker()
    command = [sys.executable, "-c", example]
    done = await anyio.run_process(command, env=project.env, stderr=subprocess.STDOUT, check=False)
    on_hand = await project.db.fetchval("SELECT on_hand FROM stock WHERE sku = 7")
    assert done.stdout.decode() == f"{{'on_hand': {on_hand}}}\n"
    assert await project.column("SELECT order_id FROM orders") == [1042]
