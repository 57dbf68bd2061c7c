"""Options, argument parsing and output helpers shared by the commands."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option, echo

import modalbridge as mb

if TYPE_CHECKING:
    from ..reporting.contents import ReportSource
    from ..reporting.text_table import TextTable

Overrides = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Override a key, as in agent.steps=50000."),
]
Seeds = Annotated[str | None, Option(metavar="0,1,2", help="Seeds to run instead of the recipe's.")]
Seed = Annotated[int | None, Option(help="Seed of the policy. Default: the run's first.")]
PluginFiles = Annotated[
    list[str] | None,
    Option("--plugin", metavar="FILE.py", help="A file or module that the run may import."),
]


def parse_overrides(overrides: list[str] | None, seeds: str | None = None) -> dict[str, Any]:
    """Parse the `--set` `overrides` and the `--seeds` string into values by dotted key."""
    from ..recipes.files import parse_override

    values = dict(map(parse_override, overrides or []))
    if seeds is not None:
        try:
            values["seeds"] = [int(seed) for seed in seeds.split(",")]
        except ValueError:
            raise mb.InputError(
                f"--seeds {seeds}: expected integers, as in --seeds 0,1,2."
            ) from None
    return values


def print_result(name: str, result: mb.Result) -> None:
    """Print the detail tables, scores and verdict of `result`, for the run called `name`."""
    from ..reporting.contents import build_detail_tables
    from ..reporting.score_table import build_score_table
    from ..reporting.terminal import print_paragraph, print_table

    print_text_tables(build_detail_tables(name, result))
    if result.rows:
        print_table(table := build_score_table(result.rows + result.constant_rows))
        echo()
        print_paragraph(table.title)
        echo()
    if result.rows or result.offline_scores:
        print_verdicts([result])


def print_verdicts(runs: Sequence[ReportSource]) -> None:
    """Print whether each of `runs` beat its controls, and the likely cause if it did not."""
    from ..reporting.contents import ReportContents
    from ..reporting.terminal import print_paragraph
    from ..reporting.verdict import find_troubleshooting_page

    for paragraph in ReportContents(runs).list_verdicts(find_troubleshooting_page().as_uri()):
        print_paragraph(paragraph)
        echo()


def print_report_path(directory: Path) -> None:
    """Print the path of the HTML report in `directory`, if there is one."""
    from ..reporting.report_marker import PAGE_FILE, has_report_page

    if has_report_page(directory):
        echo(f"Open {directory / PAGE_FILE} in a browser.")


def print_text_tables(tables: Iterable[TextTable]) -> None:
    """Print each of `tables` that is not empty, under its title."""
    from ..reporting.terminal import print_paragraph, print_table

    for table in tables:
        if table.rows:
            print_paragraph(table.title)
            echo()
            print_table(table)
            echo()


def print_rows(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print `rows` as aligned columns under `headings`."""
    from ..reporting.terminal import print_table
    from ..reporting.text_table import TextTable

    print_table(TextTable("", headings, rows, label_count=0))


def parse_names(text: str) -> list[str]:
    """Split `text` at commas, or at plus signs as in result tables, and drop duplicates."""
    return list(dict.fromkeys(name.strip() for name in text.replace("+", ",").split(",")))


def build_registry(files: list[str] | None) -> mb.Registry:
    """Return the installed plugins' registry, allowing the `--plugin` `files` or modules."""
    registry = mb.Registry.installed()
    for file in files or []:
        registry.allow(file)
    return registry
