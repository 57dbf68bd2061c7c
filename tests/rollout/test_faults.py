import json
import re
from dataclasses import asdict, astuple
from pathlib import Path

import numpy as np
import pytest

import modalbridge as mb
from modalbridge.execution.reevaluation import find_scores_below_minimum
from modalbridge.utils.seeds import evaluation_seeds
from modalbridge.wrappers.corruptions import SensorStatistics
from modalbridge.wrappers.faults import FaultInjector
from tests.support.toys import TINY, make_signpost_recipe, make_vector_spec, run_cli


def make_statistics(size):
    return SensorStatistics(*(np.full(size, value) for value in (-20.0, 50.0, 10.0)))


def simulate_fault(step_count=8, seed=0, size=1, **fault):
    """Return the deliveries of `fault` on a sensor whose value is the env step."""
    injector = FaultInjector(
        [mb.Fault(sensor="count", **fault)], make_vector_spec(size), 1, make_statistics(size)
    )
    injector.start_episodes(indices := np.array([0]), [seed], indices)
    return [
        injector.inject_faults(indices, np.array([t]), np.full((1, size), t, np.float32))
        for t in range(step_count)
    ]


@pytest.mark.parametrize(
    ("fault", "values", "timestamps"),
    [
        ({"kind": "dead", "onset": 3, "duration": 2}, "0 1 2 - - 5 6 7", "01234567"),
        ({"kind": "nan", "onset": 6}, "0 1 2 3 4 5 nan nan", "01234567"),
        ({"kind": "frozen", "onset": 3, "duration": 3}, "0 1 2 2 2 2 6 7", "01222267"),
        ({"kind": "frozen", "onset": 0, "timestamps": False}, "0 0 0 0 0 0 0 0", "nan" * 8),
        ({"kind": "blank", "onset": 5, "duration": 2}, "0 1 2 3 4 0 0 7", "01234567"),
        ({"kind": "saturated", "onset": 6}, "0 1 2 3 4 5 50 50", "01234567"),
        ({"kind": "rescaled", "onset": 6, "severity": 0.5}, "0 1 2 3 4 5 3 3.5", "01234567"),
        ({"kind": "shifted", "onset": 6, "severity": 3}, "0 1 2 3 4 5 36 37", "01234567"),
        ({"kind": "late", "onset": 0, "severity": 2}, "0 0 0 1 2 3 4 5", "00012345"),
        ({"kind": "late", "onset": 4, "duration": 2, "severity": 3}, "0 1 2 3 1 2 6 7", "01231267"),
        ({"kind": "dead", "onset": 0, "severity": 0}, "0 1 2 3 4 5 6 7", "01234567"),
    ],
)
def test_injector_delivers_expected_values_and_timestamps(fault, values, timestamps):
    deliveries = simulate_fault(**{"timestamps": True} | fault)
    assert [
        f"{x.observations.item():g}" if x.present else "-" for x in deliveries
    ] == values.split()
    assert "".join(f"{x.timestamps.item():g}" for x in deliveries) == timestamps
    assert [bool(x.faulty) for x in deliveries] == [
        x != str(t) for t, x in enumerate(values.split())
    ]


def test_clock_faults_change_only_timestamps():
    for fault, expected in [
        ({"kind": "clock_ahead", "severity": 50}, [0, 1, 2, 53, 54]),
        ({"kind": "clock_reversed"}, [0, 1, 2, 1, 0]),
    ]:
        deliveries = simulate_fault(5, onset=3, **fault)
        assert [x.timestamps.item() for x in deliveries] == expected
        assert [x.observations.item() for x in deliveries] == [0, 1, 2, 3, 4]


def test_occlusion_blanks_a_fraction_and_noise_fills_the_range():
    occluded = simulate_fault(size=8, kind="occluded", onset=0, severity=0.25)[-1]
    assert occluded.observations[0].tolist() == [0, 0, 7, 7, 7, 7, 7, 7]
    [noise] = simulate_fault(1, size=5000, kind="noise_only", onset=0)
    assert np.quantile(noise.observations, [0, 0.5, 1]) == pytest.approx([-20, 15, 50], abs=2)


def test_severity_sets_drop_rate_or_noise_scale():
    lost = [x.faulty for x in simulate_fault(2000, kind="intermittent", onset=0, severity=0.25)]
    assert np.mean(lost) == pytest.approx(0.25, abs=0.03)
    [noisy] = simulate_fault(1, size=5000, kind="noisy", onset=0, severity=0.5)
    assert noisy.observations.std() == pytest.approx(5, rel=0.05)


def test_default_onset_covers_first_twenty_steps():
    onsets = {
        sum(x.present.item() for x in simulate_fault(21, seed, kind="dead")) for seed in range(200)
    }
    assert onsets == set(range(20))


@pytest.mark.parametrize("kind", ["dead", "frozen", "noisy", "blank", "noise_only", "occluded"])
def test_sliced_fault_affects_only_its_slice(kind):
    last = simulate_fault(size=3, kind=kind, onset=2, slice="1")[-1]
    assert (last.observations[0] == 7).tolist() == [True, False, True]
    assert last.present.all()


