"""CSV files that a spreadsheet and a program read alike."""

import csv
import io
import math
import re
from collections.abc import Iterable, Sequence

_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
# What a spreadsheet would take for a formula, an error, a truth value, a number or a date.
_NOT_TEXT = re.compile(
    rf"[=+@#-].*|true|false|[\d.][\d.,:/%e +-]*|({_MONTHS})[a-z]*[ /-]?\d+|\d+[ /-]?({_MONTHS}).*",
    re.IGNORECASE,
)


def csv_bytes(header: Sequence[str], rows: Iterable[Sequence[str | float | None]]) -> bytes:
    """A table in which text stays text, and a number that is missing or not finite is empty.

    Examples:
        >>> csv_bytes(["name", "return"], [["=1+1", -0.5], ["a,b", None]])
        b'name,return\\r\\n\\'=1+1,-0.5\\r\\n"a,b",\\r\\n'
    """
    file = io.StringIO()
    csv.writer(file).writerows(map(_cell, row) for row in (header, *rows))
    text = file.getvalue()
    # Without the mark, Excel takes the file to be in the system's code page.
    return text.encode("ascii" if text.isascii() else "utf-8-sig")


def printable(value: object) -> str:
    """`value` as text on one line, with control characters and the like as their escapes."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(value))


def _cell(value: str | float | None) -> str | float | None:
    if not isinstance(value, str):
        return value if value is not None and math.isfinite(value) else None
    text = printable(value)
    return f"'{text}" if _NOT_TEXT.fullmatch(text.strip()) else text
