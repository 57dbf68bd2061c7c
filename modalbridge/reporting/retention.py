"""Retention: the fraction of the training modalities' gain over random that a test keeps."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..artifacts.audit import CONSTANT_METHOD
from ..artifacts.scores import Score
from .statistics import MethodScores, compute_episode_interval, is_higher, select_comparison_score
from .text_table import TextTable, build_run_table, format_modalities

RETENTION = Score("retention", "retention", "", 1, 2)
_HEADINGS = [
    *("run", "world", "protocol", "method", "tested on", "score"),
    *("test", "retention", "training sensors", "random", "constant"),
]


def _iter_groups(entries: Sequence[MethodScores]) -> Iterator[tuple[list[MethodScores], Score]]:
    """Yield the `entries` of each run and world, with the score that compares them."""
    groups: dict[tuple[str, str], list[MethodScores]] = {}
    for entry in entries:
        groups.setdefault((entry.run, entry.world), []).append(entry)
    for group in groups.values():
        if score := select_comparison_score(group):
            yield group, score


def _find_method(group: Sequence[MethodScores], method: str) -> MethodScores | None:
    return next((entry for entry in group if entry.method == method), None)


def _find_reference(group: Sequence[MethodScores], entry: MethodScores) -> MethodScores | None:
    """Return the teacher in `group`, or else the method of `entry` on its training modalities."""
    on_training = [other for other in group if other.test == entry.train]
    return _find_method(group, "teacher") or _find_method(on_training, entry.method)


def add_retention(entries: Sequence[MethodScores]) -> None:
    """Add (test - random) / (reference - random) to the `scores` of `entries`, by seed.

    A seed is omitted unless its reference is significantly above random over episodes.
    """
    for group, score in _iter_groups(entries):
        for entry in (entry for entry in group if entry.train):
            reference, random = _find_reference(group, entry), _find_method(group, "random")
            if reference and random and reference is not entry:
                retentions = dict(_iter_retentions(entry, reference, random, score))
                entry.scores |= {RETENTION.key: retentions} if retentions else {}


def _iter_retentions(
    entry: MethodScores, reference: MethodScores, random: MethodScores, score: Score
) -> Iterator[tuple[int, float]]:
    references, randoms = (
        {row["seed"]: compute_episode_interval([row], score) for row in x.rows}
        for x in (reference, random)
    )
    for seed, value in entry.scores[score.key].items():
        high, low = references.get(seed), randoms.get(seed)
        if high and low and high.low is not None and is_higher(high, low):
            yield seed, (value - low.mean) / (high.mean - low.mean)


def build_retention_table(entries: Sequence[MethodScores], is_overview: bool = False) -> TextTable:
    """Build a row for each of `entries` that has a retention.

    If `is_overview`, the other tests of each run's main method get a row too, except for one that
    is the reference of another row.
    """
    rows = []
    for group, score in _iter_groups(entries):
        tests = [entry for entry in group if not entry.is_control]
        tests = [entry for entry in tests if _find_reference(group, entry) is not entry] or tests
        for entry in group:
            if RETENTION.key in entry.scores or (is_overview and entry in tests):
                rows.append(_format_row(group, entry, score))
    title = "Retention, (test - random) / (training sensors - random), as mean ± sd over seeds"
    run_count = len({entry.run for entry in entries})
    table = build_run_table(title, _HEADINGS, rows, _HEADINGS.index("test"), run_count)
    return replace(table, is_overview=is_overview)


def _format_row(group: Sequence[MethodScores], entry: MethodScores, score: Score) -> list[str]:
    reference = _find_reference(group, entry)
    controls = [_find_method(group, method) for method in ("random", CONSTANT_METHOD)]
    test, *others = [
        score.format_seed_scores(list(x.scores[score.key].values()), x is entry) if x else "-"
        for x in (entry, None if reference is entry else reference, *controls)
    ]
    retentions = list(entry.scores.get(RETENTION.key, {}).values())
    retention = RETENTION.format_seed_scores(retentions)
    if 0 < len(retentions) < len(entry.rows):
        retention += f" ({len(retentions)} of {len(entry.rows)} seeds)"
    labels = [entry.run, entry.world, entry.protocol, entry.method, format_modalities(entry.test)]
    return [*labels, score.short_name, test, retention, *others]
