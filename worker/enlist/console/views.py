"""What every page shares: the console's state, and rendering."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

import jinja2
from aiohttp import web

from enlist.client.wording import counted, readable_json
from enlist.console.guard import Guard
from enlist.redaction import printable
from enlist.settings import Settings
from enlist.store.sessions import Databases

if TYPE_CHECKING:
    from enlist.console.actions import Run

SHOWN_CHARACTERS = 200_000


@dataclass
class Console:
    settings: Settings
    databases: Databases
    guard: Guard
    runs: "dict[str, Run]" = field(default_factory=dict)


CONSOLE = web.AppKey("console", Console)


def link(path: str, *bases: dict[str, Any], **query: Any) -> str:
    """Users' text goes in the query: in a path, a browser would resolve an id such as ".."."""
    merged = {name: value for part in (*bases, query) for name, value in part.items()}
    text = urlencode({name: value for name, value in merged.items() if value})
    return f"{path}?{text}" if text else path


def _moment(value: datetime | str) -> datetime:
    return (datetime.fromisoformat(value) if isinstance(value, str) else value).astimezone(UTC)


def _ago(moment: datetime) -> str:
    span = (datetime.now(UTC) - moment).total_seconds()
    units = (86400, "d"), (3600, "h"), (60, "min"), (1, "s")
    size, unit = next((unit for unit in units if abs(span) >= 2 * unit[0]), units[-1])
    text = f"{int(abs(span) / size)} {unit}"
    return f"in {text}" if span <= -1 else f"{text} ago"


def _clipped(text: str) -> str:
    rest = len(text) - SHOWN_CHARACTERS
    return f"{text[:SHOWN_CHARACTERS]}\n… and {rest:,} more characters" if rest > 0 else text


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("enlist.console"),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    # Escaping stops markup; this stops the controls that hide or reorder text.
    finalize=lambda value: printable(value) if type(value) is str else value,
)
_templates.globals["link"] = link
_templates.filters.update(
    moment=_moment,
    ago=_ago,
    clipped=_clipped,
    readable=readable_json,
    number=lambda count: "\N{EN DASH}" if count is None else f"{count:,}",
    counted=counted,
)


def render(request: web.Request, template: str, code: int = 200, **values: Any) -> web.Response:
    console = request.app[CONSOLE]
    is_admitted = console.guard.admits(request)
    text = _templates.get_template(f"{template}.html").render(
        path=request.path,
        is_admitted=is_admitted,
        form_key=console.guard.form_key if is_admitted else None,
        running={key: run for key, run in console.runs.items() if is_admitted and run.is_running},
        **values,
    )
    return web.Response(text=text, status=code, content_type="text/html")
