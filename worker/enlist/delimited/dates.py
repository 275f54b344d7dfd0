"""Dates and times, sent in ISO order and only if the column keeps all that the cell says."""

import re
from datetime import date
from functools import lru_cache, partial

from enlist.delimited.columns import Bad, Typed, all_match

ORDERS = ("dmy", "mdy")
MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
MONTHS = {
    spelling: number
    for number, name in enumerate(MONTH_NAMES.split(), 1)
    for spelling in (name, name[:3], name[:4])
}
DAY = (
    r"(\d{1,4}+[-./] ?\d\d?[-./] ?\d{1,4}+|\d\d?[-. ] ?[A-Za-z]{3,9}[-., ] ?\d{4}"
    r"|[A-Za-z]{3,9}\.? \d\d?,? \d{4}|\d{8})(?!\d)"
)
DAYS = re.compile(rf"\0{DAY}", re.ASCII)
DAY_AND_TIME = re.compile(rf"{DAY}(?:(?:T|,?\s+)(.+))?", re.ASCII)
ZONE = r" ?(?:Z|UTC|GMT|[-+]\d\d(?::?\d\d(?::\d\d|)|))"
MIDNIGHT = re.compile(r"0?0:00(?::00)?|12:00(?::00)? ?AM")
SURPLUS_ZEROS = re.compile(r"(:\d\d:\d\d)[.,](?:0++(?!\d)|(\d{0,8}[1-9])0*+(?!\d))")


def _clock(places: int) -> str:
    fraction = rf"(?:\.\d{{1,{places}}}+|)" if places else ""
    return rf"(?:[01]\d|2[0-3]|\d):[0-5]\d(?::[0-5]\d{fraction}|)(?: ?[AP]M|)"


ANY_TIME = re.compile(rf"({_clock(99)})({ZONE})?", re.ASCII)


def _iso(day: str, order: str) -> str | None:
    parts = re.findall(r"\d+|[a-z]+", day.lower())
    if len(parts) == 1:
        parts = [day[:4], day[4:6], day[6:]]
    if parts[0].isalpha() or parts[1].isalpha():
        order = "mdy" if parts[0].isalpha() else "dmy"
    elif len(parts[0]) == 4:
        order = "ymd"
    year, month, number = (parts[order.index(letter)] for letter in "ymd")
    try:
        found = date(int(year), MONTHS.get(month) or int(month), int(number))
    except ValueError:
        return None
    return found.isoformat() if len(year) == 4 else None


def _led_iso(order: str | None, day: str) -> str:
    """A day as `Moment.rewrite` joins it; "?" if it is wrong, or needs an order not yet known."""
    found = {_iso(day, each) for each in ([order] if order else ORDERS)}
    return "\0" + ("?" if len(found) > 1 else found.pop() or "?")


# A cache for each order, since looking up one argument takes half the time of two.
LED_ISO = {order: lru_cache(2**15)(partial(_led_iso, order)) for order in (None, *ORDERS)}


class Moment(Typed):
    """`kind` is date, time, timetz, timestamp or timestamptz; `places` those of its seconds."""

    key, choices = "date_order", ORDERS
    silent = re.compile(r"|(?:\d{4}|(?:(?:0?[1-9]|1[0-2])[-./]){2}).*")

    def __init__(self, name: str, order: str | None, kind: str, places: int) -> None:
        self._dated, self._timed = kind not in ("time", "timetz"), kind != "date"
        self._zoned, self._places = kind.endswith("tz"), places
        super().__init__(name, order if self._dated else None)
        self._time = _clock(places) + (f"(?:{ZONE}|)" if self._zoned else "")
        parts = ["a date with a four-digit year"] * self._dated + ["a time"] * self._timed
        example = ["2026-03-25"] * self._dated + ["14:30:00"] * self._timed
        self.expected = f"{' and '.join(parts)} (such as {' '.join(example)})"

    def plain(self) -> str:
        if not self._dated:
            return self._time
        return r"\d{4}-\d\d-\d\d" + (f"(?:[ T]{self._time}|)" if self._timed else "")

    def rewrite(self, text: str) -> str | None:
        parts = DAYS.split(text)
        parts[1::2] = map(LED_ISO[self.reading], parts[1::2])
        text = "".join(parts)
        if not self._timed:
            text = (text + "\0").replace(" 00:00:00\0", "\0")[:-1]
        return text if all_match(self.plain(), text) else None

    def parse(self, cell: str, reading: str) -> str | Bad | None:
        cell = " ".join(cell.upper().split())
        if not self._dated:
            return self._parse_time(cell)
        if cell in ("INFINITY", "-INFINITY"):
            return cell
        match = DAY_AND_TIME.fullmatch(cell)
        if not match or (day := LED_ISO[reading](match[1])[1:]) == "?":
            return None
        time = self._parse_time(match[2]) if match[2] else ""
        return f"{day} {time}".rstrip() if isinstance(time, str) else time

    def _parse_time(self, time: str) -> str | Bad | None:
        time = SURPLUS_ZEROS.sub(lambda m: f"{m[1]}.{m[2]}" if m[2] else m[1], time)
        if not (match := ANY_TIME.fullmatch(time)):
            return None
        if match[2] and not self._zoned:
            return Bad("has a time zone, which the column would drop: make it a timestamptz")
        if not self._timed:
            lost = Bad("has a time of day, which the column would drop: make it a timestamp")
            return "" if MIDNIGHT.fullmatch(time) else lost
        if not re.fullmatch(self._time, time):
            return Bad(f"its seconds would be rounded to {self._places} decimal places")
        return time
