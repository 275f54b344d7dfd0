"""Numbers with either decimal mark and any usual thousands separator, never rounded."""

import re
from decimal import Decimal

from enlist.delimited.columns import Bad, Typed, all_match

SPACERS = " \u00a0\u202f\u2009'\u2019"
EXPONENT = r"[eE][-+]?\d{1,3}"
SPECIAL = re.compile(r"nan|[-+]?inf(?:inity)?", re.IGNORECASE | re.ASCII)
NEGATIVE = re.compile(r"\u2212(.+)|\((.+)\)|(.+)-")
# From this many digits on, spreadsheets save a whole number as 1.23457E+11.
SHORTENED_DIGITS = 12


def _separators(mark: str | None) -> str:
    return SPACERS + {".": ",", ",": ".", None: ""}[mark]


def _grouped(mark: str | None) -> str:
    runs = "|".join(rf"(?:{re.escape(each)}\d\d\d)+" for each in reversed(_separators(mark)))
    return rf"[1-9]\d{{0,2}}+(?:{runs})"


def _normalised(text: str, mark: str | None) -> str:
    for separator in _separators(mark):
        text = text.replace(separator, "")
    return text.replace(",", ".")


FORMS = {
    mark: re.compile(
        rf"[-+]?(?:(?:\d++(?:[{mark}]\d*+)?|[{mark}]\d++)(?:{EXPONENT})?"
        rf"|{_grouped(mark)}(?:[{mark}]\d*+)?)",
        re.ASCII,
    )
    for mark in ".,"
}


class Number(Typed):
    key, choices = "decimal", (".", ",")
    expected = "a number (such as -1234.5, with no unit; or an empty cell for none)"

    def __init__(self, name: str, mark: str | None, scale: int | None, delimiter: str) -> None:
        super().__init__(name, mark)
        self.scale, self._delimiter = scale, delimiter
        self.silent = re.compile(r"-?\d*" if scale == 0 else r"-?(?:\d*|[1-9]\d?\d?[.,]\d\d\d)")

    def plain(self) -> str:
        return self._usual(r"\d++", "." if self.reading == "." else None)

    def _usual(self, whole: str, mark: str | None) -> str:
        if self.scale is None and mark:
            return rf"-?{whole}(?:[{mark}]\d++(?:{EXPONENT}|)|)"
        if self.scale and self.scale < 0:
            return "0"
        return (
            rf"-?{whole}(?:[{mark}]\d{{1,{self.scale}}}+|)" if self.scale and mark else f"-?{whole}"
        )

    def rewrite(self, text: str) -> str | None:
        mark = self.reading
        usual = self._usual(rf"(?:\d++|{_grouped(mark)})", mark)
        if mark and self.scale == 0:
            # Data frames write 12.0 in a column of integers that has gaps.
            usual += f"(?:[{mark}]0|)"
        if not all_match(usual, text):
            return None
        text = _normalised(text, mark)
        return text.replace(".0", "") if self.scale == 0 else text

    def parse(self, cell: str, reading: str) -> str | Bad | None:
        if negative := NEGATIVE.fullmatch(cell):
            cell = "-" + "".join(negative.groups(""))
        if not FORMS[reading].fullmatch(cell):
            return cell if self.scale != 0 and SPECIAL.fullmatch(cell) else None
        number = Decimal(_normalised(cell, reading))
        if self.scale is None:
            return str(number)
        whole, _, fraction = f"{number:f}".partition(".")
        fraction = fraction.rstrip("0")
        if len(fraction) > max(self.scale, 0) or whole[len(whole) + self.scale :].strip("-0"):
            # Among whole numbers 1,234 can only be 1234. But 1.234 may be a stray fraction,
            # unless semicolons show that the file comes from a land of decimal commas.
            plausible = self.scale != 0 or (reading == "." and self._delimiter != ";")
            return Bad(f"would be rounded to the column's {self.scale} decimal places", plausible)
        if len(whole) >= SHORTENED_DIGITS and len(number.as_tuple().digits) < number.adjusted():
            return Bad("a spreadsheet may have rounded this number: export it with all its digits")
        return f"{whole}.{fraction}".rstrip(".")
