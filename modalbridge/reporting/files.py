"""Report output as HTML, Markdown, LaTeX and CSV, with user-supplied names escaped."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path

from ..artifacts.results import Detection, Result
from ..artifacts.scores import SCORES
from ..utils.errors import InputError
from ..utils.files import write_atomically
from .contents import ReportContents, ReportSource
from .curves import iter_curve_rows
from .faults import format_fault
from .page import render_page
from .report_marker import MARKER, PAGE_FILE, PAGE_FIRST_LINE, has_same_first_line
from .statistics import MethodScores, pair_with_baselines
from .text_table import TextTable, format_train_test

_LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "²": r"$^2$",
    "±": r"$\pm$",
    "\n": " ",
    "\r": " ",
}
# An underscore inside a word needs no escape.
_MARKDOWN_SPECIAL = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")
_LABEL_COLUMNS = ["run", "world", "protocol", "method", "train", "test"]
_SUMMARY_COLUMNS = ["score", "seeds", "mean", "sd", "low", "high"]


def write_report(
    runs: ReportSource | Sequence[ReportSource], out: str | Path | None = None, *, html: bool = True
) -> tuple[Path, list[TextTable]]:
    """Write the HTML page and the Markdown, LaTeX and CSV tables for `runs`.

    Args:
        runs: One or more runs or studies, as results or directories.
        out: The output directory. Defaults to the directory of the first of `runs`.
        html: Whether to write report.html.

    Returns:
        The output directory and the report's tables.

    Raises:
        InputError: If no seed has finished, or if a file that is not a report would be replaced.
    """
    contents = ReportContents(runs)
    if contents.is_empty:
        hint = "Run the recipe or study first."
        raise InputError(f"No seed has finished in these directories. {hint}")
    tables = contents.build_tables()
    texts = {PAGE_FILE: render_page(contents, tables)} if html else {}
    directory = Path(out).expanduser() if out else contents.studies[0].folder
    write_files(directory, texts | _render_table_files(contents, tables))
    return directory, tables


def remove_report(directory: Path) -> None:
    """Delete the generated report files in `directory`, but not user files of the same names."""
    empty_files = _render_table_files(ReportContents([]), [])
    for name, text in ({PAGE_FILE: PAGE_FIRST_LINE} | empty_files).items():
        if has_same_first_line(directory / name, text):
            (directory / name).unlink()


def _render_table_files(contents: ReportContents, tables: Sequence[TextTable]) -> dict[str, str]:
    return {
        "report.md": "\n".join([f"<!-- {MARKER} -->\n", *map(_to_markdown, tables)]),
        "report.tex": "\n".join([f"% {MARKER}", *map(_to_latex, tables)]),
        "report.csv": _to_csv(_iter_score_rows(contents.entries)),
        "report-differences.csv": _to_csv(_iter_difference_rows(contents.entries)),
        "report-curves.csv": _to_csv(iter_curve_rows(contents.runs)),
        "report-faults.csv": _to_csv(_iter_fault_rows(contents.runs)),
    }


def write_files(directory: Path, texts: Mapping[str, str]) -> None:
    """Write `texts`, keyed by file name, to `directory`, unless one would replace a user file."""
    try:
        for name, text in texts.items():
            if (path := directory / name).exists() and not has_same_first_line(path, text):
                raise InputError(f"{path} is not a report. Move it, or pass another --out.")
        for name, text in texts.items():
            write_atomically(directory / name, text.encode())
    except OSError as error:
        raise InputError(f"Cannot write to {directory}: {error.strerror}. Pass --out.") from None


def _to_markdown(table: TextTable) -> str:
    def escape_text(text: str) -> str:
        return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", " ".join(text.split()))

    def format_row(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(escape_text, cells))} |\n"

    header = format_row(table.headings) + "|---" * len(table.headings) + "|\n"
    return f"## {escape_text(table.title)}\n\n{header}{''.join(map(format_row, table.rows))}"


def _to_latex(table: TextTable) -> str:
    def escape_text(text: str) -> str:
        return re.sub(r"(?<!\w)-(?=\d)", "$-$", text.translate(str.maketrans(_LATEX_ESCAPES)))

    def format_row(cells: Sequence[str]) -> str:
        return " & ".join(map(escape_text, cells)) + r" \\"

    caption, columns = escape_text(table.title), "l" * len(table.headings)
    start = [r"\begin{table}", rf"\caption{{{caption}}}", rf"\begin{{tabular}}{{{columns}}}"]
    body = [r"\hline", format_row(table.headings), r"\hline", *map(format_row, table.rows)]
    end = [r"\hline", r"\end{tabular}", r"\end{table}"]
    return "\n".join(start + body + end) + "\n"


def _format_labels(entry: MethodScores) -> list[object]:
    modalities = map("+".join, (entry.train, entry.test))
    return [entry.run, entry.world, entry.protocol, entry.method, *modalities]


def _iter_score_rows(entries: Sequence[MethodScores]) -> Iterator[Sequence[object]]:
    extra_columns = ["episodes", "failed_seeds", "published_mean", "published_sd"]
    yield _LABEL_COLUMNS + _SUMMARY_COLUMNS + extra_columns
    for entry in entries:
        labels, counts = _format_labels(entry), [entry.episodes, entry.failed_seeds]
        for key in entry.scores:
            published = entry.published.get(key)
            reference = [published.mean, published.sd] if published else [None, None]
            yield *labels, key, *entry.summarize_score(key), *counts, *reference


def _iter_difference_rows(entries: Sequence[MethodScores]) -> Iterator[Sequence[object]]:
    yield _LABEL_COLUMNS + [f"minus_{name}" for name in _LABEL_COLUMNS] + _SUMMARY_COLUMNS
    for entry, baseline in pair_with_baselines(entries):
        for key in entry.scores:
            if difference := entry.compute_difference(baseline, key):
                yield *_format_labels(entry), *_format_labels(baseline), key, *difference


def _iter_fault_rows(runs: Mapping[str, Result]) -> Iterator[Sequence[object]]:
    """Yield the CSV header, then a row per seed and fault condition."""
    keys = ["fallback", "seed", "episodes", *SCORES, *(field.name for field in fields(Detection))]
    yield *_LABEL_COLUMNS, "sensor", "fault", "severity", *keys
    for name, run in runs.items():
        for row in (row for row in run.rows if row["fault"]):
            labels = [name, row["world"], row["protocol"], row["method"], *format_train_test(row)]
            yield *labels, *format_fault(row["fault"]), *map(row.get, keys)


def _to_csv(rows: Iterable[Sequence[object]]) -> str:
    def escape_formula(value: object) -> object:
        """Prefix a quote to a string that a spreadsheet would evaluate as a formula."""
        is_formula = isinstance(value, str) and value.startswith(tuple("=+-@\t\r"))
        return f"'{value}" if is_formula else value

    buffer = io.StringIO()
    csv.writer(buffer).writerows(map(escape_formula, row) for row in rows)
    return buffer.getvalue()
