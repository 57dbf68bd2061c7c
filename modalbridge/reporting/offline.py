"""The tables and the summary of offline scores, which compare actions with logged ones."""

import json
from collections.abc import Iterable, Iterator, Mapping
from statistics import fmean

from ..artifacts.offline_scores import OFFLINE_CAVEAT, OfflineScore
from ..artifacts.results import Result
from ..artifacts.scores import Score
from ..utils.text import join_names, pluralize
from .text_table import TextTable, build_run_table, format_modalities

MAX_SHOWN_OFFSETS = 4
_R2, _RMSE = Score("r2", "R²", "", 1, 3), Score("rmse", "RMSE", "", 1, 4)
_PERCENT = Score("accuracy", "accuracy", "(%)", 100, 1)


def _group_scores(scores: Iterable[OfflineScore]) -> list[list[OfflineScore]]:
    groups: dict[str, list[OfflineScore]] = {}
    for x in scores:
        groups.setdefault(json.dumps([x.method, x.test, x.fault, x.fallback]), []).append(x)
    return list(groups.values())


def _format_scores(group: list[OfflineScore], key: str, style: Score, offset: int = 0) -> str:
    values = [getattr(score, key) for score in group if score.offset == offset]
    return style.format_seed_scores([value for value in values if value is not None])


def _get_main_style(scores: Iterable[OfflineScore]) -> Score:
    return _PERCENT if any(score.accuracy is not None for score in scores) else _R2


def iter_offline_tables(runs: Mapping[str, Result]) -> Iterator[TextTable]:
    """Yield the tables of fault scores and of fault-free scores, for each kind of action."""
    for style in (_R2, _PERCENT):
        groups = [
            (name, group)
            for name, run in runs.items()
            if _get_main_style(run.offline_scores) is style
            for group in _group_scores(run.offline_scores)
        ]
        yield _build_fault_table([x for x in groups if x[1][0].fault], style, len(runs))
        yield _build_score_table([x for x in groups if not x[1][0].fault], style, len(runs))


def _build_score_table(
    groups: list[tuple[str, list[OfflineScore]]], style: Score, run_count: int
) -> TextTable:
    last = max((score.offset for _, group in groups for score in group), default=0)
    offsets = sorted({round(last * i / (MAX_SHOWN_OFFSETS - 1)) for i in range(MAX_SHOWN_OFFSETS)})
    columns = [("main_score", style, offset) for offset in offsets]
    columns += [("rmse", _RMSE, 0)] if style is _R2 else []
    headings = ["run", "world", "method", "trained\non", "tested\non"]
    for _, x, offset in columns:
        suffix = f"\n{pluralize(offset, 'step')} ahead" if offset else ""
        headings.append(f"{x.name} {x.unit}".strip() + suffix)
    rows = [
        [name, "", group[0].method, *map(format_modalities, (group[0].train, group[0].test))]
        + [_format_scores(group, *column) for column in columns]
        for name, group in groups
    ]
    title = "Offline action prediction on held-out episodes"
    return build_run_table(title, headings, rows, 5, run_count)


def _build_fault_table(
    groups: list[tuple[str, list[OfflineScore]]], style: Score, run_count: int
) -> TextTable:
    name = f"{style.name} {style.unit}".strip()
    columns = {name: ("main_score", style), f"{name}\nwithout fault": ("fault_free", style)}
    columns["detected\n(%)"], columns["false alarms\n(%)"] = (
        ("detected", _PERCENT),
        ("false_alarms", _PERCENT),
    )
    rows = []
    for run_name, group in groups:
        first, fault = group[0], group[0].fault or {}
        label = "{sensor} {kind} {severity:g}".format(**fault)
        label += f" [{fault['slice']}]" if fault["slice"] else ""
        labels = [
            run_name,
            "",
            format_modalities(first.test),
            label,
            "on" if first.fallback else "off",
        ]
        rows.append(labels + [_format_scores(group, *column) for column in columns.values()])
    headings = ["run", "world", "tested\non", "fault", "fallback", *columns]
    title = "Offline action prediction with faults injected into the held-out episodes"
    return build_run_table(title, headings, rows, 5, run_count)


def describe_offline_scores(run: Result) -> list[str]:
    """Return a sentence on the main method's offline scores and their caveat, if it has any."""
    scores = [
        x for x in run.offline_scores if not (x.fault or x.offset) and x.main_score is not None
    ]
    if not scores:
        return []
    first, style, parts, baseline = scores[0], _get_main_style(scores), [], ""
    for group in _group_scores(scores):
        value = style.format_value(fmean(x.main_score or 0 for x in group)) + "%" * (
            style is _PERCENT
        )
        if group[0].method == first.method:
            parts.append(f"{value} by {format_modalities(group[0].test)}")
        elif not group[0].test:
            baseline = f", against {value} for the {group[0].method}"
    return [
        f"Offline, on {pluralize(first.episodes, 'held-out episode')}, {first.method} had an "
        f"action {style.name} of {join_names(parts)}{baseline}.",
        OFFLINE_CAVEAT,
    ]
