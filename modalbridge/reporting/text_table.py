"""A table of strings, independent of the output format, and the formatting of its cells."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

from ..artifacts.scores import ResultRow, Score


@dataclass(frozen=True)
class TextTable:
    """A titled table. Each of `rows` has one cell per entry of `headings`.

    Attributes:
        label_count: The number of leading columns that identify a row. None selects those before
            the first numeric column.
        has_messages: Whether the last column is free text, which can quote recipe values.
        is_overview: Whether it summarizes the other tables, so that a terminal prints it last.
    """

    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    label_count: int | None = None
    has_messages: bool = False
    is_overview: bool = False


def build_run_table(
    title: str,
    headings: Sequence[str],
    rows: Sequence[Sequence[str]],
    label_count: int,
    run_count: int,
) -> TextTable:
    """Build a table whose first two columns, run and world, appear only where they are needed.

    The run is omitted if the report's `run_count` is 1, and the world unless a run has several.
    """
    has_suite = len({tuple(row[:2]) for row in rows}) > len({row[0] for row in rows})
    is_shown = [run_count > 1, has_suite]
    headings, *rows = ([*compress(row, is_shown), *row[2:]] for row in [headings, *rows])
    return TextTable(title, headings, rows, label_count - is_shown.count(False))


def format_modalities(names: Sequence[str]) -> str:
    """Format modality `names` as a table cell: "image+sound", or "-" if there are none."""
    return "+".join(names) or "-"


def format_train_test(record: ResultRow) -> list[str]:
    """Format the train and test modalities of `record` as two table cells."""
    return [format_modalities(record["train"]), format_modalities(record["test"])]


def format_score(records: Sequence[ResultRow], score: Score, show_sd: bool = True) -> str:
    """Format the mean of `score` over `records`, with its standard deviation if `show_sd`."""
    values = score.collect_values(records)
    return score.format_seed_scores(values, show_sd)
