"""Retention, the overview of several worlds, and the main score."""

import csv

import pytest

import modalbridge as mb
from modalbridge.execution.reevaluation import find_scores_below_minimum
from modalbridge.reporting.contents import ReportContents
from tests.support.results import make_result, make_rows


def make_return_rows(returns, method="m", train="a", test="b", world="w"):
    rows = make_rows([None] * len(returns), method, train, test, world, reward_per_step=1)
    return [row | {"return": x, "return_se": 1} for row, x in zip(rows, returns, strict=True)]


def make_zero_shot_run(test, training, world="w"):
    rows = make_return_rows(test, world=world) + make_return_rows(training, test="a", world=world)
    return make_result(rows + make_return_rows([-100] * len(test), "random", "", "", world), "zero")


def find_retention_rows(*runs):
    tables = ReportContents(runs).build_tables()
    return [row for table in tables if table.title.startswith("Retention") for row in table.rows]


def test_retention_is_the_mean_of_per_seed_ratios():
    directory, _ = mb.write_report(make_zero_shot_run([-50, 260], [0, 300]), "report")
    with (directory / "report.csv").open() as file:
        [row] = [row for row in csv.DictReader(file) if row["score"] == "retention"]
    assert (float(row["mean"]), float(row["sd"])) == pytest.approx((0.7, 0.4 / 2**0.5))
    assert "0.70 ± 0.28" in (directory / "report.html").read_text()


@pytest.mark.parametrize("training", [-99, -100, -150])
def test_retention_is_undefined_unless_training_clearly_beats_random(training):
    assert not find_retention_rows(make_zero_shot_run([-90], [training]))
    [row] = find_retention_rows(make_zero_shot_run([-90, -20], [training, 0]))
    assert row[-4] == "0.80 (1 of 2 seeds)"


def test_overview_comes_first_and_has_each_world_and_protocol():
    student = make_return_rows([90], "student", "ab", world="x")
    student += make_return_rows([110], "teacher", test="a", world="x")
    student += make_return_rows([10], "random", "", "", "x")
    direct = make_rows([0.5], "direct", "b", "b", "y") + make_rows([0.1], "random", "", "", "y")
    runs = [make_zero_shot_run([-25], [0]), make_result(student, "distill"), make_result(direct)]
    assert ReportContents(runs).build_tables()[0].rows == [
        ["zero", "p", "m", "b", "return", "-25.00", "0.75", "0.00", "-100.00", "-"],
        ["distill", "p", "student", "b", "return", "90.00", "0.80", "110.00", "10.00", "-"],
        ["run", "p", "direct", "b", "wins (%)", "50.0", "-", "-", "10.0", "-"],
    ]


@pytest.mark.parametrize("other_task", [[], make_rows([1.0], world="x", **{"return": 500})])
def test_min_score_can_fail_if_the_reward_per_step_is_constant(other_task):
    result = make_result(make_return_rows([9]) + other_task)
    assert find_scores_below_minimum(result, result.main_score, 10) == ["b: 9"]
    assert not find_scores_below_minimum(result, result.main_score, 9)
