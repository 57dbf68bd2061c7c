"""HTML tables with a bar in each cell: scores, per-task differences and stage durations."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from ..artifacts.results import Result
from ..artifacts.scores import CONFIDENCE, Score
from ..recipes.tasks import ALL_TASKS
from ..utils.text import pluralize
from .comparison_tables import select_primary_score
from .statistics import MethodScores, SeedSummary, pair_with_baselines
from .text_table import format_modalities

MAX_COLUMNS = 4


@dataclass(frozen=True)
class Heading:
    """A row or column heading, with `prefix` above `text` and `note` below it."""

    text: str
    note: str = ""
    is_control: bool = False
    prefix: str = ""


@dataclass(frozen=True)
class Cell:
    """A grid cell. `value` determines the bar and its error bar, and `text` is its label."""

    value: SeedSummary
    text: str
    notes: Sequence[str] = ()
    is_transfer: bool = False


Cells = Mapping[tuple[Heading, Heading], Cell]
"""Cells by (row heading, column heading)."""


class Grid:
    """A table of `cells`, transposed if it would be too wide, whose bars share one scale.

    The scale includes 0, and also 100% if `score` is a percentage.
    """

    def __init__(self, title: str, caption: str, cells: Cells, score: Score | None = None) -> None:
        rows, columns = (list(dict.fromkeys(headings)) for headings in zip(*cells, strict=True))
        if len(columns) > max(len(rows), MAX_COLUMNS):
            rows, columns, cells = columns, rows, {(b, a): x for (a, b), x in cells.items()}
        self.title, self.caption = title, caption
        self.rows, self.columns, self.cells = rows, columns, cells
        values: list[float] = [0, 1] if score and score.scale == 100 else [0]
        for cell in cells.values():
            values += [cell.value.mean, cell.value.low or 0, cell.value.high or 0]
        self._low, self._span = min(values), (max(values) - min(values)) or 1

    def format_bar_css(self, start: float, end: float) -> str:
        """Return the CSS position of a bar that spans the values `start` to `end`."""
        left, width = (min(start, end) - self._low) / self._span, abs(end - start) / self._span
        return f"left:{left:.1%};width:{width:.1%}"


def build_score_grids(entries: Sequence[MethodScores], runs: Mapping[str, Result]) -> list[Grid]:
    """Build a train-by-test matrix per evaluation setup, and per-task grids for any suites."""
    suites = {entry.run for entry in entries if entry.world == ALL_TASKS}
    per_task = [entry for entry in entries if entry.run in suites and entry.world != ALL_TASKS]
    overall = [entry for entry in entries if entry.run not in suites or entry.world == ALL_TASKS]
    grids = [
        _build_matrix([entry for entry in overall if entry.evaluation_key == key], runs)
        for key in dict.fromkeys(entry.evaluation_key for entry in overall)
    ]
    return grids + (_build_task_grids(per_task, runs) if per_task else [])


def _build_cell(summary: SeedSummary, score: Score, *notes: str, is_transfer: bool = False) -> Cell:
    if interval := summary.format_interval(score):
        notes = (interval, *notes)
    return Cell(summary, score.format_value(summary.mean), notes, is_transfer)


def _build_heading(entry: MethodScores, runs: Mapping[str, Result], *notes: str) -> Heading:
    if entry.train:
        notes = (f"trained on {format_modalities(entry.train)}", *notes)
    if len(runs) > 1 and not entry.is_control:
        return Heading(entry.run, ", ".join([entry.method, entry.protocol, *notes]))
    notes = (entry.run, *notes) if len(runs) > 1 else notes
    return Heading(entry.method, ", ".join(notes), entry.is_control)


def _deduplicate_controls(entries: Sequence[MethodScores]) -> list[MethodScores]:
    """Move the controls to the end, and merge those with identical scores in several runs."""
    controls: dict[str, MethodScores] = {}
    for entry in (entry for entry in entries if entry.is_control):
        key = [entry.evaluation_key, entry.method, entry.train, entry.test, entry.scores]
        controls.setdefault(repr([key, entry.published and entry.run]), entry)
    methods = [entry for entry in entries if not entry.is_control]
    return methods + sorted(controls.values(), key=lambda entry: not entry.test)


def _build_matrix(entries: Sequence[MethodScores], runs: Mapping[str, Result]) -> Grid:
    score, cells = select_primary_score(entries), {}
    entries = _deduplicate_controls([entry for entry in entries if score.key in entry.scores])
    tests = list(dict.fromkeys(entry.test for entry in entries if entry.test)) or [()]
    seed_counts = {len(entry.scores[score.key]) for entry in entries}
    for entry in entries:
        summary, notes = entry.summarize_for_display(score.key), []
        if len(seed_counts) > 1 or entry.failed_seeds:
            failed = f", {entry.failed_seeds} failed" if entry.failed_seeds else ""
            notes.append(f"{pluralize(summary.seed_count, 'seed')}{failed}")
        if published := entry.published.get(score.key):
            notes.append(f"{entry.source}: {score.format_value(published.mean, published.sd)}")
        is_transfer = entry.is_transfer and not entry.is_control
        # The random policy uses no sensor, so its score applies to every test set.
        for test in [entry.test] if entry.test else tests:
            key = _build_heading(entry, runs), Heading(" + ".join(test) or "-", prefix="tested on")
            cells[key] = _build_cell(summary, score, *notes, is_transfer=is_transfer)

    seeds = pluralize(max(seed_counts), "seed") if len(seed_counts) == 1 else "Each seed"
    caption = f"{seeds}, with {pluralize(entries[0].episodes, 'episode')} per cell."
    if max(seed_counts) > 1:
        caption += f" Cells show the mean and {CONFIDENCE:.0%} confidence interval across seeds."
    if any(cell.value.seed_count == 1 and cell.value.low is not None for cell in cells.values()):
        caption += f" With one seed, the range is the {CONFIDENCE:.0%} interval over episodes."
    if any(cell.is_transfer for cell in cells.values()):
        caption += " Highlighted cells are tests on sensors that the policy was not trained on."
    return Grid(f"{entries[0].world}: {score.name} {score.unit}", caption, cells, score)


def _build_task_grids(entries: Sequence[MethodScores], runs: Mapping[str, Result]) -> list[Grid]:
    score, cells = select_primary_score(entries), {}
    entries = [entry for entry in entries if score.key in entry.scores]
    show_test = len({entry.test for entry in entries if entry.test}) > 1
    # In a study, each run's untrained control would double the number of columns.
    visible = [x for x in entries if len(runs) == 1 or not (x.test and x.is_control)]
    for entry in _deduplicate_controls(visible):
        notes = [f"tested on {format_modalities(entry.test)}"] if show_test and entry.test else []
        key = Heading(entry.world), _build_heading(entry, runs, *notes)
        cells[key] = _build_cell(entry.summarize_score(score.key), score)
    caption = "Means across seeds."
    if score.key == "normalised":
        caption += " A task's random reference score maps to 0, and its best reference to 100."
    grids = [Grid(f"Each task: {score.name} {score.unit}", caption, cells, score)]

    differences = {}
    for entry, baseline in pair_with_baselines([x for x in entries if not x.is_control]):
        if difference := entry.compute_difference(baseline, score.key):
            column = Heading(entry.run, f"minus {baseline.run}, on {format_modalities(entry.test)}")
            differences[Heading(entry.world), column] = _build_cell(difference, score)
    if differences:
        title = f"Each task: differences in {score.name} {score.unit}"
        grids.append(Grid(title, "Paired by seed, against the first run.", differences))
    return grids


def build_duration_grid(runs: Mapping[str, Result]) -> Grid | None:
    """Build the grid of mean wall-clock time per stage, or return None if `runs` have no stages."""
    cells = {}
    for name, run in runs.items():
        seconds: dict[str, dict[int, float]] = {x.name: defaultdict(float) for x in run.stages}
        for stage in (stage for stage in run.stages if not stage.cached):
            seconds[stage.name][stage.seed] += stage.seconds
        for stage_name, by_seed in seconds.items():
            mean = fmean(by_seed.values()) if by_seed else 0
            text = _format_duration(mean) if by_seed else "cached"
            cells[Heading(stage_name), Heading(name)] = Cell(SeedSummary(len(by_seed), mean), text)
    caption = "Mean wall-clock time per seed, excluding seeds that loaded the stage from the cache."
    return Grid("Time per stage", caption, cells) if cells else None


def _format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
