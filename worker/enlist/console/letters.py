"""The pages that show dead letters."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import Any

from aiohttp import web

from enlist.client import letters
from enlist.client.wording import readable_json
from enlist.console.views import CONSOLE, SHOWN_CHARACTERS, render
from enlist.errors import InputError
from enlist.redaction import printable
from enlist.store import letter_search
from enlist.store.letter_search import Letter, Selection
from enlist.values import brief, to_json

routes = web.RouteTableDef()

PAGE = 50
GROUPS = 200
FILTERS = ("state", "group", "package", "reason", "since", "search")


def read_field(given: Mapping[str, Any], name: str, read: Callable[[str], Any]) -> Any:
    """None if the field is empty."""
    try:
        return read(str(given[name])) if given.get(name) else None
    except ValueError:
        raise InputError(f'"{name}" cannot be {brief(str(given[name]))}.') from None


def read_selection(given: Mapping[str, Any]) -> Selection:
    return Selection(
        str(given.get("state") or "open"),
        **{name: read_field(given, name, str) for name in ("group", "package", "reason", "search")},
        since=read_field(given, "since", letters.read_since),
        until=read_field(given, "until", int),
        closed_at=read_field(given, "closed_at", datetime.fromisoformat),
    )


def filters_of(given: Mapping[str, Any]) -> dict[str, str]:
    return {name: str(given[name]) for name in FILTERS if given.get(name)}


@routes.get("/dead")
async def groups(request: web.Request) -> web.Response:
    query = request.query
    async with request.app[CONSOLE].databases.home.session() as db:
        found = await letter_search.groups(db, read_selection(query), GROUPS)
    moved = {name: read_field(query, name, int) for name in ("discarded", "restored")}
    return render(
        request, "groups", groups=found, filters=filters_of(query), at=query.get("at"), **moved
    )


@routes.get("/dead/letters")
async def listing(request: web.Request) -> web.Response:
    selection = read_selection(request.query)
    page = replace(selection, until=read_field(request.query, "from", int))
    async with request.app[CONSOLE].databases.home.session() as db:
        found = await letter_search.groups(db, selection, 1)
        rows = await letter_search.latest(db, page, PAGE + 1)
    return render(
        request,
        "letters",
        group=found[0] if found else None,
        letters=rows[:PAGE],
        older=rows[PAGE]["letter"] if len(rows) > PAGE else None,
        is_first=not page.until,
        filters=filters_of(request.query),
    )


@routes.get("/dead/export")
async def export(request: web.Request) -> web.StreamResponse:
    selection = read_selection(request.query)
    answer = web.StreamResponse(headers=_attachment("dead-letters.jsonl"))
    await answer.prepare(request)
    with suppress(ConnectionResetError):  # the download was cancelled
        async for letter in letters.stream(request.app[CONSOLE].databases.home, selection):
            await answer.write(to_json(letters.exported(letter)) + b"\n")
    return answer


def _attachment(name: str) -> dict[str, str]:
    return {
        "Content-Type": "application/octet-stream",
        "Content-Disposition": f'attachment; filename="{name}"',
    }


async def find_letter(request: web.Request) -> Letter:
    number = int(request.match_info["number"])
    async with request.app[CONSOLE].databases.home.session() as db:
        for letter in await letter_search.batch(db, Selection(None, letters=[number]), 1):
            return letter
    raise web.HTTPNotFound(text=f"There is no dead letter {number}.")


def editable_text(letter: Letter) -> str:
    """A job's parameters, or any other message's body, as a browser's form will send it back."""
    if job := letters.job_of(letter):
        return readable_json(job.parameters)
    return printable(letter.body.decode(errors="backslashreplace").replace("\r\n", "\n"))


async def letter_page(request: web.Request, code: int = 200, **posted: Any) -> web.Response:
    letter = await find_letter(request)
    found = await letters.describe(request.app[CONSOLE].databases.home, letter)
    text = editable_text(letter)
    is_editable = letter.state == "open" and len(text) <= SHOWN_CHARACTERS
    values = {"letter": found, "text": text, "is_editable": is_editable, "form": {}}
    return render(request, "letter", code, **values | posted)


routes.get(r"/dead/{number:\d{1,18}}")(letter_page)


@routes.get(r"/dead/{number:\d{1,18}}/body")
async def body(request: web.Request) -> web.Response:
    letter = await find_letter(request)
    return web.Response(body=letter.body, headers=_attachment(f"letter-{letter.id}.bin"))
