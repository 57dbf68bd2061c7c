"""Learning curves from each seed's `metrics.jsonl`."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from statistics import fmean

from .charts import Chart, Series, build_line_chart

BIN_COUNT = 50
_SCORES = {"win_rate": ("wins in training (%)", 100), "return": ("return in training", 1)}

Metrics = dict[tuple[str, str], Series]
"""Series by (stage, metric name)."""


def read_metrics(files: Sequence[Path]) -> Metrics:
    """Average the metrics of `files`, one per seed, into `BIN_COUNT` shared bins of steps.

    Binning aligns seeds that logged at different steps.
    """
    seeds, metrics = list(map(_read_seed_metrics, files)), Metrics()
    for key in dict.fromkeys(key for seed in seeds for key in seed):
        curves = [seed[key] for seed in seeds if key in seed]
        last_step = max(points[-1][0] for points in curves) or 1
        series: dict[float, list[float]] = defaultdict(list)
        step_by_bin: dict[int, int] = {}
        for points in curves:
            binned = [(math.ceil(step / last_step * BIN_COUNT), step, y) for step, y in points]
            for bin_index, group in groupby(binned, itemgetter(0)):
                _, steps, values = zip(*group, strict=True)
                series[step_by_bin.setdefault(bin_index, steps[-1])].append(fmean(values))
        metrics[key] = series
    return metrics


def _read_seed_metrics(file: Path) -> dict[tuple[str, str], list[tuple[int, float]]]:
    """Read the first occurrence of each stage. Later occurrences are the training of controls."""
    curves: dict[tuple[str, str], list[tuple[int, float]]] = {}
    records, seen_stages = map(json.loads, file.read_bytes().splitlines()), set()
    for stage, group in groupby(records, lambda record: str(record.pop("stage"))):
        for record in [] if stage in seen_stages else group:
            step = int(record.pop("step"))
            for name, value in record.items():
                points = curves.setdefault((stage, name), [])
                if not points or step > points[-1][0]:
                    points.append((step, float(value)))
        seen_stages.add(stage)
    return curves


def build_score_charts(metrics: Mapping[str, Metrics], worlds: Mapping[str, str]) -> list[Chart]:
    """Plot the training episode scores per world. `metrics` and `worlds` are keyed by run name."""
    charts = []
    for world in dict.fromkeys(worlds.values()):
        for key, (title, scale) in _SCORES.items():
            series = {
                run: {x: [scale * y for y in ys] for x, ys in logged["agent", key].items()}
                for run, logged in metrics.items()
                if worlds.get(run) == world and ("agent", key) in logged
            }
            charts.append(build_line_chart(f"{world}: {title}", "agent steps", series, [*metrics]))
    return [chart for chart in charts if chart]


def build_metric_charts(metrics: Metrics) -> tuple[list[Chart], list[Chart]]:
    """Plot `metrics` other than episode scores. Names such as a/x and a/y share a chart.

    Returns:
        The total loss chart of each supervised stage, and all other charts.
    """
    groups: dict[tuple[str, str], dict[str, Series]] = defaultdict(dict)
    for (stage, name), values in metrics.items():
        if stage != "agent" or name not in _SCORES:
            groups[stage, name.partition("/")[0]][name] = values
    losses, others, seen_stages = list[Chart](), list[Chart](), {"agent"}
    for (stage, name), series in groups.items():
        title = stage if name == stage else f"{stage}: {name}"
        if chart := build_line_chart(title, "agent steps" if stage == "agent" else "steps", series):
            (others if stage in seen_stages else losses).append(chart)
        seen_stages.add(stage)
    return losses, others
