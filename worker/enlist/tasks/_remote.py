"""Fetches a URL into a sink, one function for each protocol. The libraries load when first used."""

import importlib
from collections.abc import Mapping
from contextlib import closing, suppress
from functools import partial
from typing import Any, Protocol
from urllib.parse import SplitResult, quote, unquote

from enlist.delimited import copying
from enlist.errors import TaskError, install_extra

CHUNK = 2**20
CONNECT_SECONDS = 30
# A thread cannot be cancelled, so this is what ends one that a silent server holds.
SILENT_SECONDS = 120
SCHEMES = ("http", "https", "ftp", "sftp", "s3")

in_thread = partial(copying.in_thread, abandon=True)


class Sink(Protocol):
    total: int | None

    def write(self, chunk: bytes) -> None: ...


async def fetch(url: SplitResult, headers: Mapping[str, str], sink: Sink) -> None:
    if url.scheme in ("http", "https"):
        await _http(url, headers, sink)
    else:
        await in_thread({"ftp": _ftp, "sftp": _sftp, "s3": _s3}[url.scheme], url, sink)


async def _http(url: SplitResult, headers: Mapping[str, str], sink: Sink) -> None:
    await in_thread(importlib.import_module, "aiohttp")  # too slow for the event loop
    import aiohttp
    from yarl import URL

    # As written, since a signature may cover the exact spelling.
    wanted = URL(quote(url.geturl(), safe="%/:?#[]@!$&'()*+,;="), encoded=True)

    async def add_headers(request: aiohttp.ClientRequest, send: Any) -> Any:
        # They may hold keys, which a redirect must not carry to another server.
        there = request.url
        if (there.scheme, there.host, there.port) == (wanted.scheme, wanted.host, wanted.port):
            request.headers.update(headers)
        return await send(request)

    client = aiohttp.ClientSession(
        headers={"Accept-Encoding": "identity"},
        auto_decompress=False,
        middlewares=[add_headers],
        requote_redirect_url=False,
        read_bufsize=CHUNK,
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),
        trust_env=True,
    )
    try:
        async with client, client.get(wanted) as response:
            if response.status != 200:
                raise TaskError(f"the server answered {response.status} {response.reason}")
            sink.total = response.content_length
            async for chunk in response.content.iter_chunked(CHUNK):
                await in_thread(sink.write, chunk)
    except aiohttp.ClientPayloadError:
        raise TaskError("the server stopped before the end of the file") from None
    except aiohttp.TooManyRedirects:
        raise TaskError("the server redirects again and again") from None


def _library(name: str, extra: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise TaskError(f"{name} is missing. {install_extra(extra)}") from None


def _login(url: SplitResult) -> tuple[str, str]:
    return unquote(url.username or ""), unquote(url.password or "")


def _ftp(url: SplitResult, sink: Sink) -> None:
    import ftplib

    path = unquote(url.path[1:])
    with closing(ftplib.FTP(timeout=SILENT_SECONDS)) as ftp:
        ftp.connect(url.hostname or "", url.port or 21)
        ftp.login(*_login(url))
        ftp.voidcmd("TYPE I")
        with suppress(ftplib.error_perm):  # not every server knows SIZE
            sink.total = ftp.size(path)
        ftp.retrbinary(f"RETR {path}", sink.write, CHUNK)


def _sftp(url: SplitResult, sink: Sink) -> None:
    class Refuse:
        def missing_host_key(self, client: Any, host: str, key: Any) -> None:
            raise TaskError(
                f"~/.ssh/known_hosts lacks the server's {key.get_name()} key, {key.fingerprint}. "
                "If that is the right one, add it with ssh-keyscan"
            )

    user, password = (part or None for part in _login(url))
    with _library("paramiko", "sftp").SSHClient() as client:
        client.load_system_host_keys()
        client.set_missing_host_key_policy(Refuse())
        client.connect(url.hostname, url.port or 22, user, password, timeout=CONNECT_SECONDS)
        sftp = client.open_sftp()
        sftp.get_channel().settimeout(SILENT_SECONDS)
        with sftp.open(unquote(url.path)) as remote:
            sink.total = size = remote.stat().st_size
            # A window at a time: paramiko's own prefetch would hold any amount in memory.
            for start in range(0, size, 8 * CHUNK):
                sink.write(b"".join(remote.readv([(start, min(8 * CHUNK, size - start))])))


def _s3(url: SplitResult, sink: Sink) -> None:
    key, secret = (part or None for part in _login(url))
    files = _library("s3fs", "s3").S3FileSystem(key=key, secret=secret, use_listings_cache=False)
    try:
        remote = files.open(f"{url.hostname}{unquote(url.path)}", cache_type="none")
    except FileNotFoundError:
        raise TaskError("there is no such bucket or key") from None
    with remote:
        if remote.details["type"] != "file":
            raise TaskError("it is a folder")
        sink.total = remote.size
        while chunk := remote.read(8 * CHUNK):
            sink.write(chunk)
