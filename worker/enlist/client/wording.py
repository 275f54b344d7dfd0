"""How counts and JSON read, for the commands and the console alike."""

import json
import re

import msgspec

from enlist.values import to_json


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def readable_json(value: object) -> str:
    """Indented JSON that reads back the same, with every invisible character escaped."""
    text = msgspec.json.format(to_json(value), indent=2).decode()
    return re.sub(
        r"[^\n -~]", lambda m: m[0] if m[0].isprintable() else json.dumps(m[0])[1:-1], text
    )
