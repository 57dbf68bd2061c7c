"""Terminal output of tables and paragraphs, fitted to `MAX_WIDTH` columns without truncation."""

import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

from rich.cells import cell_len
from rich.console import Console, JustifyMethod
from rich.table import Table
from rich.text import Text

from .text_table import TextTable

MIN_WIDTH, MAX_WIDTH = 60, 100
# A table is split into blocks rather than wrapping its text to fewer columns than this.
_MIN_TEXT_WIDTH = 16
_GAP_WIDTH = 2
_FIGURE = re.compile(r"(?:[-+\d.,%± ]|(?<=\d)e| to |\((?:\d+ failed|episodes)\))*")


@dataclass(frozen=True)
class _Column:
    heading: str
    cells: Sequence[str]

    @cached_property
    def is_numeric(self) -> bool:
        return all(map(_FIGURE.fullmatch, self.cells)) and any(map(_has_digit, self.cells))

    @cached_property
    def full_width(self) -> int:
        return max(map(cell_len, [*self.heading.split("\n"), *self.cells]))

    def compute_width(self, text_width: int) -> int:
        """Return the width with the heading wrapped, and with text wrapped to `text_width`."""
        cell_width = max(map(cell_len, self.cells), default=0)
        width = min(max([cell_width, *map(cell_len, self.heading.split())]), text_width)
        return max(width, cell_width) if self.is_numeric else width


def _has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))


def get_output_width() -> int:
    """Return `MAX_WIDTH`, or the width of the terminal if stdout is a narrower one."""
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else MAX_WIDTH
    return min(max(width, MIN_WIDTH), MAX_WIDTH)


def print_paragraph(text: str) -> None:
    """Print `text` wrapped to the output width, unless it has a link, which must stay intact."""
    lines = Text(text).wrap(Console(), get_output_width(), overflow="fold")
    print(text if "file://" in text else "\n".join(line.plain.rstrip() for line in lines))


def print_table(table: TextTable) -> None:
    """Print the headings and rows of `table`.

    If it is too wide, label columns with one value move to a line above it, and text wraps. If it
    is still too wide, it is printed in blocks that each repeat the label columns.
    """
    width = get_output_width()
    columns = [
        _Column(heading, [row[index] for row in table.rows])
        for index, heading in enumerate(table.headings)
    ]
    if _sum_widths([column.full_width for column in columns]) <= width:
        return _print_block(columns, width)
    labels = columns[: table.label_count]
    if table.label_count is None:
        labels = list(takewhile(lambda column: not column.is_numeric, columns[:-1]))
    values = columns[len(labels) :]
    if constants := [column for column in labels if len(set(column.cells)) == 1]:
        line = "; ".join(f"{' '.join(x.heading.split())}: {x.cells[0]}" for x in constants)
        print_paragraph(line)
    labels = [column for column in labels if column not in constants]
    for index, block in enumerate(_split_columns(labels, values, width)):
        if index:
            print()
        _print_block(block, width)


def _sum_widths(widths: Sequence[int]) -> int:
    return sum(widths) + _GAP_WIDTH * (len(widths) - 1)


def _fits(columns: Sequence[_Column], text_width: int, width: int) -> bool:
    return _sum_widths([column.compute_width(text_width) for column in columns]) <= width


def _compute_widths(columns: Sequence[_Column], width: int) -> list[int]:
    """Return the widths at which `columns` fit in `width` with the least wrapping."""
    if _sum_widths(widths := [column.full_width for column in columns]) <= width:
        return widths
    text_width = next((limit for limit in range(width, 1, -1) if _fits(columns, limit, width)), 1)
    return [column.compute_width(text_width) for column in columns]


def _split_columns(
    labels: list[_Column], values: list[_Column], width: int
) -> Iterator[list[_Column]]:
    """Yield blocks of `labels` and as many of `values` as fit in `width`, but at least one."""
    block: list[_Column] = []
    for column in values:
        if block and not _fits([*labels, *block, column], _MIN_TEXT_WIDTH, width):
            yield labels + block
            block = []
        block.append(column)
    yield labels + block


def _print_block(columns: Sequence[_Column], max_width: int) -> None:
    def format_cell(text: str, width: int) -> Text:
        """Break a list of modalities that exceeds `width` between their names."""
        is_long_list = cell_len(text) > width and " " not in text
        return Text(text.replace("+", "+\n") if is_long_list else text)

    table, widths = Table(box=None, pad_edge=False), _compute_widths(columns, max_width)
    for column, width in zip(columns, widths, strict=True):
        justify: JustifyMethod = "right" if column.is_numeric else "left"
        table.add_column(Text(column.heading), width=width, overflow="fold", justify=justify)
    for row in zip(*(column.cells for column in columns), strict=True):
        table.add_row(*map(format_cell, row, widths, strict=True))
    Console(width=_sum_widths(widths) + _GAP_WIDTH).print(table)
