"""Tables that compare methods: scores, paired differences and train-by-test matrices."""

from collections.abc import Iterator, Sequence

from ..artifacts.scores import CONFIDENCE, SCORES, Score
from .statistics import MethodScores, SeedSummary, pair_with_baselines
from .text_table import TextTable, format_modalities

_LABEL_HEADINGS = ["run", "protocol", "method", "trained on", "tested on"]
_SUMMARY_HEADINGS = ["mean ± sd", f"{CONFIDENCE:.0%} interval", "seeds"]


def iter_comparison_tables(entries: Sequence[MethodScores]) -> Iterator[TextTable]:
    """Yield the score, difference and matrix tables for each world in `entries`."""
    for world in dict.fromkeys(entry.world for entry in entries):
        group = [entry for entry in entries if entry.world == world]
        primary = select_primary_score(group)
        yield from (_build_score_table(world, group, score) for score in _select_scores(group))
        yield _build_difference_table(world, group, primary)
        yield from _iter_matrices(world, group, primary)


def _select_scores(entries: Sequence[MethodScores]) -> list[Score]:
    """Return the default scores and those with a published value. The CSV files have them all."""
    available = {key for entry in entries for key in entry.scores}
    has_wins = "win_rate" in available
    keys = ["win_rate", "discounted_return"] if has_wins else ["return", "reward_per_step"]
    for suite_keys in ["normalised"], ["capped_mean", "median"]:
        keys = suite_keys if suite_keys[0] in available else keys
    published = [key for entry in entries for key in entry.published]
    return [SCORES[key] for key in dict.fromkeys(keys + published)]


def select_primary_score(entries: Sequence[MethodScores]) -> Score:
    """Return the score to plot for `entries`.

    Reward per step is not a default, because it is constant in envs such as CartPole.
    """
    published = [key for entry in entries for key in entry.published]
    keys = ["capped_mean", "normalised", "win_rate", *published, "return"]
    return SCORES[next(key for key in keys if any(key in entry.scores for entry in entries))]


def _format_labels(entry: MethodScores) -> list[str]:
    modalities = map(format_modalities, (entry.train, entry.test))
    return [entry.run, entry.protocol, entry.method, *modalities]


def _format_summary(summary: SeedSummary, score: Score) -> list[str]:
    interval = summary.format_interval(score)
    interval += " (episodes)" if interval and summary.seed_count == 1 else ""
    return [score.format_value(summary.mean, summary.sd), interval or "-", str(summary.seed_count)]


def _build_score_table(world: str, entries: Sequence[MethodScores], score: Score) -> TextTable:
    entries = [entry for entry in entries if score.key in entry.scores]
    source = ", ".join(dict.fromkeys(x.source for x in entries if score.key in x.published))
    rows = []
    for entry in entries:
        row = _format_labels(entry) + _format_summary(entry.summarize_for_display(score.key), score)
        if entry.failed_seeds:
            row[-1] += f" ({entry.failed_seeds} failed)"
        if source:
            published = entry.published.get(score.key)
            row.append(score.format_value(published.mean, published.sd) if published else "-")
        rows.append(row)
    headings = [*_LABEL_HEADINGS, *_SUMMARY_HEADINGS, *([source] if source else [])]
    return TextTable(f"{world}: {score.name} {score.unit}", headings, rows)


def _build_difference_table(world: str, entries: Sequence[MethodScores], score: Score) -> TextTable:
    rows = [
        [*_format_labels(entry), f"{baseline.run} {baseline.method}", *_format_summary(diff, score)]
        for entry, baseline in pair_with_baselines(entries)
        if (diff := entry.compute_difference(baseline, score.key))
    ]
    title = f"{world}: differences in {score.name} {score.unit}, paired by seed"
    return TextTable(title, [*_LABEL_HEADINGS, "minus", *_SUMMARY_HEADINGS], rows)


def _iter_matrices(world: str, entries: list[MethodScores], score: Score) -> Iterator[TextTable]:
    """Yield a matrix per method with several train and test sets, and one run per train set."""
    for protocol, method in dict.fromkeys((entry.protocol, entry.method) for entry in entries):
        group = [entry for entry in entries if (entry.protocol, entry.method) == (protocol, method)]
        cells = {(entry.train, entry.test): entry.summarize_score(score.key) for entry in group}
        trains, tests = (list(dict.fromkeys(sets)) for sets in zip(*cells, strict=True))
        if 1 < len(trains) < len(cells) == len(group):
            text = {key: score.format_value(cell.mean, cell.sd) for key, cell in cells.items()}
            rows = [[format_modalities(a), *(text.get((a, b), "-") for b in tests)] for a in trains]
            headings = ["trained on", *(f"tested on {format_modalities(test)}" for test in tests)]
            title = f"{world}: {score.name} {score.unit} of {method} ({protocol}), train by test"
            yield TextTable(title, headings, rows)
