"""Aggregation of scores across seeds, with confidence intervals and paired differences."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import hypot, isclose, sqrt
from statistics import NormalDist, fmean, stdev
from typing import NamedTuple, cast

import numpy as np
from scipy.special import stdtrit

from ..artifacts.scores import CONFIDENCE, SCORES, ResultRow, Score
from ..artifacts.study_results import StudyResult
from ..config.published import PublishedScore

RESAMPLE_COUNT = 9999


class SeedSummary(NamedTuple):
    """A mean across seeds. `sd` needs two seeds. `low` and `high` bound a confidence interval."""

    seed_count: int
    mean: float
    sd: float | None = None
    low: float | None = None
    high: float | None = None

    def format_interval(self, score: Score) -> str:
        """Format the confidence interval in the unit of `score`. Return "" if there is none."""
        if self.low is None or self.high is None:
            return ""
        return f"{score.format_value(self.low)} to {score.format_value(self.high)}"


def summarize_seeds(values: Sequence[float]) -> SeedSummary:
    """Summarize `values`, one per seed, with a percentile bootstrap interval for their mean."""
    if len(values) == 1:
        return SeedSummary(1, values[0])
    # Equivalent to scipy.stats.bootstrap, whose import would dominate the report's run time.
    means = np.random.default_rng(0).choice(values, (RESAMPLE_COUNT, len(values))).mean(axis=1)
    low, high = np.quantile(means, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return SeedSummary(len(values), fmean(values), stdev(values), float(low), float(high))


def compute_episode_interval(rows: Sequence[ResultRow], score: Score) -> SeedSummary:
    """Return the mean `score` of `rows`, one per seed, with an interval over all their episodes.

    It is Wilson's interval for the win rate, and otherwise Student's. The latter is omitted if a
    row has no standard error: it has one episode, or an earlier release wrote it.
    """
    mean, episode_count = fmean(score.collect_values(rows)), sum(row["episodes"] for row in rows)
    errors, quantile = [row.get(score.error_key) for row in rows], (1 + CONFIDENCE) / 2
    if score.key == "win_rate":
        ratio = NormalDist().inv_cdf(quantile) ** 2 / episode_count
        center = (mean + ratio / 2) / (1 + ratio)
        margin = sqrt(ratio * mean * (1 - mean) + ratio**2 / 4) / (1 + ratio)
    elif None in errors:
        return SeedSummary(len(rows), mean)
    else:
        error = hypot(*cast(list[float], errors)) / len(rows)
        center, margin = mean, float(stdtrit(episode_count - len(rows), quantile)) * error
    return SeedSummary(len(rows), mean, None, center - margin, center + margin)


def is_higher(summary: SeedSummary, baseline: SeedSummary) -> bool:
    """Return whether the interval of the difference, by Newcombe's (1998) method, is above 0."""
    margin = hypot(
        0 if summary.low is None else summary.mean - summary.low,
        0 if baseline.high is None else baseline.high - baseline.mean,
    )
    is_equal = isclose(summary.mean, baseline.mean, rel_tol=1e-12)
    return summary.mean - baseline.mean > margin and not is_equal


