"""The overview, a job's page, and the packages."""

import anyio
from aiohttp import web

from enlist.client.status import status
from enlist.console.views import CONSOLE, render
from enlist.errors import InputError
from enlist.model.outline import outline
from enlist.redaction import presentable
from enlist.store import jobs, letter_search, overview
from enlist.store.letter_search import Selection
from enlist.tasks import load_packages
from enlist.values import duration

routes = web.RouteTableDef()

# Each span of the plot: the minutes in a bar, and the number of bars.
SPANS = {"hour": (1, 60), "day": (20, 72), "week": (120, 84)}


@routes.get("/")
async def front(request: web.Request) -> web.Response:
    console, span = request.app[CONSOLE], request.query.get("span", "hour")
    if span not in SPANS:
        raise InputError(f"The span must be one of: {', '.join(SPANS)}.")
    found = await status(console.settings, console.databases)
    async with console.databases.home.session() as db:
        bars = await overview.activity(db, *SPANS[span])
        groups = await letter_search.groups(db, Selection(), 5)
    top = max(1, *(bar["done"] + bar["failed"] for bar in bars))
    found.update(groups=groups, bars=bars, top=top, span=span, spans=SPANS)
    return render(request, "overview", **found)


@routes.get("/job")
async def job(request: web.Request) -> web.Response:
    job_id = request.query.get("id", "")
    async with request.app[CONSOLE].databases.home.session() as db:
        found = await jobs.describe(db, job_id)
        letters = await letter_search.latest(db, Selection(None, jobs=[job_id]), 50)
    code = 200 if found or letters else 404
    return render(request, "job", code, id=job_id, job=found, letters=letters)


@routes.get("/packages")
async def packages(request: web.Request) -> web.Response:
    """Read for each request, so that it shows the files as they are now."""
    settings, name = request.app[CONSOLE].settings, request.query.get("name")
    try:
        catalog = await anyio.to_thread.run_sync(load_packages, settings, [name] if name else None)
    except InputError as error:
        return render(request, "packages", mistakes=presentable(str(error)))
    if not name:
        return render(request, "packages", packages=[catalog[n].package for n in sorted(catalog)])
    package, tree = catalog[name].package, outline(catalog[name].root)
    delays = ", ".join(map(duration, package.retry.delays))
    queue = package.consume.queue if package.consume else package.queue or settings.queue
    return render(request, "package", package=package, tree=tree, delays=delays, queue=queue)
