"""Serving the console: its routes, its door, and its errors."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import asyncpg
from aiohttp import web
from aiohttp.typedefs import Handler

from enlist.console import actions, letters, pages
from enlist.console.guard import COOKIE, HEADERS, Guard, is_same
from enlist.console.views import CONSOLE, Console, render
from enlist.errors import InputError, Unreachable
from enlist.redaction import presentable
from enlist.runtime.http import listening, read_address
from enlist.settings import Settings
from enlist.store.schema import require_schema
from enlist.store.sessions import Databases

MAX_FORM_BYTES = 4 * 2**20


@web.middleware
async def _door(request: web.Request, handler: Handler) -> web.StreamResponse:
    guard = request.app[CONSOLE].guard
    if not guard.knows_host(request):
        why = "The console does not answer to this host name. Add it to ENLIST_CONSOLE_HOSTS.\n"
        return web.Response(status=403, text=why)
    if request.path in ("/live", "/login") or request.path.startswith("/static/"):
        return await handler(request)
    if not guard.admits(request):
        return render(request, "login", 401, then=request.path_qs * (request.method == "GET"))
    if request.method == "POST" and not is_same((await request.post()).get("key"), guard.form_key):
        why = "This form came from another site, or from before a restart. Reload it and try again."
        return render(request, "error", 403, title="Nothing was changed", why=why)
    try:
        return await handler(request)
    except web.HTTPNotFound as error:
        code, title, why = 404, "Not found", error.text or ""
    except (InputError, asyncpg.DataError) as error:
        code, title, why = 400, "That cannot be done", str(error)
    except Unreachable as error:
        code, title, why = 503, "A server is unreachable", str(error)
    return render(request, "error", code, title=title, why=presentable(why))


async def _login(request: web.Request) -> web.Response:
    guard, form = request.app[CONSOLE].guard, await request.post()
    then = str(form.get("then"))
    if not is_same(form.get("token"), guard.token):
        return render(request, "login", 401, then=then, is_wrong=True)
    is_own = then.startswith(("/dead", "/job", "/package")) and then.isprintable()
    answer = web.Response(status=303, headers={"Location": then if is_own else "/"})
    is_secure = request.headers.get("Origin", "").startswith("https:")  # behind a proxy
    answer.set_cookie(COOKIE, guard.session, httponly=True, samesite="Lax", secure=is_secure)
    return answer


async def _add_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(HEADERS)


@asynccontextmanager
async def serving(settings: Settings, address: str) -> AsyncIterator[str]:
    """Serve the console at HOST:PORT, and yield its URL."""
    guard = Guard.listening_on(read_address(address)[0])
    async with Databases(settings) as databases:
        await require_schema(databases.home)
        app = web.Application(middlewares=[_door], client_max_size=MAX_FORM_BYTES)
        console = app[CONSOLE] = Console(settings, databases, guard)
        app.on_response_prepare.append(_add_headers)
        app.add_routes([*pages.routes, *letters.routes, *actions.routes])
        app.router.add_post("/login", _login)
        app.router.add_static("/static", Path(__file__).with_name("static"))
        try:
            async with listening(app, address) as url:
                yield url
        finally:
            for run in console.runs.values():
                run.is_stopped = True
            if tasks := [run.task for run in console.runs.values()]:
                await asyncio.wait(tasks, timeout=5)
