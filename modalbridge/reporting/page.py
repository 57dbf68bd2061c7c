"""HTML templates and the self-contained report page. Rendering imports no plugin code."""

import re
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from ..artifacts.offline_scores import OFFLINE_CAVEAT
from ..artifacts.results import METRICS, Result
from . import charts
from .audit import build_audit_table, describe_audit
from .comparison_tables import select_primary_score
from .contents import ReportContents
from .curves import build_curve_charts
from .diagnostics import build_latent_table, build_warning_table
from .faults import build_fault_charts
from .grids import build_duration_grid, build_score_grids
from .learning_curves import Metrics, build_metric_charts, build_score_charts, read_metrics
from .media import MEDIA_FILE, Media
from .offline import iter_offline_tables
from .redaction import Redactor, shorten_paths
from .report_marker import PAGE_FIRST_LINE
from .retention import build_retention_table
from .statistics import MethodScores
from .summary import summarize_run
from .text_table import TextTable
from .verdict import TROUBLESHOOTING_PAGE

# Base64 adds a third. These limits keep a page under 5 MB, including a study's charts.
MAX_RUN_MEDIA_BYTES, MAX_STUDY_MEDIA_BYTES = 3_000_000, 2_000_000

_DATA_URI = re.compile(r"data:\w+/\w+;base64,")


def _finalize_expression(value: object) -> object:
    """Shorten the paths in each template expression. The output of a macro is already final."""
    is_final = hasattr(value, "__html__") or _DATA_URI.match(str(value))
    return value if is_final else shorten_paths(str(value))


_ENVIRONMENT = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    finalize=_finalize_expression,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.globals["charts"] = charts


def render_template(name: str, **context: object) -> str:
    """Render the template file `name` with the variables in `context`."""
    return _ENVIRONMENT.get_template(name).render(context)


class RunView:
    """The template data of the run `name`, loaded from its directory.

    Attributes:
        problems: A message for each corrupt file, and for each media part that failed.
        seed: The seed that `media` come from, or None if no seed has a media file.
    """

    def __init__(
        self, name: str, result: Result, entries: Sequence[MethodScores], redactor: Redactor
    ) -> None:
        self.name, self.result, self.has_omitted_media = name, result, False
        self.problems: list[str] = []
        self.recipe, self.description, self.metrics, self.media = "", "", Metrics(), Media()
        with self._record_corruption("recipe.toml"):
            if (path := result.folder / "recipe.toml").is_file():
                self.recipe = redactor.redact_recipe(path.read_text("utf-8"))
                self.description = tomllib.loads(self.recipe).get("description", "")
        with self._record_corruption(METRICS):
            self.metrics = read_metrics(list(self._find_seed_files(METRICS).values()))
        media_files = self._find_seed_files(MEDIA_FILE)
        self.seed = next(iter(media_files), None)
        if self.seed is not None:
            with self._record_corruption(MEDIA_FILE):
                self.media = Media.model_validate_json(media_files[self.seed].read_bytes())
        self.problems += self.media.problems
        for sample in self.media.samples:
            for file in (x for x in sample.true + sample.generated if x.kind == "text/plain"):
                file.content = redactor.redact_text(file.text).encode()

        self.world = entries[-1].world if entries else ""
        self.headline, self.notes = summarize_run(result, entries)
        self.audit = describe_audit(result)
        self.losses, self.other_metrics = build_metric_charts(self.metrics)
        self.faults = []
        if overall := [entry for entry in entries if entry.world == self.world]:
            self.faults = build_fault_charts(result, self.world, select_primary_score(overall))

    @contextmanager
    def _record_corruption(self, file_name: str) -> Iterator[None]:
        try:
            yield
        except OSError, ValueError, KeyError, TypeError, AttributeError:
            self.problems.append(f"{file_name} is corrupt. Restore it, or rerun the recipe.")

    def _find_seed_files(self, file_name: str) -> dict[int, Path]:
        directory, seeds = self.result.folder, self.result.finished_seeds
        paths = {seed: directory / f"seed-{seed}" / file_name for seed in seeds}
        return {seed: path for seed, path in paths.items() if path.is_file()}

    @property
    def has_media(self) -> bool:
        """Whether the run has a clip or generated samples, including omitted ones."""
        return bool(self.media.clip or self.media.samples or self.has_omitted_media)


def render_page(contents: ReportContents, tables: Sequence[TextTable]) -> str:
    """Return the HTML of report.html for `contents`, with `tables` in its Tables section."""
    redactor = Redactor(contents.studies)
    runs = [
        RunView(name, result, [entry for entry in contents.entries if entry.run == name], redactor)
        for name, result in contents.runs.items()
        if result.has_finished_seeds
    ]
    _limit_media_size(runs)
    problems = [f"{run.name}: {problem}" for run in runs for problem in run.problems]
    warnings: dict[tuple[str, str], list[Sequence[str]]] = {}
    for name, _, stage, *seed_and_text in _redact_table(
        build_warning_table(contents.runs), redactor
    ).rows:
        warnings.setdefault((name, stage), []).append(seed_and_text)
    worlds = {run.name: run.world for run in runs}
    names = [study.folder.resolve().name for study in contents.studies]
    return f"{PAGE_FIRST_LINE}\n" + render_template(
        "page.html",
        title=names[0] if len(names) == 1 else f"{len(contents.runs)} runs",
        runs=runs,
        multiple_seeds=any(len(run.result.seeds) > 1 for run in runs),
        problems=[redactor.redact_text(text) for text in contents.list_problems() + problems],
        failures=contents.list_verdicts(f"docs/{TROUBLESHOOTING_PAGE}", only_failures=True),
        warnings=warnings,
        scores=build_score_grids(contents.entries, contents.runs),
        retention=build_retention_table(contents.entries, contents.spans_worlds),
        offline=[table for table in iter_offline_tables(contents.runs) if table.rows][::-1],
        offline_caveat=OFFLINE_CAVEAT,
        audit=build_audit_table(contents.runs),
        latent_check=build_latent_table(contents.runs),
        learning_curves=build_score_charts({run.name: run.metrics for run in runs}, worlds),
        curves=build_curve_charts(contents.runs),
        durations=build_duration_grid(contents.runs),
        tables=[_redact_table(table, redactor) for table in tables],
    )


def _redact_table(table: TextTable, redactor: Redactor) -> TextTable:
    if not table.has_messages:
        return table
    return replace(table, rows=[[*row[:-1], redactor.redact_text(row[-1])] for row in table.rows])


def _limit_media_size(runs: Sequence[RunView]) -> None:
    """Remove each clip or sample that exceeds the remaining byte budget, in the order of `runs`."""
    remaining_bytes = MAX_RUN_MEDIA_BYTES if len(runs) == 1 else MAX_STUDY_MEDIA_BYTES

    def reserve_bytes(run: RunView, size: int) -> bool:
        nonlocal remaining_bytes
        if size > remaining_bytes:
            run.has_omitted_media = True
            return False
        remaining_bytes -= size
        return True

    for run in runs:
        if run.media.clip and not reserve_bytes(run, len(run.media.clip.content)):
            run.media.clip = None
        run.media.samples = [
            sample
            for sample in run.media.samples
            if reserve_bytes(run, sum(len(file.content) for file in sample.true + sample.generated))
        ]