@dataclass
class MethodScores:
    """The scores of one method, train set and test set in one run.

    Attributes:
        failed_seeds: The number of seeds of the run that failed.
        source: The citation for `published`.
        is_control: Whether `method` is not the run's first, which is the method under test.
        scores: Values by score key, then by seed.
        published: Published reference values by score key.
        rows: The result row of each seed.
    """

    run: str
    world: str
    protocol: str
    method: str
    train: tuple[str, ...]
    test: tuple[str, ...]
    episodes: int
    discount: float
    failed_seeds: int
    source: str
    is_control: bool
    scores: dict[str, dict[int, float]] = field(default_factory=dict)
    published: dict[str, PublishedScore] = field(default_factory=dict)
    rows: list[ResultRow] = field(default_factory=list)

    @property
    def evaluation_key(self) -> tuple[str, int, float]:
        """The world, episode count and discount. Entries are comparable if these are equal."""
        return self.world, self.episodes, self.discount

    @property
    def shares_sensor(self) -> bool:
        """Whether a `test` modality reads the data of a `train` modality under another name."""
        return any("shared_sensor" in row.get("caveats", {}) for row in self.rows)

    @property
    def is_transfer(self) -> bool:
        """Whether the `train` and `test` modalities are non-empty and read disjoint data."""
        is_disjoint = set(self.train).isdisjoint(self.test) and not self.shares_sensor
        return bool(self.train and self.test) and is_disjoint

    def summarize_score(self, key: str) -> SeedSummary:
        """Summarize the score named `key` across seeds."""
        return summarize_seeds(list(self.scores[key].values()))

    def summarize_episodes(self, key: str) -> SeedSummary:
        """Summarize the score named `key` over the episodes of all seeds."""
        return compute_episode_interval(self.rows, SCORES[key])

    def summarize_for_display(self, key: str) -> SeedSummary:
        """Summarize the score named `key` across seeds, or over episodes if it has one seed."""
        has_one_seed = len(self.rows) == 1
        return self.summarize_episodes(key) if has_one_seed else self.summarize_score(key)

    def compute_difference(self, baseline: MethodScores, key: str) -> SeedSummary | None:
        """Summarize score `key` minus that of `baseline`, or return None if no seed is shared.

        Differences are paired by seed, since equal seeds use the same evaluation episodes.
        """
        values, reference = self.scores.get(key, {}), baseline.scores.get(key, {})
        differences = [values[seed] - reference[seed] for seed in values if seed in reference]
        return summarize_seeds(differences) if differences else None


def select_comparison_score(entries: Sequence[MethodScores]) -> Score | None:
    """Return the first of normalized score, win rate and return that all `entries` have."""
    for key in ("normalised", "win_rate", "return"):
        if all(key in entry.scores for entry in entries):
            # If every policy always loses, or always wins, only the return tells them apart.
            values = {value for entry in entries for value in entry.scores[key].values()}
            if key != "win_rate" or values not in ({0}, {1}):
                return SCORES[key]
    return None


def collect_method_scores(study: StudyResult, name: str, label: str) -> list[MethodScores]:
    """Group the fault-free records of run `name` of `study` into entries whose `run` is `label`."""
    entries: dict[tuple[object, ...], MethodScores] = {}
    run, failed_seeds = study.runs[name], len(study.failed.get(name, {}))
    for row in run.fault_free_rows + run.constant_rows:
        modalities = tuple(sorted(row["train"])), tuple(sorted(row["test"]))
        key = row["world"], row["protocol"], row["method"], *modalities
        metadata = row["episodes"], row["discount"], failed_seeds, study.source
        is_control = row["method"] != run.rows[0]["method"]
        entry = entries.setdefault(key, MethodScores(label, *key, *metadata, is_control))
        entry.rows.append(row)
        for score in SCORES.values():
            for value in score.collect_values([row]):
                entry.scores.setdefault(score.key, {})[row["seed"]] = value
    for published in (x for x in study.published if x.variation == name):
        # The first match wins: a run's main method precedes its controls.
        test, method = tuple(sorted(published.test)), published.method
        matches = [x for x in entries.values() if x.test == test and method in (None, x.method)]
        if matches and published.score in matches[0].scores:
            matches[0].published[published.score] = published
    return list(entries.values())


def pair_with_baselines(entries: Sequence[MethodScores]) -> Iterator[tuple[MethodScores, ...]]:
    """Pair each entry with the first earlier one that has the same `evaluation_key` and `test`.

    The random policy has no test modalities, so its baseline is the first entry of its world.
    """
    for index, entry in enumerate(entries):
        for other in entries[:index]:
            if other.evaluation_key == entry.evaluation_key and entry.test in (other.test, ()):
                yield entry, other
                break
