"""Who may use the console. Every request passes here first."""

import hmac
import os
import secrets
from dataclasses import dataclass
from ipaddress import ip_address

from aiohttp import web
from yarl import URL

from enlist.errors import InputError
from enlist.redaction import keep_secret

COOKIE = "enlist_console"
SHORTEST_TOKEN = 16

HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; "
    "img-src 'self'; connect-src 'self'; form-action 'self'; frame-ancestors 'none'; "
    "base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def _is_loopback(host: str) -> bool | None:
    """None for a name, which DNS could point anywhere."""
    try:
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return None


def is_same(given: object, expected: str) -> bool:
    return isinstance(given, str) and hmac.compare_digest(ascii(given), ascii(expected))


@dataclass(frozen=True, repr=False)
class Guard:
    token: str
    names: frozenset[str]
    session: str  # the cookie of someone who has given the token
    form_key: str  # in every form; another site cannot read it, so it cannot forge a POST

    @classmethod
    def listening_on(cls, host: str) -> "Guard":
        token = os.environ.get("ENLIST_CONSOLE_TOKEN", "").strip()
        if (token or not _is_loopback(host)) and len(token) < SHORTEST_TOKEN:
            why = "The token is too short" if token else f"Others could reach the console at {host}"
            raise InputError(
                f"{why}. Set ENLIST_CONSOLE_TOKEN to a secret of at least {SHORTEST_TOKEN} "
                "characters, such as the output of: openssl rand -hex 16"
            )
        keep_secret(token)
        names = os.environ.get("ENLIST_CONSOLE_HOSTS", "").lower().replace(",", " ").split()
        # Derived from the token, they outlive a restart and hold for every copy of the console.
        secret = os.fsencode(token) or secrets.token_bytes()
        session, form_key = (hmac.new(secret, use, "sha256").hexdigest() for use in (b"s", b"f"))
        return cls(token, frozenset([host, *names]), session, form_key)

    def knows_host(self, request: web.Request) -> bool:
        """Another site could point its own name at this address, and then read the pages."""
        try:
            host = URL(f"//{request.headers.get('Host', '')}").host or ""
        except ValueError:
            return False
        is_loopback = _is_loopback(host)
        return host in self.names or bool(is_loopback or (self.token and is_loopback is False))

    def admits(self, request: web.Request) -> bool:
        return not self.token or is_same(request.cookies.get(COOKIE), self.session)
