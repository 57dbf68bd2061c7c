"""The data behind a report: its runs, their scores across seeds, and its tables."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path

from ..artifacts.results import Result
from ..artifacts.scores import list_caveats
from ..artifacts.study_results import StudyResult
from .audit import build_audit_table, describe_audit
from .comparison_tables import iter_comparison_tables
from .curves import iter_curve_tables
from .diagnostics import (
    build_latent_table,
    build_log_table,
    build_unused_array_table,
    build_warning_table,
)
from .faults import iter_fault_tables
from .offline import describe_offline_scores, iter_offline_tables
from .retention import add_retention, build_retention_table
from .statistics import MethodScores, collect_method_scores
from .text_table import TextTable
from .verdict import build_verdict

ReportSource = str | Path | Result | StudyResult


class ReportContents:
    """The loaded `studies`, their `runs` by label, and the score `entries` of all runs.

    The label of a run is its name if that is unique, and otherwise the shortest unique suffix of
    its directory.
    """

    def __init__(self, sources: ReportSource | Sequence[ReportSource]) -> None:
        """Load `sources`, which are runs, studies or their directories, without duplicates."""
        sources = [sources] if isinstance(sources, ReportSource) else sources
        loaded = map(StudyResult.from_source, sources)
        self.studies = list({study.folder.resolve(): study for study in loaded}.values())
        self.runs: dict[str, Result] = {}
        self.entries: list[MethodScores] = []
        names = [name for study in self.studies for name in study.runs]
        directories = [run.folder.resolve() for x in self.studies for run in x.runs.values()]
        for study in self.studies:
            for name, run in study.runs.items():
                label = name if names.count(name) == 1 else _find_unique_suffix(run, directories)
                self.runs[label] = run
                self.entries += collect_method_scores(study, name, label)
        add_retention(self.entries)

    @property
    def is_empty(self) -> bool:
        """Whether no run has a finished seed."""
        return not any(run.has_finished_seeds for run in self.runs.values())

    @property
    def spans_worlds(self) -> bool:
        """Whether the runs differ in their worlds, and so need one table that has them all."""
        return len({run.rows[-1]["world"] for run in self.runs.values() if run.rows}) > 1

    def list_problems(self) -> list[str]:
        """Return a message for each failed seed and each published score that matches no entry."""
        matched = [published for entry in self.entries for published in entry.published.values()]
        unmatched = [x for study in self.studies for x in study.published if x not in matched]
        failures = [failure for study in self.studies for failure in study.failures()]
        return failures + [f"No row matches the published figure {x}." for x in unmatched]

    def list_verdicts(self, page_link: str, only_failures: bool = False) -> list[str]:
        """Return each run's caveats, audit and verdict, and then `page_link` if a test failed."""
        paragraphs, has_failures = [], False
        for label, run in self.runs.items():
            verdict = build_verdict(run, [entry for entry in self.entries if entry.run == label])
            has_failures |= bool(verdict.causes)
            prefix = f"{label}: " if len(self.runs) > 1 else ""
            offline = [] if only_failures else describe_offline_scores(run)
            paragraphs += [prefix + text for text in offline]
            paragraphs += [prefix + text for text in list_caveats(run.rows)]
            if len(self.runs) == 1 and not only_failures:  # Otherwise, the table has the roles.
                paragraphs += describe_audit(run)
            if verdict.causes or not only_failures:
                paragraphs += [prefix + text for text in verdict.findings + verdict.causes]
        return paragraphs + ([f"Troubleshooting: {page_link}"] if has_failures else [])

    def build_tables(self) -> list[TextTable]:
        """Return the report's non-empty tables, in display order."""
        problems = [[text] for text in self.list_problems()]
        scores = list(iter_comparison_tables(self.entries))
        retention = build_retention_table(self.entries, self.spans_worlds)
        tables = [
            *([retention, *scores] if self.spans_worlds else [*scores, retention]),
            *iter_offline_tables(self.runs),
            build_audit_table(self.runs),
            *iter_fault_tables(self.runs),
            *iter_curve_tables(self.runs),
            *_build_diagnostic_tables(self.runs),
            TextTable("Missing results", ["problem"], problems, has_messages=True),
        ]
        return [table for table in tables if table.rows]


def _find_unique_suffix(run: Result, directories: Sequence[Path]) -> str:
    """Return the fewest trailing components of `run.folder` that no other directory ends with."""
    parts = run.folder.resolve().parts[1:]
    others = [directory.parts[1:] for directory in directories if directory.parts[1:] != parts]
    unique_lengths = (n for n in count(1) if all(other[-n:] != parts[-n:] for other in others))
    return "/".join(parts[-next(unique_lengths) :])


def build_detail_tables(name: str, result: Result) -> list[TextTable]:
    """Return the non-empty tables that follow `result`'s score table in a terminal or notebook."""
    runs = {name: result}
    tables = [*_build_diagnostic_tables(runs), *iter_fault_tables(runs), *iter_curve_tables(runs)]
    tables += [build_audit_table(runs), build_retention_table(ReportContents(result).entries)]
    tables += iter_offline_tables(runs)
    return [table for table in tables if table.rows]


def _build_diagnostic_tables(runs: dict[str, Result]) -> list[TextTable]:
    return [
        build_log_table(runs),
        build_unused_array_table(runs),
        build_latent_table(runs),
        build_warning_table(runs),
    ]
