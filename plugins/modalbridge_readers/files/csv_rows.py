"""Finds the delimiter, the header and the data rows of a CSV file."""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import modalbridge as mb

from .csv_numbers import is_missing, is_number

# A comma is last, because it also occurs in the numbers and titles of the other dialects.
_DELIMITERS = "\t;|,"
_PREVIEW_ROWS = 200
# A spreadsheet's #N/A, #DIV/0! and #### are cells, not comments.
_COMMENT = re.compile(r"#(?!n/a$|\S+[!?]$|#+$)", re.IGNORECASE)
_TIME_UNITS = {
    "s": ("s", "sec", "secs", "second", "seconds"),
    "ms": ("ms", "msec", "millis", "millisecond", "milliseconds"),
    "us": ("us", "\N{GREEK SMALL LETTER MU}s", "usec", "micros", "microsecond", "microseconds"),
    "ns": ("ns", "nsec", "nanos", "nanosecond", "nanoseconds"),
    "min": ("min", "minutes"),
    "h": ("h", "hr", "hours"),
}
TIME_UNITS = {spelling: unit for unit, names in _TIME_UNITS.items() for spelling in names}
_TIME_NAME = re.compile(
    r"(?:(?:unix|epoch|elapsed|relative|utc)_?)?(?:date_?)?(?:time_?stamps?|time|stamp|date|ts?)"
    rf"(?:_utc)?(?:_?(?P<unit>{'|'.join(TIME_UNITS)}))?"
    r"|(?P<bare_unit>seconds|millis|milliseconds|micros)(?:_elapsed)?"
)
_UNIT = re.compile(r"[(\[].*[)\]]|.*[/°%²^].*|-?|m|mm|cm|rad|deg|g|v|a|n|nm|hz|pa|k|c|rpm|units?")

type Row = tuple[int, list[str]]


class MissingHeaderError(mb.InputError):
    """A file has no header row followed by data, as with notes that are saved as CSV."""


@dataclass(frozen=True)
class CsvRows:
    """A file's column `names` and `units`, and its `rows` of cells with their `line_numbers`."""

    delimiter: str
    names: list[str]
    units: list[str]
    rows: list[list[str]]
    line_numbers: list[int]


def read_rows(path: Path) -> CsvRows:
    """Read the CSV file `path`. Raises `InputError` if it has no header, or ragged rows."""
    content = path.read_bytes()
    if content.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer")  # `wrap_read_errors` adds the fix.
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Legacy encodings are harmless in titles and units. Callers reject them in names and cells.
    text = content.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
    for delimiter in [*_DELIMITERS, ""]:
        preview = list(islice(_iter_rows(text, delimiter, strict=False), _PREVIEW_ROWS))
        if header := _find_header([cells for _, cells in preview], bool(delimiter)):
            break
    else:
        raise MissingHeaderError(
            f"{path} has no header row followed by data rows of the same length. Put the column "
            "names in the first line, and separate cells by commas, semicolons or tabs."
        )
    header_index, data_index = header
    names, units = map(list, zip(*map(_split_unit, preview[header_index][1]), strict=True))
    if data_index > header_index + 1:
        unit_cells = preview[header_index + 1][1] + [""] * len(units)
        units = [
            x or cell.strip("()[] ").casefold() for x, cell in zip(units, unit_cells, strict=False)
        ]
    width, rows, line_numbers = _count_cells(names), [], []
    for line_number, cells in islice(_iter_rows(text, delimiter, strict=True), data_index, None):
        if _COMMENT.match(cells[0]):
            continue
        if len(cells) < width or any(cells[width:]):
            raise mb.InputError(
                f"{path}, line {line_number} has {len(cells)} cells, but the header has {width}. "
                "Fix or remove that line. If the file is truncated, copy it again."
            )
        rows.append(cells[:width])
        line_numbers.append(line_number)
    return CsvRows(delimiter, names[:width], units[:width], rows, line_numbers)


def normalize_name(name: str) -> str:
    """Return the column `name` in lowercase, with one underscore between words."""
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


def match_time_name(name: str) -> re.Match[str] | None:
    """Match a normalized time column name, whose last group is its unit if it has one."""
    return _TIME_NAME.fullmatch(name)


def _iter_rows(text: str, delimiter: str, strict: bool) -> Iterator[Row]:
    """Yield non-empty rows with line numbers. An empty `delimiter` means one column."""
    lines = io.StringIO(text, newline=None)
    reader = csv.reader(lines, delimiter=delimiter or "\x1f", skipinitialspace=True, strict=strict)
    for row in reader:
        if any(cells := [cell.strip() for cell in row]):
            yield reader.line_num, cells


def _split_unit(cell: str) -> tuple[str, str]:
    """Split a header cell such as "Time (ms)" into a normalized name and a unit."""
    match = re.fullmatch(r"(.+?)\s*[(\[]([^(\[]*[^\d(\[][^(\[]*)[)\]]", cell)
    name, unit = (match[1], match[2]) if match else (cell, "")
    return name if "\N{REPLACEMENT CHARACTER}" in name else normalize_name(name), unit.casefold()


def _count_cells(cells: Sequence[str]) -> int:
    """Count `cells` without the empty ones at the end."""
    return max((index + 1 for index, cell in enumerate(cells) if cell), default=0)


def is_date_like(cell: str) -> bool:
    """Return whether `cell` contains a numeric date or a time of day."""
    return re.search(r"\d:\d\d|(?<![\d.,])\d{1,4}([./-])\d\d?\1\d\d", cell) is not None


def _is_data_row(cells: Sequence[str]) -> bool:
    """Return whether `cells` has a number, a date or a marker such as NaN."""
    return any(is_number(x) or is_date_like(x) or (len(x) > 1 and is_missing(x)) for x in cells)


def _has_time_name(cells: Sequence[str]) -> bool:
    return any(match_time_name(_split_unit(cell)[0]) for cell in cells)


def _is_header_row(cells: Sequence[str]) -> bool:
    # Beside a time column, names may be integers, as pandas writes them.
    numbers = [x for x in cells if is_number(x) and not x.isalpha()]
    is_named = not numbers or (_has_time_name(cells) and all(x.isdecimal() for x in numbers))
    return is_named and not any(map(is_date_like, cells)) and not all(map(is_missing, cells))


def _is_units_row(cells: Sequence[str], header: Sequence[str]) -> bool:
    if _is_data_row(cells) or _has_time_name(cells):
        return False
    units = [x for x in map(str.casefold, cells) if x in TIME_UNITS or _UNIT.fullmatch(x)]
    return _has_time_name(header) or 2 * len(units) > len(cells)


def _find_header(rows: Sequence[list[str]], has_delimiter: bool) -> tuple[int, int] | None:
    """Return the indices of the header and the first data row, after any title and units rows."""
    if not (data := [cells for cells in rows if re.search(r"\d", "".join(cells))]):
        return None
    # Of equally frequent widths, the last one is the data's rather than a title's.
    width = Counter(map(_count_cells, reversed(data))).most_common(1)[0][0]
    if has_delimiter and width < 2 and len(data[-1]) < 2:
        return None
    candidates = []
    for index, cells in enumerate(rows[:-1]):
        if _count_cells(cells) >= max(width, 1 + has_delimiter) and _is_header_row(cells):
            start = index + 1 + _is_units_row(rows[index + 1], cells)
            if start < len(rows) and _is_data_row(rows[start]):
                candidates.append((not _has_time_name(cells), index, start))
    return min(candidates)[1:] if candidates else None
