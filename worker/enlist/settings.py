"""Settings. Flags beat the environment, which beats a running `enlist dev` and `enlist.toml`."""

import json
import os
import re
import tomllib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from enlist.errors import InputError, suggest
from enlist.job import read_queue_name
from enlist.redaction import keep_secret
from enlist.values import convert, seconds

HOME = "home"
FILE = Path("enlist.toml")
# `enlist dev` keeps {"pid": ..., "settings": {as in enlist.toml}} here while it runs.
DEV_FILE = Path(".enlist/dev.json")

_Found = dict[str, tuple[Any, str]]  # by its key, a value and where it was written

_TLS_FILES = ("cafile", "certfile", "keyfile", "sslrootcert", "sslcert", "sslkey")


def _url(value: object, *schemes: str) -> str:
    text = _text(value)
    try:
        parts = urlsplit(text)
        hosts = parts.netloc.rpartition("@")[2].split(",")
        ports = [urlsplit(f"//{host}").port for host in hosts]
    except ValueError:
        ports = []
    # An unescaped / or # in a password would make its first half the port, and so public.
    if not ports or parts.scheme not in schemes or "@" in parts.path + parts.fragment:
        raise ValueError(
            f"must be a URL such as {schemes[0]}://user@host:port/name, with any of /?#@ in "
            "its password percent-encoded"
        )
    if parts.password and parts.password not in (parts.username, parts.path[1:]):
        keep_secret(parts.password)
        keep_secret(unquote(parts.password))
    for key, file in parse_qsl(parts.query):
        if key in _TLS_FILES and parts.scheme == "amqp":
            raise ValueError(f"has {key}, but amqp:// does not use TLS. Write amqps://")
        if key in _TLS_FILES and file != "system" and not os.access(file, os.R_OK):
            raise ValueError(f"has {key}={file}, a file that cannot be read. Mend that path")
    return text


def _database_url(value: object) -> str:
    return _url(value, "postgresql", "postgres")


def broker_urls(value: object) -> list[str]:
    """A cluster's nodes are given as a list, or as URLs separated by commas."""
    urls = value if isinstance(value, list) else re.split(r",\s*(?=amqps?://)", _text(value))
    return [_url(url, "amqp", "amqps") for url in urls]


def _text(value: object) -> str:
    return str(convert("text", os.fspath(value) if isinstance(value, Path) else value)).strip()


def _concurrency(value: object) -> int:
    number: int = convert("int", value)
    if not 1 <= number <= 10_000:
        raise ValueError("must be between 1 and 10000")
    return number


def _log_format(value: object) -> str:
    if value not in ("text", "json"):
        raise ValueError('must be "text" or "json"')
    return str(value)


_READERS: dict[str, Callable[[Any], Any]] = {
    "broker_url": lambda value: ",".join(broker_urls(value)),
    "database_url": _database_url,
    "definitions": lambda value: Path(_text(value)).expanduser(),
    "queue": lambda value: read_queue_name(_text(value)),
    "concurrency": _concurrency,
    "grace": seconds,
    "keep_receipts": seconds,
    "lock_timeout": seconds,
    "submit_timeout": seconds,
    "log_format": _log_format,
    "fast_path": lambda value: convert("bool", value),
}


@dataclass(frozen=True)
class Settings:
    broker_url: str | None = field(default=None, repr=False)
    database_url: str | None = field(default=None, repr=False)
    connections: dict[str, str] = field(default_factory=dict, repr=False)
    definitions: Path = Path("definitions")
    queue: str = "enlist.jobs"
    concurrency: int = 16
    grace: float = 25
    keep_receipts: float = 7 * 86400
    lock_timeout: float = 30
    submit_timeout: float = 30
    log_format: str = "text"
    fast_path: bool = True

    @property
    def broker(self) -> str:
        return self.broker_url or _missing("RabbitMQ", "broker_url")

    @property
    def databases(self) -> dict[str, str]:
        """Every database's URL by its connection's name."""
        return {HOME: self.database_url or _missing("database", "database_url"), **self.connections}


def _missing(server: str, key: str) -> str:
    raise InputError(
        f"No {server} is set. Set ENLIST_{key.upper()}, or {key} in {FILE}, "
        "or leave `enlist dev` running in this folder."
    )


def _from_table(table: dict[str, Any], place: Callable[[str], str]) -> _Found:
    found: _Found = {}
    for key, value in table.items():
        if key == "connections" and isinstance(value, dict):
            found |= {f"connections.{name}": (url, place(name)) for name, url in value.items()}
        else:
            found[key] = value, place(key)
    return found


def _from_file() -> _Found:
    try:
        text = FILE.read_text(encoding="utf-8-sig")
        table = tomllib.loads(text)
    except FileNotFoundError:
        return {}
    except UnicodeError:
        raise InputError(f"{FILE} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f'{FILE}: {error}. Write each setting as key = "value".') from None

    def place(key: str) -> str:
        found = re.search(rf"^[ \t\[\"']*{re.escape(key)}\b", text, re.MULTILINE)
        return f"{FILE}:{text.count(chr(10), 0, found.start()) + 1 if found else 1}: {key}"

    return _from_table(table, place)


def _from_dev() -> _Found:
    try:
        state = json.loads(DEV_FILE.read_bytes())
        os.kill(state["pid"], 0)
    except (OSError, ValueError):  # no file, or one left by a process that has gone
        return {}
    return _from_table(state["settings"], lambda key: f"{DEV_FILE}: {key}")


def _from_environment() -> _Found:
    found: _Found = {}
    for name, value in os.environ.items():
        key = name.removeprefix("ENLIST_").lower().replace("connection_", "connections.", 1)
        if name.startswith("ENLIST_") and value and (key in _READERS or "." in key):
            found[key] = value, name
    return found


def _connection(name: str, url: object) -> str:
    if name in _READERS:
        raise ValueError("is taken for a connection. Move it above [connections]")
    if name == HOME or not re.fullmatch(r"[a-z][a-z0-9_]{0,62}", name):
        raise ValueError(f'needs a name of small letters, digits and _, other than "{HOME}"')
    return _database_url(url)


def load_settings(*, find_dev: bool = True, **given: Any) -> Settings:
    """`given` holds flags or arguments by their keys in `enlist.toml`; None means not given."""
    flags = _from_table({k: v for k, v in given.items() if v is not None}, lambda key: key)
    found = _from_file() | (_from_dev() if find_dev else {}) | _from_environment() | flags
    values, connections = {}, {}
    for key, (value, place) in found.items():
        try:
            if key in _READERS:
                values[key] = _READERS[key](value)
            elif (name := key.removeprefix("connections.")) != key:
                connections[name] = _connection(name, value)
            elif key == "connections":
                raise ValueError('must be a table: a line [connections], then name = "URL"')
            else:
                known = [*_READERS, "connections"]
                otherwise = f"The settings are {', '.join(_READERS)} and [connections]."
                raise InputError(f"{place} is not a setting. {suggest(key, known, otherwise)}")
        except ValueError as error:
            raise InputError(f"{place} {error}.") from None
    return Settings(connections=connections, **values)
