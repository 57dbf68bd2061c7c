"""The report's opening text: a run's main result and its caveats."""

from collections.abc import Sequence
from statistics import fmean

from ..artifacts.audit import CONSTANT_METHOD
from ..artifacts.results import Result
from ..artifacts.scores import CONFIDENCE, Score
from ..utils.text import join_names, pluralize
from .comparison_tables import select_primary_score
from .offline import describe_offline_scores
from .statistics import MethodScores

MIN_RELIABLE_SEEDS = 5
_SCORE_TEMPLATES = {
    "win_rate": "won {}% of its episodes",
    "capped_mean": "had a capped mean score of {}%",
    "normalised": "had a normalized score of {}%",
    "return": "had a mean return of {}",
    "discounted_return": "had a discounted return of {}",
    "reward_per_step": "had a reward of {} per env step",
}


def summarize_run(run: Result, entries: Sequence[MethodScores]) -> tuple[str, list[str]]:
    """Describe the first transfer test in `entries`, else the first test, but never the best.

    Returns:
        A one-sentence headline, and notes on sample size, significance and protocol.
    """
    if not entries:
        notes = [f"{_describe_seeds(run, len(run.finished_seeds))}."]
        if offline := describe_offline_scores(run):
            return offline[0], notes + offline[1:]
        return _describe_run_without_policy(run), notes
    # A suite's last entries are the aggregates over all its tasks.
    entries = [entry for entry in entries if entry.world == entries[-1].world]
    main = [entry for entry in entries if entry.method == entries[0].method]
    entry, score = next((x for x in main if x.is_transfer), main[0]), select_primary_score(main)
    blind = [x for x in entries if not x.test and x is not entry and x.method != CONSTANT_METHOD]
    random = blind[0] if blind else None

    train, test = join_names(entry.train), join_names(entry.test)
    prefix = f"Trained on {train} and tested on {test}, " if entry.train and entry.test else ""
    if prefix and train == test:
        prefix = f"Trained and tested on {train}, "
    summary = entry.summarize_for_display(score.key)
    outcome = _SCORE_TEMPLATES[score.key].format(score.format_value(summary.mean))
    headline = f"{prefix}{entry.method} {outcome} in {entry.world}"
    if random:
        unit, mean = "%" if score.scale == 100 else "", random.summarize_score(score.key).mean
        headline += f", against {score.format_value(mean)}{unit} for a random policy"
    seeds, episodes = _describe_seeds(run, summary.seed_count), pluralize(entry.episodes, "episode")
    suffix = " each." if summary.seed_count > 1 else ", so there is no confidence interval."
    if summary.seed_count == 1 and (interval := summary.format_interval(score)):
        suffix = f". The {CONFIDENCE:.0%} interval over episodes is {interval}."
    notes = [f"{seeds}, tested on {episodes}{suffix}", *_compare_with_random(entry, random, score)]
    return f"{headline}.", [*notes, _describe_protocol(run, entry)]


def _describe_seeds(run: Result, finished_count: int) -> str:
    if finished_count < len(run.seeds):
        return f"Only {finished_count} of {len(run.seeds)} seeds finished"
    return f"The mean of {finished_count} seeds" if finished_count > 1 else "One seed"


def _compare_with_random(
    entry: MethodScores, random: MethodScores | None, score: Score
) -> list[str]:
    if not (random and (difference := entry.compute_difference(random, score.key))):
        return ["No random policy was evaluated."]
    if difference.low is None or difference.high is None:
        return ["That is no better than a random policy."] if difference.mean <= 0 else []
    relation = "not significantly different from"
    if difference.low > 0 or difference.high < 0:
        relation = "better than" if difference.low > 0 else "worse than"
    mean = score.format_value(difference.mean) + (" points" if score.scale == 100 else "")
    note = (
        f"That is {relation} a random policy: the difference is {mean}, with a "
        f"{CONFIDENCE:.0%} confidence interval of {difference.format_interval(score)}."
    )
    caveat = f"With fewer than {MIN_RELIABLE_SEEDS} seeds, bootstrap intervals are too narrow."
    return [note, caveat] if difference.seed_count < MIN_RELIABLE_SEEDS else [note]


def _describe_protocol(run: Result, entry: MethodScores) -> str:
    prefix, test = f"The protocol is {entry.protocol}", join_names(entry.test)
    if "not_zero_shot" in entry.rows[0].get("caveats", {}):
        return f"{prefix}, which is not zero-shot: {_describe_student_data(entry)}."
    if set(entry.test) <= set(entry.train):
        return f"{prefix}. The policy trained on every test modality, so this is not transfer."
    if entry.shares_sensor:
        return (
            f"{prefix}. The test and training modalities share a sensor, so this is not transfer."
        )
    if not entry.is_transfer:
        return f"{prefix}. The policy trained on some of the test modalities."
    if any(stage.name == "data_in_play" for stage in run.stages):
        return f"{prefix}, which is not zero-shot: {test} was also recorded in policy rollouts."
    prefix += f". The policy never trained on {test}"
    if not run.stages:
        return f"{prefix}. This is a re-evaluation: the original report says if it is zero-shot."
    return f"{prefix}; the encoder did, without rewards."


def _describe_student_data(entry: MethodScores) -> str:
    if "labeled_frames" not in entry.rows[0]:  # A re-evaluation has no counts.
        return "the student trained on the test modalities"
    frame_count = fmean(row["test_sensor_frames"] for row in entry.rows)
    label_count = fmean(row["labeled_frames"] for row in entry.rows)
    return (
        f"the student trained on {frame_count:,.0f} frames of the test modalities, of which a "
        f"teacher labeled {label_count:,.0f}"
    )


def _describe_run_without_policy(run: Result) -> str:
    for name, x_label in dict.fromkeys((curve.name, curve.along) for curve in run.curves):
        points = [point for curve in run.curves if curve.name == name for point in curve.points]
        if valid := [(x, y) for x, y in points if y is not None]:
            endpoints = [
                f"{fmean(y for x, y in valid if x == end):.2f} at {end:,.10g}"
                for end in dict.fromkeys([min(valid)[0], max(valid)[0]])
            ]
            return f"{name} was {join_names(endpoints)} {x_label}."
    checks = [record.check for record in run.latents if record.stage == run.latents[-1].stage]
    if links := [link for check in checks for link in check.links if link.source != link.target]:
        return (
            "The encoder's cross-modal retrieval accuracy on held-out observations was "
            f"{fmean(link.retrieval for link in links):.1%}, against "
            f"{fmean(link.chance for link in links):.1%} by chance."
        )
    return "This run evaluated no policy."
