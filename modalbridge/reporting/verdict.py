"""Compares each test of a run with its controls, and names the likely cause of a failure."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from ..artifacts.audit import CONSTANT_METHOD
from ..artifacts.results import Result
from ..artifacts.scores import CONFIDENCE, Score
from ..utils.text import join_names, pluralize
from .statistics import MethodScores, SeedSummary, is_higher, select_comparison_score
from .text_table import format_modalities

# A transfer fails if it keeps less than this fraction of the training modalities' gain.
MIN_RETAINED_GAIN = 0.1
TROUBLESHOOTING_PAGE = "guides/troubleshooting.md"


@dataclass(frozen=True)
class Verdict:
    """A run's `findings`, one per reported test, and the likely `causes` of those that failed."""

    findings: list[str]
    causes: list[str]


def find_troubleshooting_page() -> Path:
    """Return the page's path, which is inside the package in a wheel."""
    package = Path(__file__).parents[1]
    root = package / "_docs" if (package / "_docs").is_dir() else package.parent / "docs"
    return root / TROUBLESHOOTING_PAGE


def build_verdict(run: Result, entries: Sequence[MethodScores]) -> Verdict:
    """Judge the main method of `run`, whose scores are `entries`.

    The findings cover each transfer test (or else the first test), and any other that failed.
    """
    # A suite's last entries are the aggregates over all its tasks.
    entries = [entry for entry in entries if entry.world == entries[-1].world]
    tests = [entry for entry in entries if entry.train and not entry.is_control]
    comparisons = [x for entry in tests if (x := _compare_with_controls(entry, entries))]
    if not comparisons:
        # `evaluate_run`, whose result has no stages, never evaluates controls.
        note = "No verdict, because no control was evaluated. Set protocol.controls = true."
        return Verdict([note] if tests and run.stages else [], [])
    findings, causes = [], []
    has_transfer = any(entry.is_transfer for entry in tests)
    for test in comparisons:
        reference = next((x for x in comparisons if x.entry.test == test.entry.train), None)
        retained = _compute_retained_gain(test, reference)
        has_failed = not test.is_better or (retained is not None and retained < MIN_RETAINED_GAIN)
        if has_failed or (test.entry.is_transfer if has_transfer else test is comparisons[0]):
            findings.append(_describe_test(test, has_failed, retained))
        if has_failed:
            causes.append(f"Likely cause: {_describe_cause(run, test, reference)}")
    return Verdict(findings, list(dict.fromkeys(causes)))


@dataclass(frozen=True)
class _Comparison:
    entry: MethodScores
    controls: list[MethodScores]
    score: Score

    def compute_mean(self, entry: MethodScores) -> float:
        return fmean(entry.scores[self.score.key].values())

    def summarize_score(self, entry: MethodScores) -> SeedSummary:
        """Summarize `entry` over episodes, or across seeds if it has no standard errors."""
        summary = entry.summarize_episodes(self.score.key)
        return entry.summarize_score(self.score.key) if summary.low is None else summary

    @property
    def best_control(self) -> MethodScores:
        return max(self.controls, key=self.compute_mean)

    @property
    def gain(self) -> float:
        return self.compute_mean(self.entry) - self.compute_mean(self.best_control)

    @property
    def is_better(self) -> bool:
        return all(map(self._exceeds, self.controls))

    @property
    def beats_constant(self) -> bool:
        return all(self._exceeds(x) for x in self.controls if x.method == CONSTANT_METHOD)

    def _exceeds(self, control: MethodScores) -> bool:
        return is_higher(self.summarize_score(self.entry), self.summarize_score(control))

    def list_failed_seeds(self) -> list[int]:
        """Return the seeds whose mean is no higher than a control's mean for that seed."""
        key = self.score.key
        return [
            seed
            for seed, mean in self.entry.scores[key].items()
            if any(mean <= control.scores[key].get(seed, -math.inf) for control in self.controls)
        ]


def _compare_with_controls(
    entry: MethodScores, entries: Sequence[MethodScores]
) -> _Comparison | None:
    """Pair `entry` with the policies that trained on nothing, or return None if there are none."""
    controls = [x for x in entries if not x.train and x.test in (entry.test, ())]
    score = select_comparison_score(entries)
    return _Comparison(entry, controls, score) if controls and score else None


