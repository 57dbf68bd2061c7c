"""Intervals over episodes, and the verdict on each test."""

import re
from pathlib import Path
from urllib.request import url2pathname

import numpy as np
import pytest
from scipy import stats

import modalbridge as mb
from modalbridge.artifacts.latent_report import AlignmentStats, LatentCheck
from modalbridge.artifacts.results import LatentRecord, summarize_episodes
from modalbridge.artifacts.scores import SCORES
from modalbridge.cli.saved_runs import print_report
from modalbridge.cli.shared import print_result
from modalbridge.reporting.contents import ReportContents
from modalbridge.reporting.statistics import compute_episode_interval
from tests.support.results import make_random_rows, make_result, make_rows

NOISE = np.random.default_rng(0).normal(size=50)
NOISE -= NOISE.mean()


def make_return_row(returns, method="m", train="a", test="b", seed=0):
    [row] = make_rows([None], method, train, test, seed=seed)
    return row | summarize_episodes([mb.Episode(0, 1, x, x, None) for x in map(float, returns)])


def make_run(transfer, training=None, is_aligned=None, scale=1, offset=0):
    """Return a run whose returns have unit noise, and whose best control has the mean 0."""
    means = {("m", "a", "b"): transfer, ("m", "a", "a"): training}
    means |= {("untrained", "", "b"): 0, ("untrained", "", "a"): 0, ("random", "", ""): -5}
    rows = [
        make_return_row(offset + scale * (mean + NOISE), *labels)
        for labels, mean in means.items()
        if mean is not None
    ]
    link = AlignmentStats("b", "a", 0.9 if is_aligned else 0.01, 0.01, 0.1, None)
    record = LatentRecord(0, "encoder", LatentCheck(100, links=[link]))
    return make_result(rows, latents=[] if is_aligned is None else [record])


def format_verdict(result):
    return " ".join(ReportContents(result).list_verdicts("LINK"))


def test_episode_intervals_match_scipy():
    expected = stats.ttest_1samp(NOISE[:5], 0).confidence_interval()
    actual = compute_episode_interval([make_return_row(NOISE[:5])], SCORES["return"])
    assert (actual.low, actual.high) == pytest.approx(expected)
    for win_count in (0, 3, 10):
        expected = stats.binomtest(win_count, 10).proportion_ci(method="wilson")
        actual = compute_episode_interval(make_rows([win_count / 10]), SCORES["win_rate"])
        assert (actual.low, actual.high) == pytest.approx(expected)


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-6, 0), (1e6, 0), (1, -1e9)])
@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ((8, 10, True), "^Successful transfer from a to b.* 80% of the gain on a.$"),
        ((8,), "^Successful transfer"),
        ((-1, 10, False), "^Failed transfer.*no better.*learned on a, but.*fails the latent check"),
        ((0, 10, True), "^Failed transfer.*does not transfer to b, although the latent check"),
        ((0.1, 10), "^Failed transfer.*not significantly better.*does not transfer to b. "),
        ((2, 100), "^Failed transfer.*only slightly better.* 2% of the gain"),
        (
            (0, 0, False),
            "^Failed transfer.*Failed test on a.*cause: the agent did not learn[^:]*Tr",
        ),
        ((0, None, True), r'did not learn, since the latent check passed.*add \["a"\] to protocol'),
        ((0, None, False), "cause: the latent does not transfer"),
    ],
)
def test_verdict_and_cause_do_not_depend_on_reward_units(arguments, pattern, scale, offset):
    verdict = format_verdict(make_run(*arguments, scale=scale, offset=offset))
    assert re.search(pattern, verdict)
    assert verdict.endswith("LINK") == verdict.startswith("Failed")


def test_return_decides_if_no_policy_wins():
    rows = [row | {"win_rate": 0.0} for row in make_run(8).rows]
    assert format_verdict(make_result(rows)).startswith("Successful transfer from a to b: return")


def test_seed_below_the_controls_is_named():
    rows = make_rows([1, 0.1, 1]) + make_random_rows([0.1] * 3)
    assert re.search("^Successful.*30 episodes.*for seed 1.$", format_verdict(make_result(rows)))


def test_ablation_with_a_trained_policy_is_not_a_control():
    rows = make_rows([1]) + make_rows([1], "uncalibrated") + make_random_rows([0])
    assert format_verdict(make_result(rows)).startswith("Successful")


def test_run_without_controls_or_standard_errors_claims_no_success():
    assert "Set protocol.controls = true" in format_verdict(make_result(make_rows([1])))
    rows = make_rows([None], **{"return": 1}) + make_random_rows([None])
    assert format_verdict(make_result(rows)).startswith("Unconfirmed transfer")


def test_terminal_shows_labeled_interval_and_link_to_existing_page(capsys):
    print_result("run", make_result(make_rows([0.5]) + make_random_rows([0.5])))
    output = capsys.readouterr().out
    assert re.search(r"95% interval.*\n.*over episodes.*\n.* 50\.0 +23\.7 to 76\.3", output)
    assert "Failed transfer from a to b" in output
    path = Path(url2pathname(re.search(r"file://(\S+)", output)[1]))
    assert path.read_text().startswith("# Troubleshooting")


def test_report_has_a_verdict_per_run(capsys):
    good, bad = make_result(make_run(8).rows, "good"), make_result(make_run(0).rows, "bad")
    print_report([good, bad], "out")
    output, page = capsys.readouterr().out, Path("out/report.html").read_text()
    for expected in ("good: Successful transfer", "bad: Failed transfer", "(episodes)"):
        assert expected in output
    assert "bad: Failed transfer" in page


def test_suite_standard_error_combines_those_of_its_tasks():
    values = {
        "world": {"type": "corridor"},
        "tasks": {x: {"reference": {"random": 0, "best": n}} for x, n in [("a", 1), ("b", 4)]},
        "modalities": {"view": {"type": "vector", "hidden": [8]}},
        "data": {"pairs": 100},
        "agent": {"type": "ppo", "hidden": [8], "steps": 64, "worlds": 4, "horizon": 8},
        "protocol": {"type": "direct", "train": ["view"], "episodes": 20},
    }
    rows = mb.run(mb.Recipe.from_dict(values), progress=False).rows
    first, second, overall = (row for row in rows if row["method"] == "random")
    expected = np.hypot(first["return_se"], second["return_se"] / 4) / 2
    assert 0 < overall["normalised_se"] == pytest.approx(expected)
