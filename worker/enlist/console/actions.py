"""The console's POSTs: replay, discard and restore."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Mapping
from dataclasses import replace
from typing import Any

from aiohttp import web

from enlist.client import letters
from enlist.client.parameters import edit_as_json
from enlist.client.replay import Options, Report, replay
from enlist.console.letters import (
    editable_text,
    filters_of,
    find_letter,
    letter_page,
    read_field,
    read_selection,
)
from enlist.console.views import CONSOLE, Console, link, render
from enlist.errors import EnlistError, InputError
from enlist.redaction import presentable
from enlist.settings import Settings
from enlist.store.letter_search import Letter, Selection

log = logging.getLogger("enlist")
routes = web.RouteTableDef()

KEPT_RUNS = 50


class Run:
    """A replay in the background, since a slow one may take hours."""

    def __init__(self, reports: AsyncIterator[Report], options: Options, back: str) -> None:
        self.back, self.report = back, Report(options.dry_run)
        self.job_id: str | None = None  # to follow, if it replayed one
        self.form: list[tuple[str, Any]] = []  # posted again, it replays what this one has not
        self.error, self.is_stopped = "", False
        self.task = asyncio.create_task(self._follow(reports))

    @property
    def is_running(self) -> bool:
        return not self.task.done()

    async def _follow(self, reports: AsyncIterator[Report]) -> None:
        try:
            async for self.report in reports:
                if self.is_stopped:
                    return
        except Exception as error:
            self.error = presentable(str(error))
            log.error("A replay failed: %s", error, exc_info=not isinstance(error, EnlistError))


def _read_options(form: Mapping[str, Any]) -> Options:
    return Options(
        new_id="new_id" in form,
        resume=form.get("checkpoints") == "resume",
        from_start=form.get("checkpoints") == "from_start",
        limit=read_field(form, "limit", int),
        rate=read_field(form, "rate", float),
        dry_run="dry_run" in form,
    )


async def _start(console: Console, selection: Selection, options: Options, back: str) -> str:
    ended = [key for key, run in console.runs.items() if not run.is_running]
    for key in ended[:-KEPT_RUNS]:
        del console.runs[key]
    key = secrets.token_hex(8)
    run = console.runs[key] = Run(replay(console.databases.home, selection, options), options, back)
    await asyncio.wait([run.task], timeout=0.5)  # most are done by then, and need no progress bar
    return key


async def _chosen(request: web.Request) -> tuple[Mapping[str, Any], Selection]:
    """The ticked letters, or else all that the page's filters matched when it was drawn."""
    form = await request.post()
    ticked = [read_field({"letter": n}, "letter", int) for n in form.getall("letter", [])]
    return form, replace(read_selection(form), letters=ticked)


@routes.post("/dead/replay")
async def replay_many(request: web.Request) -> web.Response:
    form, selection = await _chosen(request)
    back = link("/dead/letters", filters_of(form))
    console = request.app[CONSOLE]
    key = await _start(console, selection, _read_options(form), back)
    console.runs[key].form = [field for field in form.items() if field[0] != "dry_run"]
    raise web.HTTPSeeOther(f"/dead/replays/{key}")


def _with_edit(options: Options, letter: Letter, text: str, settings: Settings) -> Options:
    if text == editable_text(letter):
        return options
    if not letters.job_of(letter):
        return replace(options, body=text.encode())
    return replace(options, edit=edit_as_json(settings, text))


@routes.post(r"/dead/{number:\d{1,18}}")
async def replay_one(request: web.Request) -> web.Response:
    console, form, letter = request.app[CONSOLE], await request.post(), await find_letter(request)
    options, typed = _read_options(form), {}
    if "text" in form:
        typed["text"] = str(form["text"]).replace("\r\n", "\n")
        options = _with_edit(options, letter, typed["text"], console.settings)
    key = await _start(console, Selection(letters=[letter.id]), options, request.path)
    run = console.runs[key]
    await run.task
    if refusal := run.error or next(iter(run.report.refusals), None):
        return await letter_page(request, 400, refusal=refusal, form=form, **typed)
    if options.dry_run and run.report.replayed:  # stay here, so that the edit is not lost
        return await letter_page(request, 200, preview=run.report, form=form, **typed)
    run.job_id = None if options.new_id else letter.job_id
    raise web.HTTPSeeOther(f"/dead/replays/{key}")


@routes.get("/dead/replays/{key}")
@routes.post("/dead/replays/{key}")
async def progress(request: web.Request) -> web.Response:
    """A POST stops the replay."""
    if not (run := request.app[CONSOLE].runs.get(request.match_info["key"])):
        raise web.HTTPNotFound(text="The console has forgotten this replay.")
    if request.method == "POST":
        run.is_stopped = run.is_stopped or run.is_running
        await asyncio.wait([run.task], timeout=1)
        raise web.HTTPSeeOther(request.path)
    return render(request, "replay", run=run)


@routes.post("/dead/discard")
async def discard(request: web.Request) -> web.Response:
    form, selection = await _chosen(request)
    if form.get("limit"):
        raise InputError("Discarding takes no limit. To discard only some letters, tick them.")
    count, at = await letters.discard(request.app[CONSOLE].databases.home, selection)
    raise web.HTTPSeeOther(link("/dead", discarded=str(count), at=at.isoformat()))


@routes.post("/dead/restore")
async def restore(request: web.Request) -> web.Response:
    _, selection = await _chosen(request)
    count = await letters.restore(request.app[CONSOLE].databases.home, selection)
    raise web.HTTPSeeOther(link("/dead", restored=str(count)))
