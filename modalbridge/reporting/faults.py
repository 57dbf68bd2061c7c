"""Tables and charts of score against fault severity, per sensor and fault kind."""

from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any

from ..artifacts.results import Result
from ..artifacts.scores import ResultRow, Score, group_rows_by_condition
from .charts import Chart, build_line_chart
from .text_table import TextTable, format_modalities, format_score

_DETECTION_SCORES = [
    Score("detected", "noticed", "(%)", 100, 0),
    Score("detection_delay", "delay", "(frames)", 1, 1),
    Score("false_alarms", "false alarms", "(%)", 100, 2),
]
_HEADINGS = [
    *("protocol", "tested on", "sensor", "fault", "severity"),
    *("fallback on", "fallback off", "survivors alone"),
    *(f"{score.name} {score.unit}" for score in _DETECTION_SCORES),
]


def iter_fault_tables(runs: Mapping[str, Result]) -> Iterator[TextTable]:
    """Yield a table of fault scores for each of `runs`, or for each task of a suite."""
    for name, run in runs.items():
        score, worlds = run.main_score, dict.fromkeys(row["world"] for row in run.rows)
        for world in worlds:
            label = f"{name}, {world}" if len(worlds) > 1 else name
            records = (row for row in run.rows if row.get("fallback") and row["world"] == world)
            rows = [_format_row(run, group) for group in group_rows_by_condition(records)]
            title = f"{label}: {score.name} {score.unit} with a failing sensor"
            yield TextTable(title, _HEADINGS, rows, label_count=_HEADINGS.index("severity") + 1)


def _format_row(run: Result, records: list[ResultRow]) -> list[str]:
    first, fault = records[0], records[0]["fault"]
    no_fallback = [x for x in _find_records(run, first, first["test"], fault) if not x["fallback"]]
    groups = records, no_fallback, _find_records(run, first, first["survivors"])
    return [
        first["protocol"],
        format_modalities(first["test"]),
        *format_fault(fault),
        *(format_score(group, run.main_score) for group in groups),
        *(format_score(records, score, show_sd=False) for score in _DETECTION_SCORES),
    ]


def _find_records(
    run: Result, reference: ResultRow, test: list[str], fault: object = None
) -> list[ResultRow]:
    """Return all seeds' records for the world and method of `reference`, `test` and `fault`."""
    key = reference["world"], reference["method"], set(test), fault
    return [x for x in run.rows if (x["world"], x["method"], set(x["test"]), x["fault"]) == key]


def build_fault_charts(run: Result, world: str, score: Score) -> list[Chart]:
    """Plot `score` against severity for each test set, sensor and fault kind in `world`."""

    def extract_scores(records: list[ResultRow]) -> list[float]:
        return [value * score.scale for value in score.collect_values(records)]

    conditions: dict[tuple[str, ...], list[list[ResultRow]]] = {}
    for group in group_rows_by_condition(x for x in run.rows if x["fault"] and x["world"] == world):
        key = format_modalities(group[0]["test"]), *format_fault(group[0]["fault"])[:2]
        conditions.setdefault(key, []).append(group)
    charts = []
    for (test, sensor, kind), groups in conditions.items():
        first, series = groups[0][0], dict[str, dict[float, list[float]]]()
        fault_free = extract_scores(_find_records(run, first, first["test"]))
        for group in groups:
            name = f"fallback {'on' if group[0]['fallback'] else 'off'}"
            curve = series.setdefault(name, {0: fault_free})
            curve[(group[0]["fault"] or {})["severity"]] = extract_scores(group)
        baseline = extract_scores(_find_records(run, first, first["survivors"]))
        references = {f"{'+'.join(first['survivors'])} alone": fmean(baseline)} if baseline else {}
        title = f"{sensor} {kind}: {score.name} {score.unit}"
        charts.append(
            build_line_chart(title, f"severity, tested on {test}", series, (), references)
        )
    return [chart for chart in charts if chart]


def format_fault(fault: Any) -> list[str]:
    """Format `fault` as three cells: sensor, kind with timing, and severity."""
    subscript = f"[{fault['slice']}]" if fault["slice"] else ""
    kind = f"{fault['kind']} from frame {'-'.join(map(str, fault['onset']))}"
    kind += f" for {fault['duration']}" if fault["duration"] else ""
    kind += ", with timestamps" if fault["timestamps"] else ""
    return [f"{fault['sensor']}{subscript}", kind, f"{fault['severity']:g}"]
