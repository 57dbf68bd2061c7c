"""A CSV file as typed columns with timestamps."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import modalbridge as mb

from .csv_numbers import infer_decimal_separator, is_missing, is_number, normalize_numbers
from .csv_rows import TIME_UNITS, CsvRows, is_date_like, match_time_name, read_rows
from .timestamps import CellError, Times, convert_numbers, parse_dates

_TIME_WORD = re.compile(r"(?:^|_)(?:time|timestamp|stamp|ts|secs?|elapsed|uptime)(?:_|$)")
# A spreadsheet stores dates as days since 1900. These are the years 1982 to 2091.
_SERIAL_DAYS = 30_000, 70_000


@dataclass(frozen=True)
class Table:
    """The `columns` of a CSV file by normalized name: float64 with NaN where missing, or text."""

    row_count: int
    columns: dict[str, NDArray[Any]]
    times: Times | None


def read_table(path: Path, decimal: str | None, day_first: bool | None) -> Table:
    """Read `path`. Raises `InputError` with the line number of an invalid or ambiguous cell."""
    with mb.wrap_read_errors(path, errors=(csv.Error,)):
        status = path.stat()
        return _read_table(path, decimal, day_first, (status.st_size, status.st_ctime_ns))


@lru_cache(maxsize=4)
def _read_table(
    path: Path, decimal: str | None, day_first: bool | None, version: tuple[int, int]
) -> Table:
    """`version` is only a cache key."""
    content = read_rows(path)
    cells = dict(_iter_columns(path, content))
    time_names = _select_time_columns(cells)
    decimal = decimal or infer_decimal_separator(chain.from_iterable(content.rows))
    # A row with no time cannot be aligned.
    kept = [
        i for i in range(len(content.rows)) if not any(is_missing(cells[x][i]) for x in time_names)
    ]
    cells = {name: [column[index] for index in kept] for name, column in cells.items()}

    @contextmanager
    def locate_errors(name: str, column: Sequence[str]) -> Iterator[None]:
        try:
            yield
        except CellError as error:
            line = content.line_numbers[kept[error.index]]
            location = f"{path}, line {line}, column {name!r}"
            raise mb.InputError(f"{location}: {column[error.index]!r} {error}") from None

    times, columns = None, {}
    if time_names:
        name = time_names[0]
        texts = [" ".join(parts) for parts in zip(*(cells[x] for x in time_names), strict=True)]
        with locate_errors(name, texts):
            if is_number(texts[0]):
                numbers = normalize_numbers(texts, decimal, content.delimiter)
                times = _convert_time_numbers(
                    numbers, name, content.units[content.names.index(name)]
                )
            else:
                times = parse_dates(texts, day_first)
    for name, column in cells.items():
        if name not in time_names and not (time_names and _is_time_name(name)):
            with locate_errors(name, column):
                columns[name] = _convert_column(column, decimal, content.delimiter)
    return Table(len(kept), columns, times)


def _iter_columns(path: Path, content: CsvRows) -> Iterator[tuple[str, Sequence[str]]]:
    """Yield the named columns. An unnamed one must be empty, or a pandas index."""
    for index, name in enumerate(content.names):
        column = [row[index] for row in content.rows]
        if "\N{REPLACEMENT CHARACTER}" in name:
            raise mb.InputError(f"{path} is not UTF-8 or UTF-16. Save it as CSV in UTF-8.")
        if name and content.names.index(name) < index:
            raise mb.InputError(f"{path} has several columns named {name!r}. Rename one.")
        if not name and index and any(column):
            raise mb.InputError(f"{path}: column {index + 1} has no name. Add it to the header.")
        if name and not re.fullmatch(r"unnamed_\d+", name):
            yield name, column


def _is_time_name(name: str) -> bool:
    """Return whether `name` is a second time column. A bare `t` may be a temperature."""
    return name.endswith("stamp") or (len(name) > 3 and match_time_name(name) is not None)


def _select_time_columns(cells: dict[str, Sequence[str]]) -> list[str]:
    """Return the name of the time column, or those of a date and a time of day, or []."""
    first = {name: next((x for x in cells[name] if not is_missing(x)), "") for name in cells}
    names = [name for name in cells if match_time_name(name) and first[name]]
    names = names or [
        name
        for name in cells
        if is_date_like(first[name]) or (_TIME_WORD.search(name) and _is_ascending(cells[name]))
    ]
    # `date` is last, because its resolution may be a day.
    names.sort(key=lambda name: (name == "date", not _is_time_name(name)))
    if len(names) > 1 and "date" in names and re.match(r"\d+:\d", first[names[0]]):
        return ["date", names[0]]
    return names[:1]


def _is_ascending(cells: Sequence[str]) -> bool:
    """Return whether `cells` are mostly increasing numbers, unlike those of `exposure_time`."""
    texts = [cell.replace(",", ".") for cell in cells]
    numbers = [float(text) for text in texts if re.fullmatch(r"\d+(\.\d*)?([eE][-+]?\d+)?", text)]
    return len(numbers) > 1 and bool(np.mean(np.diff(numbers) > 0) > 0.9)


def _convert_time_numbers(numbers: Sequence[str], name: str, unit_text: str) -> Times:
    match = match_time_name(name)
    suffix = match[match.lastgroup] if match and match.lastgroup else name.rpartition("_")[2]
    unit_text = suffix if suffix in TIME_UNITS else unit_text
    if (unit := TIME_UNITS.get(unit_text)) is None and unit_text not in ("", "-", "utc", "unix"):
        raise CellError(0, f"has the unknown unit {unit_text!r}. Use s, ms, us or ns.")
    values = np.array(numbers, np.float64)
    if not np.isfinite(values).all():
        raise CellError(int(np.isfinite(values).argmin()), "is not a time. Correct it.")
    is_dense = "date" in name or np.ptp(values) < max(1, len(values) / 1000)
    if unit is None and _SERIAL_DAYS[0] < values.min() < _SERIAL_DAYS[1] and is_dense:
        raise CellError(
            0,
            "could be a spreadsheet's serial date. Format the column as dates with seconds, or "
            f"name it '{name} (s)'.",
        )
    return convert_numbers(numbers, unit)


def _convert_column(cells: Sequence[str], decimal: str | None, delimiter: str) -> NDArray[Any]:
    """Return numbers, or strings if fewer than half of the values start like a number."""
    values = [cell for cell in cells if not is_missing(cell)]
    # A value such as "5 m" or "12%" must be an error, not text that is silently unused.
    pattern = re.compile(r"\W{0,2}\d[\d.,]*\s*[^\d\s]{0,4}")
    if 2 * sum(is_number(x) or bool(pattern.fullmatch(x)) for x in values) >= len(values):
        return np.array(normalize_numbers(cells, decimal, delimiter), np.float64)
    for index, cell in enumerate(cells):
        if "\N{REPLACEMENT CHARACTER}" in cell:
            raise CellError(index, "is not UTF-8 or UTF-16. Save the file as CSV in UTF-8.")
    return np.array(cells, str)
