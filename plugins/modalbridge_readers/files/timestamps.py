"""Timestamps in table cells and in file names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any, Literal, cast

import numpy as np
from numpy.typing import NDArray

NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1, "min": 60 * 10**9, "h": 3600 * 10**9}
_DAY = 24 * NANOSECONDS["h"]
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_UNIX_SECONDS = 10**9, 4 * 10**9  # The years 2001 to 2096.

_NUMERIC_DATE = re.compile(r"(\d{1,4})([./-]) ?(\d{1,2})\2 ?(\d{1,4})(?![\d:])\.?")
_TIME_OF_DAY = re.compile(r"(?:(\d+):)?(\d+):(\d\d(?:[.,]\d+)?) ?([ap]m)?", re.IGNORECASE)
_DATE_IN_NAME = (
    r"(20\d\d)\D?(\d\d)\D?(\d\d)\D{1,4}(\d\d)\D?(\d\d)\D?(\d\d)(?:[._,-]?(\d{1,9}))?(Z)?"
)


class CellError(Exception):
    """The cell at `index` of a column is invalid. The text states the cause and the fix."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(problem)
        self.index = index


@dataclass(frozen=True)
class Times:
    """Timestamps in a form that `Stream.timestamps` takes, and the kind of their clock."""

    values: NDArray[Any]
    clock: Literal["elapsed time", "time of day", "local time", "UTC"]


def convert_numbers(texts: Sequence[str], unit: str | None) -> Times:
    """Convert decimal `texts` in `unit`. With no unit, Unix time is recognized by its magnitude."""
    numbers = np.array(texts, np.float64)
    if unit is None and (unit := _infer_unix_unit(numbers)) is None:
        is_integer = not any(re.search("[.eE]", text) for text in texts)
        return Times(np.array(texts, np.int64) if is_integer else numbers, "elapsed time")
    # float64 cannot represent nanoseconds since 1970 exactly.
    values = np.array([round(Decimal(text) * NANOSECONDS[unit]) for text in texts], np.int64)
    is_unix = values.min() >= _UNIX_SECONDS[0] * NANOSECONDS["s"]
    return Times(values.view("timedelta64[ns]"), "UTC" if is_unix else "elapsed time")


def _infer_unix_unit(numbers: NDArray[np.float64]) -> str | None:
    """Return the unit in which `numbers` are recent dates, at intervals of under 10 minutes."""
    interval = np.median(np.diff(np.sort(numbers))) if len(numbers) > 1 else 0
    for unit in ("s", "ms", "us", "ns"):
        scale = NANOSECONDS[unit] / NANOSECONDS["s"]
        if _UNIX_SECONDS[0] <= numbers.min() * scale < _UNIX_SECONDS[1] and interval * scale < 600:
            return unit
    return None


