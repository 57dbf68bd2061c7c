"""Report statistics and the Markdown, LaTeX and CSV files."""

import csv
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import bootstrap

import modalbridge as mb
from modalbridge.reporting.statistics import summarize_seeds
from tests.support.toys import run_cli


def write_run(directory, wins, method="m", train="a", tests=("b",), episodes=10):
    labels = {"world": "w", "protocol": "p", "method": method, "train": [train], "discount": 1}
    scores = {"return": 0, "discounted_return": 0, "reward_per_step": 0, "episodes": episodes}
    rows = [
        {
            **labels,
            **scores,
            "fault": None,
            "test": [test],
            "seed": seed,
            "win_rate": win / (1 + index),
        }
        for index, test in enumerate(tests)
        for seed, win in wins.items()
    ]
    Path(directory).mkdir(parents=True)
    Path(directory, "results.json").write_text(mb.Result(Path(), "", "", [], {}, rows).to_json())
    return directory


def read_win_rate_rows(file):
    with Path(file).open(newline="") as lines:
        return [row for row in csv.DictReader(lines) if row["score"] == "win_rate"]


def test_confidence_interval_bootstraps_over_seeds():
    # Means of 100 fair coins have standard deviation 0.05, so 95% lie within 0.1 of 0.5.
    summary = summarize_seeds([0, 1] * 50)
    assert (summary.low, summary.high) == pytest.approx((0.4, 0.6), abs=0.011)
    assert summarize_seeds([2, 2, 2]).low == 2
    assert (summarize_seeds([2]).sd, summarize_seeds([2]).low) == (None, None)


def test_confidence_interval_matches_scipy():
    values = [0.3, 0.9, 0.35, 0.6, 0.1, 0.45]
    expected = bootstrap((values,), np.mean, method="percentile", rng=1).confidence_interval
    actual = summarize_seeds(values)
    assert (actual.low, actual.high) == pytest.approx(expected, abs=0.01)


def test_differences_are_paired_by_shared_seeds():
    first = write_run("first", {0: 0.1, 1: 0.5, 2: 0.9})
    second = write_run("second", {2: 1.0, 1: 0.6, 7: 0.0})
    mb.write_report([first, second, write_run("longer", {0: 0.5}, episodes=99)], "out")
    score = read_win_rate_rows("out/report.csv")[0]
    assert [float(score[key]) for key in ("seeds", "mean", "sd")] == pytest.approx([3, 0.5, 0.4])
    [difference] = read_win_rate_rows("out/report-differences.csv")
    assert (difference["run"], difference["minus_run"]) == ("second", "first")
    numbers = [float(difference[key]) for key in ("seeds", "mean", "sd", "low", "high")]
    assert numbers == pytest.approx([2, 0.1, 0, 0.1, 0.1])
    assert "| first | p | m | a | b | 50.0 ± 40.0 |" in Path("out/report.md").read_text()


def test_runs_with_different_train_sets_form_a_matrix():
    runs = [write_run(n, {0: w}, train=n, tests="ab") for n, w in [("a", 0.25), ("b", 0.75)]]
    matrix = mb.write_report(runs)[1][-1]
    assert matrix.headings == ["trained on", "tested on a", "tested on b"]
    assert matrix.rows == [["a", "25.0", "12.5"], ["b", "75.0", "37.5"]]


def test_runs_with_the_same_name_are_labeled_by_directory():
    mb.write_report([write_run("x/run", {0: 0}), write_run("y/run", {0: 1})], "out")
    assert [row["run"] for row in read_win_rate_rows("out/report.csv")] == ["x/run", "y/run"]


def test_names_are_escaped_in_every_format():
    process = run_cli("report", write_run("run", {0: 0.5}, method=r"=a|[b]_50%&\x"))
    assert r"=a|[b]_50%&\x" in process.stdout
    assert read_win_rate_rows("run/report.csv")[0]["method"] == r"'=a|[b]_50%&\x"
    assert r"=a\|\[b\]\_50%\&\\x" in Path("run/report.md").read_text()
    assert r"=a\textbar{}{[}b]\_50\%\&\textbackslash{}x" in Path("run/report.tex").read_text()


def test_report_command_rejects_a_directory_without_results():
    process = run_cli("report", "nowhere")
    assert process.returncode == 2
    assert "Pass the output directory" in process.stderr


def test_report_overwrites_old_report_but_not_user_files():
    run = write_run("run", {0: 0.5})
    mb.write_report([run], "paper")
    mb.write_report([run], "paper")
    Path("paper/report.tex").write_text("my thesis")
    with pytest.raises(mb.InputError, match=r"report\.tex is not a report"):
        mb.write_report([run], "paper")
    assert Path("paper/report.tex").read_text() == "my thesis"
