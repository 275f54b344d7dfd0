"""The console in headless Chromium."""

import shutil

import pytest
from playwright.async_api import async_playwright, expect

from enlist.console.app import serving
from tests.morgue import morgue  # noqa: F401
from tests.project import PATIENCE

# ruff: noqa: F811

pytestmark = pytest.mark.browser
expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="module")
async def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "Put Chromium on PATH. On Debian: apt-get install chromium"
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
async def page(browser, morgue):
    """Fails its test if a script or a policy complains, or anything comes from elsewhere."""
    async with serving(morgue.project.settings, ":0") as url:
        page, faults = await browser.new_page(base_url=url), []
        page.set_default_timeout(PATIENCE * 1000)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        page.on("request", lambda sent: sent.url.startswith(url) or faults.append(sent.url))
        yield page
        await page.close()
    assert faults == []


async def press(page, name):
    await page.get_by_role("button", name=name).click()


async def reads(page, text):
    await expect(page.locator("main")).to_contain_text(text)


async def test_an_operator_finds_a_letter_by_keyboard_edits_it_and_follows_the_job(page, morgue):
    await morgue.pay(1, 2)
    await morgue.pay(2**63 - 1, amount=-5)
    await morgue.mend()
    await page.goto("/dead")
    await reads(page, "3 letters in 2 groups")
    await page.keyboard.type("/negative")
    for keys in (["Enter"], ["j", "Enter"], ["j", "Enter"]):
        async with page.expect_navigation():
            for key in keys:
                await page.keyboard.press(key)
    editor = page.get_by_role("textbox", name="Parameters")
    text = await editor.input_value()
    assert str(2**63 - 1) in text

    await editor.fill(text.replace("-5", '"lots"'))
    await press(page, "Replay")
    await reads(page, "must be a number")
    await editor.fill((await editor.input_value()).replace('"lots"', "0.1000000000000000000010"))
    await press(page, "Preview")
    await reads(page, "It can be replayed")
    await press(page, "Replay")
    await page.get_by_role("link", name="Follow the job").click()
    await expect(page.locator("h1")).to_contain_text("waiting")
    await morgue.work()
    await expect(page.locator("h1")).to_contain_text("done")
    row = await morgue.db.fetchrow("SELECT id, amount::text FROM payments")
    assert tuple(row) == (2**63 - 1, "0.1000000000000000000010")


async def test_a_group_is_discarded_undone_restored_and_replayed_slowly(page, morgue):
    await morgue.pay(*range(5))
    await page.goto("/dead/letters")
    await page.keyboard.type("jx")
    await press(page, "Discard 1 ticked")
    await page.get_by_role("link", name="division by zero").click()
    await page.get_by_label("Replay at most").fill("2")
    await press(page, "Discard all 4")
    await reads(page, "Discarding takes no limit")
    await page.go_back()
    await page.get_by_label("Replay at most").fill("")
    await press(page, "Discard all 4")
    await press(page, "Undo")
    await reads(page, "Restored 4")
    assert await morgue.states() == ["open"] * 4 + ["discarded"]
    await page.goto("/dead/letters?state=discarded")
    await press(page, "Restore all 1")

    await page.get_by_role("link", name="division by zero").click()
    await page.get_by_label("Jobs a second").fill("0.01")
    await press(page, "Replay all 5")
    await reads(page, "Replaying: 1 of 5")
    await press(page, "Stop")
    await reads(page, "It was stopped")
    await press(page, "Replay the rest, at the same rate")
    await reads(page, "Replaying: 1 of 4")
    await press(page, "Stop")
    await page.get_by_role("link", name="Back").click()
    await press(page, "Preview")
    await reads(page, "Would replay 3 dead letters")
    await press(page, "Replay them")
    await reads(page, "Replayed 3 dead letters")
    await morgue.mend()
    await morgue.work()
    assert await morgue.paid() == list(range(5))


async def test_markup_in_a_message_is_text_and_a_broken_body_can_be_repaired(page, morgue):
    markup = "\"'></textarea></pre></title><i id=planted>x</i>"
    job = {"id": markup, "package": "pay", "parameters": {"id": 1, "amount": -1, "note": markup}}
    await morgue.project.publish(job, headers={markup: markup})
    await morgue.work()
    await morgue.project.publish(markup.encode() + b"\xff\r\n")
    await morgue.mend()
    await morgue.work()
    for path in (f"/job?id={markup}", f"/dead/letters?search={markup}", "/dead/1", "/dead/2"):
        await page.goto(path)
        await reads(page, markup)
        assert await page.locator("#planted").count() == 0

    await page.get_by_role("textbox", name="Body").fill(
        '{"id": "mended",\n"package": "pay", "parameters": {"id": 2}}'
    )
    await press(page, "Replay")
    await reads(page, "Replayed 1 dead letter")
    await morgue.work()
    assert await morgue.paid() == [2]


async def test_every_page_shows_its_facts_and_fits_a_narrow_screen_in_both_themes(page, morgue):
    await morgue.project.submit("staged", {"n": 1}, "s" * 200)
    await morgue.work()
    await morgue.db.execute(
        """TRUNCATE enlist.activity;
        INSERT INTO enlist.activity VALUES (now() - interval '5 min', 1200, 7);
        INSERT INTO enlist.decisions
        VALUES (gen_random_uuid(), 'commit', 'j', '{"far": "1.1"}', now() - interval '1 min');
        INSERT INTO enlist.workers VALUES (gen_random_uuid(), 'w:1', '{}', 16, 3, '{}')"""
    )
    await page.set_viewport_size({"width": 360, "height": 700})
    for path, facts in {
        "/": ["1,200 jobs done", "7 attempts failed", morgue.project.queue, "3 of 16", "far"],
        "/dead": ["staged › second/divide"],  # noqa: RUF001
        "/dead/letters": ["division by zero"],
        "/dead/1": ["Already committed done first", "rolled back", "SELECT 1 / divisor"],
        f"/job?id={'s' * 200}": ["dead", "Attempt 1"],
        "/packages": ["pay", "staged"],
        "/packages?name=staged": ["starts a transaction (serializable)"],
    }.items():
        await page.goto(path)
        for fact in facts:
            await reads(page, fact)
        assert await page.evaluate("document.documentElement.scrollWidth") <= 360, path
    await expect(page.locator(".task.starts .task b")).to_have_text(["write", "divide"])

    for scheme, colour in {"light": "rgb(245, 246, 248)", "dark": "rgb(17, 19, 24)"}.items():
        await page.emulate_media(color_scheme=scheme)
        await expect(page.locator("body")).to_have_css("background-color", colour)
