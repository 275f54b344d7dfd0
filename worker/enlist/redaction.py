"""Makes text fit to show: no passwords, and nothing that steers a terminal."""

import re
from urllib.parse import urlsplit

_secrets: set[str] = set()
_PASSWORDS = re.compile(r"(://[^/\s:@]{0,256}:)[^\s/]{1,1024}(?=@)|(password=)[^\s&]+")
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def keep_secret(secret: str) -> None:
    """Have `presentable` hide this wherever it turns up."""
    if len(secret) >= 8:  # hiding "guest" would garble messages and give it away
        _secrets.add(secret)


def printable(text: str) -> str:
    """Text that cannot steer a terminal, and that PostgreSQL can store."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def presentable(text: str, limit: int = 20_000) -> str:
    """Text fit for a log or an error: printable, without passwords, and cut in the middle."""
    for secret in tuple(_secrets):
        text = text.replace(secret, "***")
    if len(text) > limit:
        half = limit // 2
        text = f"{text[:half]} [... {len(text) - limit:,} characters ...] {text[-half:]}"
    return printable(_PASSWORDS.sub(lambda match: f"{match[1] or match[2]}***", text))


def address(url: str) -> str:
    """Where a URL points, without its credentials."""
    parts = urlsplit(url)
    return parts.netloc.rpartition("@")[2] + parts.path.rstrip("/") or "its local socket"
