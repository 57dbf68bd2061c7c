"""Notebook HTML views of results: unstyled tables that inherit the notebook's CSS."""

from ..artifacts.results import Result, render_notebook_html
from ..artifacts.study_results import StudyResult
from .contents import ReportContents, build_detail_tables
from .page import render_template
from .score_table import build_score_table
from .text_table import TextTable
from .verdict import TROUBLESHOOTING_PAGE

# `mb.Result` is imported through this module, so that its view is always registered.
__all__ = ["Result"]


@render_notebook_html.register
def _render_run(result: Result) -> str:
    tables = [build_score_table(result.rows + result.constant_rows)] if result.rows else []
    tables += build_detail_tables(result.folder.resolve().name, result)
    return _render_tables(tables, ReportContents(result))


@render_notebook_html.register
def _render_study(result: StudyResult) -> str:
    contents = ReportContents(result)
    return _render_tables(contents.build_tables(), contents)


def _render_tables(tables: list[TextTable], contents: ReportContents) -> str:
    verdicts = contents.list_verdicts(f"docs/{TROUBLESHOOTING_PAGE}")
    return render_template("notebook.html", tables=tables, verdicts=verdicts)
