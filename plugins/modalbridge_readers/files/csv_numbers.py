"""Numbers in CSV cells, with either decimal separator."""

import re
from collections.abc import Iterable, Sequence

from .timestamps import CellError

_MISSING = {"", "-", "--", "?", "na", "n/a", "#n/a", "nan", "-nan", "nat", "null", "none", "<na>"}
_WORDS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_WORDS |= {sign + word: sign + "inf" for sign in ("", "+", "-") for word in ("inf", "infinity")}
_PATTERNS = {
    decimal: re.compile(
        rf"[-+]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{grouping}' \xa0\u202f\u2019]\d{{3}})+)"
        rf"(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?",
        re.ASCII,
    )
    for decimal, grouping in [(".", ","), (",", ".")]
}
_SEPARATORS = "' \xa0\u202f\u2019"
_TRANSLATIONS = {
    ".": str.maketrans("", "", f",{_SEPARATORS}"),
    ",": str.maketrans(",", ".", f".{_SEPARATORS}"),
}


def is_missing(cell: str) -> bool:
    """Return whether `cell` is empty, or a marker such as N/A."""
    return cell.casefold() in _MISSING


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number with either decimal separator, or a boolean."""
    cell = cell.replace("\N{MINUS SIGN}", "-")
    return cell.casefold() in _WORDS or any(x.fullmatch(cell) for x in _PATTERNS.values())


def infer_decimal_separator(cells: Iterable[str]) -> str | None:
    """Return the separator of the first unambiguous number in `cells`, or None."""
    for cell in cells:
        number = cell.replace("\N{MINUS SIGN}", "-")
        valid = [decimal for decimal, pattern in _PATTERNS.items() if pattern.fullmatch(number)]
        if len(valid) == 1:
            return valid[0]
    return None


def normalize_numbers(cells: Sequence[str], decimal: str | None, delimiter: str) -> list[str]:
    """Rewrite `cells` in Python's syntax, with "nan" for a missing one, or raise `CellError`.

    If `decimal` is None, a cell such as 1,234 is ambiguous. So is 1.234, unless `delimiter` is a
    comma, which no locale with decimal commas uses.
    """
    pattern, translation, numbers = _PATTERNS[decimal or "."], _TRANSLATIONS[decimal or "."], []
    for index, cell in enumerate(cells):
        number = cell.replace("\N{MINUS SIGN}", "-")
        if pattern.fullmatch(number):
            if decimal is None and ("," in number or ("." in number and delimiter != ",")):
                problem = (
                    'has a decimal or a thousands separator. Set reader.decimal to "." or ",".'
                )
                raise CellError(index, problem)
            numbers.append(number.translate(translation))
        elif is_missing(number):
            numbers.append("nan")
        elif word := _WORDS.get(number.casefold()):
            numbers.append(word)
        elif is_number(number):
            raise CellError(index, f"lacks the decimal separator {decimal!r}. Use only one kind.")
        else:
            raise CellError(index, "is not a number. Correct it, or leave the cell empty.")
    return numbers