def test_batched_injection_matches_separate_injection():
    tables = [{"kind": kind, "severity": 0.5} for kind in ("nan", "noisy", "intermittent")]
    tables += [{"kind": "late", "severity": delay} for delay in (2, 5)]
    tables += [{"kind": "frozen", "duration": 4}, {"kind": "dead", "slice": "1"}]
    faults = [mb.Fault(sensor="count", **table) for table in tables]
    injector, indices = (
        FaultInjector(faults, make_vector_spec(2), 7, make_statistics(2)),
        np.arange(7),
    )
    injector.start_episodes(indices, indices, indices[::-1])
    batched = [
        injector.inject_faults(indices, np.full(7, t), np.full((7, 2), t, "f4")) for t in range(30)
    ]
    for index, table in enumerate(reversed(tables)):
        for combined, separate in zip(batched, simulate_fault(30, index, 2, **table), strict=True):
            np.testing.assert_equal(
                [x[index] for x in astuple(combined)], [x[0] for x in astuple(separate)]
            )


@pytest.fixture(scope="module")
def run_result(tmp_path_factory):
    directory = tmp_path_factory.mktemp("faults")
    overrides = {"protocol.controls": False, "faults": [{"kind": "dead", "sensor": "image"}]}
    # With pixel features, a rounding difference between batch sizes grows into another episode.
    overrides["agent.private_features"] = False
    recipe = mb.Recipe.load("pendulum_avae_ddpg", TINY | overrides | {"protocol.test": [["image"]]})
    return mb.run(recipe, directory / "run", cache=directory / "cache", progress=False)


def evaluate_with_fault(run_result, env_count=2, fallback=True, settings=None, **fault):
    policy = mb.Policy.load(run_result.folder / "seed-0/policy").with_fallback(**settings or {})
    arguments = policy, mb.make_world("pendulum", env_count), ["image", "sound"], range(2)
    return mb.evaluate_fault(*arguments, mb.Fault(**fault), fallback=fallback)


@pytest.mark.parametrize("kind", ["dead", "nan"])
def test_sensor_lost_from_start_scores_as_remaining_modalities(run_result, kind):
    policy = mb.Policy.load(run_result.folder / "seed-0/policy")
    separate = mb.evaluate(policy, mb.make_world("pendulum", 2), ["sound"], range(2))
    on, off = (
        evaluate_with_fault(run_result, fallback=x, kind=kind, sensor="image", onset=0)
        for x in (True, False)
    )
    expected = pytest.approx([x.total_reward for x in separate], rel=1e-4)
    assert [x.total_reward for x in on.episodes] == expected
    assert [x.total_reward for x in off.episodes] != expected
    assert (astuple(on.detection), astuple(off.detection)) == ((1, 0, 0), (0, None, 0))


@pytest.mark.parametrize(
    ("timestamps", "repetition", "expected"),
    [(True, [], (1, 2, 0)), (False, [], (0, None, 0)), (False, ["sound"], (1, 2, 0))],
)
def test_frozen_sensor_is_detected_two_steps_after_first_repeat(
    run_result, timestamps, repetition, expected
):
    fault = {"kind": "frozen", "sensor": "sound", "timestamps": timestamps}
    settings = {"repetition": repetition, "health_model": False}
    assert (
        astuple(evaluate_with_fault(run_result, settings=settings, **fault).detection) == expected
    )


def test_static_image_counts_as_false_alarm(run_result, monkeypatch):
    world = type(mb.make_world("pendulum"))
    read = world.read
    monkeypatch.setattr(world, "read", lambda w, s, rows: read(w, s, rows) * (s != "image"))
    settings = {"repetition": ["image"], "health_model": False}
    evaluation = evaluate_with_fault(
        run_result, settings=settings, kind="noisy", sensor="sound", severity=0
    )
    assert evaluation.detection.false_alarms == pytest.approx(298 / (2 * 301))


@pytest.mark.parametrize("kind", ["intermittent", "noisy"])
def test_fault_is_independent_of_env_count(run_result, kind):
    one, two = (
        evaluate_with_fault(run_result, n, kind=kind, sensor="sound", severity=0.5).episodes
        for n in (1, 2)
    )
    assert [x.total_reward for x in one] == pytest.approx([x.total_reward for x in two], rel=1e-3)


def test_batched_faults_score_as_separate_evaluations(run_result):
    faults = [
        {"kind": "late", "sensor": "image", "severity": 4},
        {"kind": "dead", "sensor": "sound"},
        {"kind": "nan", "sensor": "image", "severity": 0.5, "slice": "0"},
    ]
    options = {"faults": [x | {"fallback_off": False} for x in faults], "progress": False}
    rows = mb.evaluate_run(run_result.folder, overrides={"protocol.episodes": 2}, **options).rows
    policy = mb.Policy.load(run_result.folder / "seed-0/policy")
    arguments = policy, mb.make_world("pendulum", 2), ["image", "sound"], evaluation_seeds(0, 2)
    for fault, row in zip(faults, [row for row in rows if row["fault"]], strict=True):
        separate = mb.evaluate_fault(*arguments, mb.Fault(**fault))
        assert row["fault"]["kind"] == fault["kind"]
        assert asdict(separate.detection).items() <= row.items()
        expected = np.mean([x.total_reward for x in separate.episodes])
        assert row["return"] == pytest.approx(expected, rel=1e-4)


