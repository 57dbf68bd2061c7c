"""Tables, charts and CSV rows for the curves in `Result.curves`."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from ..artifacts.results import Curve, Result
from ..artifacts.scores import Score
from .charts import Chart, build_line_chart
from .text_table import TextTable

_CurveGroups = dict[tuple[str, str], dict[str, dict[float, list[float]]]]
"""The values of all seeds, indexed by (curve name, x label), then by run, then by x."""


def _group_curves(runs: Mapping[str, Result]) -> _CurveGroups:
    groups: _CurveGroups = {}
    for run, result in runs.items():
        for curve in result.curves:
            series = groups.setdefault((curve.name, curve.along), {}).setdefault(run, {})
            for x, (_, y) in zip(_align_positions(curve, result.curves), curve.points, strict=True):
                series.setdefault(x, []).extend([] if y is None else [y])
    return groups


def _align_positions(curve: Curve, curves: Sequence[Curve]) -> list[float]:
    """Return the x values of `curve`, averaged over the seeds in `curves` where they differ."""
    key = curve.name, curve.along, len(curve.points)
    peers = [[x for x, _ in c.points] for c in curves if (c.name, c.along, len(c.points)) == key]
    return [xs[0] if len(set(xs)) == 1 else round(fmean(xs)) for xs in zip(*peers, strict=True)]


def build_curve_charts(runs: Mapping[str, Result]) -> list[Chart]:
    """Build a chart per curve name, with a trace for each of `runs`."""
    charts = (build_line_chart(*key, x, list(runs)) for key, x in _group_curves(runs).items())
    return [chart for chart in charts if chart]


def iter_curve_tables(runs: Mapping[str, Result]) -> Iterator[TextTable]:
    """Yield a table per curve name, with each run's mean ± standard deviation across seeds."""
    for (name, x_label), by_run in _group_curves(runs).items():
        xs = sorted({x for series in by_run.values() for x in series})
        magnitudes = [abs(y) for series in by_run.values() for ys in series.values() for y in ys]
        score = Score("value", "", "", 1, decimals=1 if max(magnitudes, default=0) >= 10 else 3)
        rows = [
            [run, *(score.format_seed_scores(series.get(x, [])) for x in xs)]
            for run, series in by_run.items()
        ]
        headings = ["run", *(f"{x:,.10g}" for x in xs)]
        yield TextTable(f"{name}, by {x_label}", headings, rows)


def iter_curve_rows(runs: Mapping[str, Result]) -> Iterator[Sequence[object]]:
    """Yield the CSV header, then a row per seed and point of each curve in `runs`."""
    yield "run", "curve", "along", "seed", "at", "value"
    for run, result in runs.items():
        for curve in result.curves:
            yield from ((run, curve.name, curve.along, curve.seed, x, y) for x, y in curve.points)