def parse_dates(texts: Sequence[str], day_first: bool | None) -> Times:
    """Parse a column of dates or of times of day, or raise `CellError`."""
    if _TIME_OF_DAY.fullmatch(texts[0]):
        values = np.array([_parse_time_of_day(index, x) for index, x in enumerate(texts)])
        values += _DAY * np.cumsum(np.diff(values, prepend=0) < -_DAY // 2)  # Past midnight.
        is_elapsed = values[0] < NANOSECONDS["min"]
        return Times(
            values.view("timedelta64[ns]"), "elapsed time" if is_elapsed else "time of day"
        )
    dates = [_parse_date(index, x) for index, x in enumerate(_to_year_first(texts, day_first))]
    for index, date in enumerate(dates):
        if (date.tzinfo is None) != (dates[0].tzinfo is None):
            raise CellError(index, "and the first row must both have a UTC offset, or neither.")
    return _convert_dates(dates)


def _convert_dates(dates: Sequence[datetime]) -> Times:
    aware = (date if date.tzinfo else date.replace(tzinfo=UTC) for date in dates)
    values = np.array([(date - _EPOCH) // timedelta(microseconds=1) * 1000 for date in aware])
    clock: Literal["UTC", "local time"] = "UTC" if dates[0].tzinfo else "local time"
    return Times(values.astype(np.int64).view("timedelta64[ns]"), clock)


def _parse_time_of_day(index: int, text: str) -> int:
    match = _TIME_OF_DAY.fullmatch(text)
    # Without a fraction, 12:30 could be hours and minutes, or minutes and seconds.
    if not match or (not match[1] and match[3].isdecimal()):
        raise CellError(index, "is not a time such as 14:30:05.250. Write it in that form.")
    hours = int(match[1] or 0)
    hours = hours % 12 + 12 * (match[4].casefold() == "pm") if match[4] else hours
    seconds = (hours * 60 + int(match[2])) * 60 + Decimal(match[3].replace(",", "."))
    return round(seconds * NANOSECONDS["s"])


def _to_year_first(texts: Sequence[str], day_first: bool | None) -> list[str]:
    """Rewrite the numeric dates in `texts` as ISO dates, with one order for the whole column."""
    matches = [_NUMERIC_DATE.match(text) for text in texts]
    year_last = {i: x for i, x in enumerate(matches) if x and len(x[1]) < 4}
    if day_first is None and year_last:
        # Dates with dots are day-first in every locale that uses them.
        orders = {True for x in year_last.values() if int(x[1]) > 12 or x[2] == "."}
        orders |= {False for x in year_last.values() if int(x[3]) > 12}
        if len(orders) != 1 and any(int(x[1]) != int(x[3]) for x in year_last.values()):
            problem = "could have the day or the month first. Set reader.day_first."
            raise CellError(next(iter(year_last)), problem)
        day_first = True in orders

    def format_date(match: re.Match[str]) -> str:
        year, month, day = match[1], match[3], match[4]
        if len(year) < 4:
            year, month, day = (day, month, year) if day_first else (day, year, month)
        return f"{year.rjust(3, '0').rjust(4, '2')}-{month:0>2}-{day:0>2}"

    return [
        format_date(x) + x.string[x.end() :] if x else text
        for x, text in zip(matches, texts, strict=True)
    ]


def _parse_date(index: int, text: str) -> datetime:
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        return _parse_free_form_date(index, text)


def _parse_free_form_date(index: int, text: str) -> datetime:
    from dateutil import parser  # noqa: PLC0415 (needs the extra)

    def get_offset(name: str | None, offset: int | None) -> int | None:
        if name and offset is None:  # Abbreviations are not unique: IST has three meanings.
            raise CellError(index, f"has the time zone {name}. Write its offset, such as +01:00.")
        return offset

    # dateutil would give UTC+2 the POSIX meaning, which is two hours behind.
    text = re.sub(r"(UTC|GMT)(?=[+-])", "", text)
    try:
        # dateutil fills omitted fields from `default`, and swaps a month above 12 with the day.
        dates = {parser.parse(text, default=datetime(n, n, n), tzinfos=get_offset) for n in (1, 2)}
        if len(dates) == 1 and not re.match(r"\d{4}-(1[3-9]|[2-9]\d)", text):
            return cast(datetime, dates.pop())
    except ValueError, OverflowError:
        pass
    raise CellError(index, "is not a number or a date. Write it as 2026-01-31 14:30:05.250.")


def split_image_name(stem: str) -> tuple[str, str]:
    """Split `stem` into the name of its sequence, and its date or last number."""
    match = re.search(_DATE_IN_NAME, stem) or re.search(r"\d+(\.\d+)?(?=\D*$)", stem)
    if match is None:
        return stem, ""
    # Other numbers of three digits or more vary too, as in frame_0001_1700000000.
    name = re.sub(r"\d{3,}(\.\d+)?", "", stem[: match.start()] + stem[match.end() :])
    return name.strip(" ._-"), match[0]


def parse_image_times(stems: Sequence[str]) -> Times | None:
    """Return the times in the file names `stems`, or None if they only count the images."""
    texts = [split_image_name(stem)[1] for stem in stems]
    if all(matches := [re.fullmatch(_DATE_IN_NAME, text) for text in texts]):
        template = "{}-{}-{}T{}:{}:{}.{}0{}"
        dates = [template.format(*match.groups("")) for match in matches if match]
        return _convert_dates([datetime.fromisoformat(date) for date in dates])
    if not all(re.fullmatch(r"[\d.]+", text) for text in texts):
        return None
    if any("." in text for text in texts):
        return convert_numbers([text if "." in text else f"{text}.0" for text in texts], None)
    numbers = sorted(map(int, texts))
    is_counter = numbers[-1] < _UNIX_SECONDS[0]
    return None if is_counter else convert_numbers(texts, None)
