"""Folds an error to its cause, so that failures which differ only in their data are one group."""

import re
from collections.abc import Iterable

LONGEST = 200

_QUOTED = r"""b?(?:"[^"]*"?|'[^']*'?)"""  # the closing quote may be on a later line
# Stretches of data, by the words that PostgreSQL, Python and Enlist put around them.
_DATA = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\)=\(.*?(?:\)(?= already exists| is (?:not|still) | conflicts with|\.$)|$)", ")=(…)"),
        (
            r"([Ff]ailing row contains|^deadlock detected).*",
            r"\1 …",
        ),
        (r'^(Parameter "\w+" \(\S+\) is ).*(?=, but )', r"\1…"),
        (r'((?:^invalid input|^malformed|out of range)[^:"]*: )".*', r"\1…"),
        (rf"((?<!KeyError): |\b(?:[Vv]alue|[Tt]oken|data|the id) ){_QUOTED}", r"\1…"),
        (rf"{_QUOTED}(?= is not (?:a valid|in list))|\{{.*\}}", "…"),
        (r"(://[^/\s'\"]+)/[^\s'\"]*", r"\1/…"),
        (r"\b[\w.+-]+@[\w-]+\.[\w.-]*\w", "…@…"),
        (r"\b[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}\b", "#"),
    ]
]
# Digits that tell causes apart: in the name of an exception or of a thing, and an HTTP status.
_KEPT = re.compile(
    r"""(^[\w.]+(?=: )
        | \b(?:relation|table|column|constraint|[Pp]ackage|[Pp]arameter|attribute)\ ["'][^"']+["']
        | \b(?:HTTP|HTTP\ Error|[Ss]tatus|[Ss]tatus[ _]code|answered)[ :=]+[1-5]\d\d\b
        | \b[45]\d\d(?=\ (?:Client|Server)\ Error|,\ message=) | \[Errno\ -?\d+\] | \butf-8\b)""",
    re.VERBOSE | re.IGNORECASE,
)
_ID = re.compile(r"(?<![^\W_])[^\W\d_]*\d[^\W_]*")  # letters and digits, with a digit among them
_NUMBERS = re.compile(r"(?:(?<![\w#])[-+])?#(?:(?:[-+.,:/ ]|, )?-?#)*")


def fold(error: str, values: Iterable[object] = ()) -> str:
    """`values` are the job's id and parameters, which vary wherever the error quotes them."""
    text = error.partition("\n")[0]
    text = text[:500] + text[500:][-300:]  # what a long line loses is data, in its middle
    for pattern, replacement in _DATA:
        text = pattern.sub(replacement, text)
    own = {value for value in values if isinstance(value, str) and len(value) > 2 and value in text}
    parts = _KEPT.split(text)
    for n in range(0, len(parts), 2):
        for value in sorted(own, key=lambda value: (-len(value), value)):
            parts[n] = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", "#", parts[n])
        parts[n] = _NUMBERS.sub("#", _ID.sub("#", parts[n]))
    cause = "".join(parts)
    return cause if len(cause) <= LONGEST else f"{cause[: LONGEST - 1]}…"