def _compute_retained_gain(test: _Comparison, reference: _Comparison | None) -> float | None:
    if reference is None or reference is test or not reference.is_better:
        return None
    return test.gain / reference.gain


def _describe_test(test: _Comparison, has_failed: bool, retained: float | None) -> str:
    entry, score, control = test.entry, test.score, test.best_control
    train, tested = map(format_modalities, (entry.train, entry.test))
    summary, unit = test.summarize_score(entry), "%" if score.scale == 100 else ""
    interval = summary.format_interval(score)
    outcome = "Failed" if has_failed else "Successful" if interval else "Unconfirmed"
    subject = f"transfer from {train} to {tested}" if entry.is_transfer else f"test on {tested}"
    text = f"{outcome} {subject}: {score.name} {score.format_value(summary.mean)}{unit}"
    if interval:
        episodes = pluralize(entry.episodes * summary.seed_count, "episode")
        sample = episodes if summary.sd is None else pluralize(summary.seed_count, "seed")
        text += f" ({CONFIDENCE:.0%} interval over {sample}: {interval})"
    relation = "better than"
    if has_failed:
        relation = "no better than" if test.gain <= 0 else "not significantly better than"
        relation = "only slightly better than" if test.is_better else relation
    control_mean = score.format_value(test.compute_mean(control))
    is_constant = control.method == CONSTANT_METHOD
    name = "best constant action" if is_constant else f"{control.method} control"
    text += f", {relation} {control_mean}{unit} for the {name}."
    if not is_constant and not test.beats_constant:
        text += " It does not beat the best constant action."
    if test.is_better and retained is not None:
        text += f" That is {retained:.0%} of the gain on {train}."
    if not has_failed and (seeds := test.list_failed_seeds()):
        names = join_names([str(seed) for seed in seeds])
        text += f" It is no better than the controls for seed{'s' * (len(seeds) > 1)} {names}."
    if not interval:
        text += " This compares only the means, because the run has no interval."
    elif test.gain > 0 and not test.is_better:
        text += " Raise protocol.episodes to resolve a small gain."
    return text


def _describe_cause(run: Result, test: _Comparison, reference: _Comparison | None) -> str:
    train, tested = map(format_modalities, (test.entry.train, test.entry.test))
    if "not_zero_shot" in test.entry.rows[0].get("caveats", {}):
        return (
            f"the teacher is weak (see its row), or {tested} lacks what it acts on. Raise "
            "protocol.frames, add a [memory], or fine-tune with [protocol.finetune]."
        )
    if reference and not reference.is_better:
        return (
            f"the agent did not learn, since it does not beat the controls on {train}, which it "
            "trained on. Raise agent.steps, check the reward, or tune [agent] with the direct "
            "protocol."
        )
    is_aligned = _check_alignment(run, test.entry)
    if is_aligned is False:
        learned = f"the agent learned on {train}, but " if reference else ""
        return (
            f"{learned}the latent does not transfer: it fails the latent check between {train} and "
            f"{tested}. Check that they are synchronized and share information, or raise "
            "encoder.steps and data.pairs."
        )
    if reference is None:
        detail = (
            "since the latent check passed" if is_aligned else "or the latent does not transfer"
        )
        return (
            f"the agent did not learn, {detail}. To test the agent alone, add "
            f"{json.dumps(test.entry.train)} to protocol.test."
        )
    passed = ", although the latent check passed" if is_aligned else ""
    return (
        f"the agent learned on {train}, but the latent does not transfer to {tested}{passed}. "
        f"{tested} may lack information that the task needs, or the pairs may miss the states that "
        "the policy visits."
    )


def _check_alignment(run: Result, entry: MethodScores) -> bool | None:
    """Return whether most of the final links from test to train modalities pass, if any exist."""
    checks = {record.seed: record.check for record in run.latents}
    links = [
        link
        for check in checks.values()
        for link in check.links
        if link.source in set(entry.test) - set(entry.train) and link.target in entry.train
    ]
    return fmean(link.aligned for link in links) > 0.5 if links else None
