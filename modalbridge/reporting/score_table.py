"""The table of one run's scores, aggregated across seeds."""

from collections.abc import Sequence

from ..artifacts.scores import (
    CONFIDENCE,
    SCORES,
    ResultRow,
    Score,
    filter_fault_free_rows,
    group_rows_by_condition,
)
from .statistics import compute_episode_interval
from .text_table import TextTable, format_score, format_train_test


def build_score_table(records: Sequence[ResultRow]) -> TextTable:
    """Build a row per method, train set and test set from the fault-free `records`.

    With one seed, the first score is followed by its confidence interval over episodes.
    """
    keys = ["world", "protocol", "method"][len({record["world"] for record in records}) < 2 :]
    scores = [x for x in SCORES.values() if x.collect_values(records)]
    groups, rows = group_rows_by_condition(filter_fault_free_rows(records)), []
    for group in groups:
        labels = [str(group[0].get(key)) for key in keys] + format_train_test(group[0])
        rows.append(labels + [format_score(group, score) for score in scores])
    label_headings = [*keys, "trained\non", "tested\non"]
    headings = [*label_headings, *(f"{x.name}\n{x.unit}" for x in scores)]
    intervals = [_format_episode_interval(group, score) for score in scores[:1] for group in groups]
    if any(intervals):
        index = len(label_headings) + 1
        headings.insert(index, f"{CONFIDENCE:.0%} interval\nover episodes")
        for row, interval in zip(rows, intervals, strict=True):
            row.insert(index, interval or "-")
    return TextTable(format_caption(records), headings, rows, len(label_headings))


def _format_episode_interval(records: Sequence[ResultRow], score: Score) -> str:
    if len(records) > 1 or not score.collect_values(records):
        return ""
    return compute_episode_interval(records, score).format_interval(score)


def format_caption(records: Sequence[ResultRow]) -> str:
    """Return the score table's caption: the world, episode count and seeds of `records`."""
    if not records:
        return "The protocol produced no result rows."
    seeds = sorted({record["seed"] for record in records})
    aggregation = f"Mean ± standard deviation over {len(seeds)} seeds"
    return (
        f"{records[-1]['world']}, {records[0]['episodes']:,} episodes for each row "
        f"and seed. {aggregation if len(seeds) > 1 else f'Seed {seeds[0]}'}."
    )
