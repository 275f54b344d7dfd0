"""The console over plain HTTP: who may use it, and what it does with bad input."""

import re

import aiohttp
import pytest

from enlist.console.app import serving
from enlist.errors import InputError
from enlist.settings import Settings
from tests.morgue import morgue  # noqa: F401

# ruff: noqa: F811

TOKEN = "a-token-that-is-long-enough"


@pytest.fixture
async def http():
    async with aiohttp.ClientSession(cookie_jar=aiohttp.CookieJar(unsafe=True)) as session:

        async def ask(url, form=None, **options):
            async with session.request("POST" if form else "GET", url, data=form, **options) as r:
                return r.status, await r.text()

        yield ask


@pytest.mark.parametrize(
    ("address", "token"), [("0.0.0.0:0", ""), ("[::]:0", ""), ("127.0.0.1:0", "short")]
)
async def test_any_address_but_loopback_needs_a_good_token(monkeypatch, address, token):
    monkeypatch.setenv("ENLIST_CONSOLE_TOKEN", token)
    with pytest.raises(InputError, match="Set ENLIST_CONSOLE_TOKEN"):
        async with serving(Settings(), address):
            pass


async def test_the_command_serves_until_it_is_stopped(project, http):
    console = await project.start("console", "--http", ":0")
    await console.logs("is ready")
    url = re.search(r"http://127\.0\.0\.1:\d+", console.log)[0]
    code, page = await http(url)
    assert code == 200 and project.queue in page
    assert await console.stop() == 0


async def test_with_a_token_nothing_is_shown_or_done_before_signing_in(morgue, http, monkeypatch):
    await morgue.pay(1)
    monkeypatch.setenv("ENLIST_CONSOLE_TOKEN", TOKEN)
    async with serving(morgue.project.settings, ":0") as url:
        assert await http(f"{url}/live") == (200, "live\n")
        for path in ("/", "/dead/1", "/dead/1/body", "/dead/export", "/static/%2e%2e/dead/1"):
            code, page = await http(url + path)
            assert code == 401 and "division" not in page and 'name="key"' not in page
        assert (await http(f"{url}/dead/discard", {"letter": 1}))[0] == 401
        assert (await http(f"{url}/login", {"token": "wröng"}))[0] == 401
        code, page = await http(f"{url}/login", {"token": TOKEN, "then": "/dead/1"})
        assert code == 200 and "division by zero" in page and TOKEN not in page
    assert await morgue.states() == ["open"]


async def test_forged_posts_and_foreign_hosts_are_refused(morgue, http, monkeypatch):
    await morgue.pay(1)
    monkeypatch.setenv("ENLIST_CONSOLE_HOSTS", "jobs.test")
    async with serving(morgue.project.settings, ":0") as url:
        for path in ("/dead/discard", "/dead/replay", "/dead/restore", "/dead/1"):
            for form in ({"letter": 1}, {"letter": 1, "key": "guess"}):
                assert (await http(url + path, form))[0] == 403
        assert (await http(f"{url}/dead/discard"))[0] == 405
        hosts = {
            "other.test": 403,
            "localhost.other.test": 403,
            "localhost:1": 200,
            "jobs.test": 200,
        }
        for host, code in hosts.items():
            assert (await http(f"{url}/dead", headers={"Host": host}))[0] == code, host
    assert await morgue.states() == ["open"]


async def test_bad_input_gets_a_page_that_says_why(morgue, http):
    morgue.project.write("broken", "taks: []")
    async with serving(morgue.project.settings, ":0") as url:
        for path, code, why in [
            ("/dead/7", 404, "no dead letter 7"),
            ("/job?id=nobody", 404, "Nothing is known"),
            ("/dead?since=soon", 400, "such as 2h"),
            ("/dead/letters?from=x", 400, "cannot be"),
            ("/dead?search=%00", 400, "0x00"),
            ("/?span=year", 400, "hour, day, week"),
            ("/packages", 200, "broken.yaml:1"),
        ]:
            answer = await http(url + path)
            assert answer[0] == code and why in answer[1], path


async def test_a_page_acts_only_on_the_letters_that_it_counted(morgue, http):
    await morgue.pay(*range(51), amount=-1)
    async with serving(morgue.project.settings, ":0") as url:
        _, page = await http(f"{url}/dead/letters")
        _, older = await http(url + re.search(r'href="([^"]+)" rel="next"', page)[1])
        assert (page.count('class="row"'), older.count('class="row"')) == (50, 1)
        assert len((await http(f"{url}/dead/export"))[1].splitlines()) == 51
        await morgue.pay(99)
        form = dict(re.findall(r'type="hidden" name="(\w+)" value="(.*?)"', page))
        assert "Discarded 51" in (await http(f"{url}/dead/discard", form))[1]
    assert await morgue.states() == ["discarded"] * 51 + ["open"]