def test_results_and_report_include_fault_and_baseline_rows(run_result):
    rows = json.loads((run_result.folder / "results.json").read_text())["rows"]
    labels = [(row["test"], bool(row["fault"]), row.get("fallback")) for row in rows]
    combined = ["image", "sound"]
    healthy = [(test, False, None) for test in (["image"], combined, ["sound"])]
    assert labels == [*healthy, (combined, True, True), (combined, True, False)]

    _, tables = mb.write_report(run_result, "report")
    [table] = [x for x in tables if "failing sensor" in x.title]
    scores = [f"{rows[i]['return']:.2f}" for i in (3, 4, 2)]
    labels = ["zero_shot", "image+sound", "image", "dead from frame 0-19", "1"]
    assert table.rows == [[*labels, *scores, "100", "0.0", "0.00"]]
    assert len(tables[0].rows) == 3
    assert len(Path("report/report-faults.csv").read_text().splitlines()) == 3


def test_reevaluation_reproduces_run_unless_world_changes(run_result):
    before = (run_result.folder / "results.json").read_bytes()
    assert mb.evaluate_run(run_result.folder, progress=False).rows == run_result.rows
    overrides = {"world.microphones": [{"up": 3, "left": x} for x in (1, 2, 3)]}
    [row] = mb.evaluate_run(
        run_result.folder, tests=[["sound"]], overrides=overrides, progress=False
    ).rows
    assert row["return"] != run_result.rows[2]["return"]
    assert (run_result.folder / "results.json").read_bytes() == before


def test_evaluate_command_enforces_min_score(run_result):
    fault = "--fault=late:image,severity=[1,4],fallback_off=false"
    passed = run_cli(
        "evaluate", run_result.folder, fault, "--episodes=2", "--min-score=-1e4", "--out=more"
    )
    assert passed.returncode == 0, passed.stderr
    assert "fault: late from frame 0-19" in " ".join(passed.stdout.split())
    assert re.findall(r"^ +(\d) +-\d", passed.stdout, re.M) == ["1", "4"]
    assert [row["episodes"] for row in mb.Result.load("more").rows] == [2] * 4
    failed = run_cli(
        "evaluate", run_result.folder, "--test=image,sound", "--episodes=2", "--min-score=-0.1"
    )
    assert failed.returncode == 1
    assert "--min-score -0.1 for return:\n  image+sound: -" in failed.stderr


def test_fault_that_never_occurs_fails_min_score(run_result):
    late = [{"kind": "dead", "sensor": "image", "onset": 999, "fallback_off": False}]
    overrides = {"protocol.episodes": 1}
    result = mb.evaluate_run(run_result.folder, faults=late, overrides=overrides, progress=False)
    [failed] = find_scores_below_minimum(result, result.main_score, -1e4)
    assert "all episodes ended before the fault" in failed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tests": [["sond"]]}, "Did you mean 'sound'"),
        ({"tests": ["sound"]}, "list of modalities"),
        ({"faults": [{"kind": "broken"}]}, "Expected one of 'dead'"),
        ({"faults": [{"kind": "dead", "sensor": "imag"}]}, "Did you mean 'image'"),
        ({"faults": [{"kind": "dead"}], "tests": [["sound"]]}, "declare fallback.safe_action"),
        ({"faults": [{"kind": "dead", "severity": 50}]}, r"must be in \[0, 1\]"),
        ({"faults": [{"kind": "late", "severity": 0.5}]}, "must be an integer"),
        ({"faults": [{"kind": "nan", "onset": [9, 3]}]}, "is reversed"),
        ({"overrides": {"agent.steps": 5}}, "cannot change"),
        ({"overrides": {"world": {"action_repeat": 5}}}, "cannot change"),
        ({"overrides": {"seeds": [7]}}, "has no seed 7"),
        ({"overrides": {"world.microphones": [{"up": 3, "left": 0}]}}, "keep their shapes"),
    ],
)
def test_invalid_evaluation_arguments_are_rejected(run_result, arguments, message):
    with pytest.raises(mb.InputError, match=message):
        mb.evaluate_run(run_result.folder, progress=False, **arguments)


def test_evaluation_uses_safe_action_without_usable_sensors():
    faults = [{"kind": "dead", "test": ["voice"], "onset": 0, "severity": [0, 0.5, 1]}]
    recipe = make_signpost_recipe(faults=faults, fallback={"safe_action": 1})
    wins = [row["win_rate"] for row in mb.run(recipe, progress=False).rows if row.get("fallback")]
    assert wins == [1, pytest.approx(2 / 3, abs=0.08), pytest.approx(1 / 3)]
