"""Dates as people spell them. The order of day and month is never guessed."""

import re
from collections.abc import Sequence

import pandas as pd

from regadjust.errors import RegadjustError, listed

_YEAR_FIRST = r"\d{4}[-/.]\d\d?[-/.]\d\d?"
_YEAR_LAST = r"(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)"
_NAMED_MONTH = r"(\d\d?[- ]\w{3,9}\.?[- ,]+\d{2,4}|[A-Za-z]{3,9}\.? \d\d?,? \d{4})"
DATE = rf"^({_YEAR_FIRST}|{_YEAR_LAST}|{_NAMED_MONTH})($|[ T]\d\d?:)"


def parse_dates(values: Sequence[str], column: str, order: str | None = None) -> pd.DatetimeIndex:
    """Times in UTC. `order` is "dmy" or "mdy", for dates that can be read both ways."""
    text = pd.Index([value.strip() for value in values], dtype=object)
    times = pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce")
    if not times.hasnans:
        return times
    if strays := [value for value in text if not re.match(DATE, value)]:
        raise RegadjustError(
            f"Column {column!r} should hold dates but has {listed(strays, 3)}. Write them as 2024-03-31."
        )
    parts = [(int(found[1]), int(found[2])) for value in text if (found := re.match(_YEAR_LAST, value))]
    possible = [name for name, month in (("dmy", 1), ("mdy", 0)) if all(part[month] <= 12 for part in parts)]
    if order is None and len(possible) == 2 and any(first != second for first, second in parts):
        raise RegadjustError(
            f"The dates in {column!r}, such as {text[0]!r}, could be day first or month first. Settle it "
            "with dates='dmy' or dates='mdy' in ra.read_table (--dates), or write them as 2024-03-31."
        )
    if order in possible or (order is None and possible):
        spelt = r"\2/\1/\3" if (order or possible[0]) == "dmy" else r"\1/\2/\3"
        times = pd.to_datetime(
            [re.sub(f"^{_YEAR_LAST}", spelt, value) for value in text],
            format="mixed",
            utc=True,
            errors="coerce",
        )
    if times.hasnans:
        raise RegadjustError(
            f"Column {column!r} has dates that do not exist or mix orders: {listed(text[times.isna()], 3)}. "
            "Write them as 2024-03-31."
        )
    return times
