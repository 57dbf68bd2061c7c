"""Terminal tables fit 100 columns and keep their figures."""

import re

import pytest
from rich.cells import cell_len

import modalbridge as mb
from modalbridge.artifacts.results import Curve, WarningRecord
from modalbridge.artifacts.scores import SCORES
from modalbridge.cli.saved_runs import print_report
from modalbridge.cli.shared import print_result
from modalbridge.reporting.contents import ReportContents
from modalbridge.reporting.terminal import print_table
from modalbridge.reporting.text_table import TextTable
from tests.support.results import make_random_rows, make_result, make_rows


def make_wide_result(directory, scale, names):
    scores = dict.fromkeys(["return", "discounted_return", "reward_per_step"], -1.2345 * scale)
    rows = make_rows([None] * 2, "method" * 5, names[:1], names[1:], **scores)
    rows += make_random_rows([None] * 2, **scores)
    for name in names:
        fault = mb.Fault(kind="intermittent", sensor=name, severity=0.25).model_dump()
        fields = {"fault": fault, "fallback": True, "survivors": names[1:], "detected": 0.5}
        rows += make_rows([None] * 2, "method" * 5, names[:1], names, **fields, **scores)
    curves = [Curve(0, "loss", "steps", [(x, (x + 1) * scale) for x in range(30)])]
    warnings = [WarningRecord(0, "data", "word " * 100)]
    return make_result(rows, directory, curves=curves, warnings=warnings)


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9, 1e30])
@pytest.mark.parametrize("prefix", ["", "front_left_wide_angle_camera_" * 2, "相机" * 10])
def test_tables_fit_100_columns_with_every_figure(scale, prefix, capsys):
    names = [prefix + name for name in "abc"]
    runs = [make_wide_result(name * 10, scale, names) for name in ("one", "two")]
    print_result("run", runs[0])
    print_report(runs, "out", html=False)
    output = capsys.readouterr().out
    assert [x for x in output.splitlines() if cell_len(x) > 100 and "file://" not in x] == []
    cells = {x for table in ReportContents(runs).build_tables() for row in table.rows for x in row}
    figures = {cell for cell in cells if re.fullmatch(r"-?\d[-+\d.e± to]*", cell)}
    assert len(figures) > 30
    assert [x for x in figures if not re.search(rf"(?<!\S){re.escape(x)}\s", output)] == []


def test_each_block_repeats_the_labels_that_vary(capsys):
    rows = [["same", label, *[digit * 40] * 3] for label, digit in [("a", "1"), ("b", "2")]]
    print_table(TextTable("", ["run", "name", "x", "y", "z"], rows))
    assert [line.split() for line in capsys.readouterr().out.splitlines()] == [
        ["run:", "same"],
        *(["name", "x", "y"], ["a", *["1" * 40] * 2], ["b", *["2" * 40] * 2]),
        [],
        *(["name", "z"], ["a", "1" * 40], ["b", "2" * 40]),
    ]


@pytest.mark.parametrize("exponent", range(-12, 30, 3))
def test_score_keeps_two_significant_digits_at_any_magnitude(exponent):
    text = SCORES["return"].format_value(value := -1.2345 * 10.0**exponent)
    assert float(text) == pytest.approx(value, rel=0.05, abs=0)
    assert len(text) <= 13
