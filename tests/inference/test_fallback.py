"""Sensor fallback: the policy masks faulty observations and reports the reason."""

import math

import numpy as np
import pytest
import torch

import modalbridge as mb
from modalbridge_agents.ddpg import DDPGConfig
from modalbridge_agents.ddpg.agent import DDPG
from tests.support.toys import make_signpost_recipe, make_vector_avae, make_vector_spec

ACTIONS = mb.ContinuousActions(low=(0, -1), high=(5, 3))
SPEC = mb.WorldSpec(
    sensors={"camera": make_vector_spec(1), "ear": make_vector_spec(1)},
    actions=ACTIONS,
    frames_per_second=10,
)


@pytest.fixture
def policy():
    perception = mb.Perception(make_vector_avae(["camera", "ear"], 1))
    return mb.Policy(perception, DDPG(DDPGConfig(), perception.inputs, ACTIONS), SPEC)


@pytest.mark.parametrize("epoch", [0, 1.8e9])
@pytest.mark.parametrize("detector", ["timestamp", "repetition"])
def test_frozen_sensor_is_masked_after_three_steps_and_recovers(policy, detector, epoch):
    policy = policy.with_fallback(repetition=["camera"] if detector == "repetition" else [])
    ear_policy, masked = policy.with_fallback(), []
    for step in range(20):
        capture_step = 10 if 10 < step < 17 else step
        timestamps = {"camera": epoch + capture_step / 10, "ear": epoch + step / 10}
        observations = {"camera": [capture_step], "ear": [step]}
        action = policy.act(observations, timestamps if detector == "timestamp" else None)
        matches_ear = np.allclose(action, ear_policy.act({"ear": [step]}), atol=1e-6, rtol=0)
        assert matches_ear == (policy.status["camera"] != "used")
        masked += [(step, policy.status["camera"])] * matches_ear
    reason = "stale" if detector == "timestamp" else "repeated"
    assert masked == [(step, reason) for step in (13, 14, 15, 16)]


def test_constant_sensor_with_advancing_timestamps_is_not_masked(policy):
    for step in range(10):
        policy.act({"ear": [0]}, {"ear": step / 10})
        assert policy.status == {"camera": "absent", "ear": "used"}


def test_timestamps_of_absent_sensors_do_not_set_current_time(policy):
    for camera_time in (99, math.nan, None):
        policy.reset()
        policy.act({"ear": [0], "camera": None}, {"ear": 1, "camera": camera_time})
        assert policy.status["ear"] == "used"


def test_delayed_observation_reports_age_and_uses_per_modality_limit(policy):
    observations, timestamps = {"camera": [3], "ear": [5]}, {"camera": 0.3, "ear": 0.5}
    policy.act(observations, timestamps)
    assert (policy.ages, policy.status["camera"]) == ({"camera": 2, "ear": 0}, "used")
    policy.act(observations, {"camera": 0.4, "ear": 0.6}, now=0.7)
    assert (policy.ages, policy.status["camera"]) == ({"camera": 3, "ear": 1}, "stale")
    strict = policy.with_fallback(stale_frames_of={"camera": 2})
    strict.act(observations, timestamps)
    assert strict.status == {"camera": "stale", "ear": "used"}


def test_all_stale_sensors_raise_recoverable_error(policy):
    for _ in range(3):
        policy.act({"ear": [1]}, {"ear": 5})
    with pytest.raises(
        mb.NoUsableSensorError, match=r"camera is absent, ear is stale.*safe_action"
    ):
        policy.act({"ear": [1]}, {"ear": 5})
    assert policy.status["ear"] == "stale"
    assert policy.act({"ear": [2]}, {"ear": 6}).shape == (2,)


def test_saved_safe_action_is_returned_only_without_usable_sensors(policy):
    policy.with_fallback(safe_action=[0.25, 3]).save("policy")
    loaded = mb.Policy.load("policy")
    for observations in ({}, {"ear": [math.nan], "camera": None}):
        assert loaded.act(observations).tolist() == [0.25, 3]
    assert loaded.status == {"camera": "absent", "ear": "not finite"}
    assert loaded.act({"ear": [1]}).tolist() == policy.act({"ear": [1]}).tolist()


def test_changing_safe_action_updates_policy_without_retraining():
    overrides = {"agent": {"steps": 200}, "encoder": {"steps": 5}}
    mb.run(make_signpost_recipe(**overrides), progress=False)
    result = mb.run(make_signpost_recipe(**overrides, fallback={"safe_action": 2}), progress=False)
    assert [stage.name for stage in result.stages if not stage.cached] == ["evaluate"]
    assert mb.Policy.load(result.folder / "seed-0/policy").act({}) == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"safe_action": [6, 0]}, r"a number in \[0.0, 5.0\], got 6"),
        ({"safe_action": 1}, "no such action"),
        ({"repetition": ["camra"]}, "Did you mean 'camera'"),
        ({"stale_frames": 0}, "at least 1"),
        ({"stale_frame": 2}, "Did you mean 'stale_frames'"),
    ],
)
def test_invalid_fallback_settings_are_rejected(policy, settings, message):
    with pytest.raises(mb.InputError, match=message):
        policy.with_fallback(**settings)


@pytest.mark.parametrize(
    ("timestamps", "message"),
    [({"ears": 1}, "Did you mean 'ear'"), ({"ear": "1"}, "Invalid timestamp"), (1.0, "by sensor")],
)
def test_invalid_timestamps_are_rejected(policy, timestamps, message):
    with pytest.raises(mb.InputError, match=message):
        policy.act({"ear": [1]}, timestamps)


@pytest.mark.parametrize("timestamp", [math.inf, -math.inf, 10**400, np.float32("nan")])
def test_non_finite_timestamp_does_not_raise(policy, timestamp):
    policy.act({"camera": [0], "ear": [0]}, {"camera": timestamp, "ear": 1.0}, now=1.0)
    assert policy.status["ear"] == "used"


def test_world_without_frame_rate_accepts_only_env_step_timestamps(policy):
    spec = SPEC.model_copy(update={"frames_per_second": None})
    policy = mb.Policy(policy.controller.perception, policy.agent, spec)
    observations = {"camera": [0], "ear": [0]}
    for seconds in (0.0, 10.2, np.float32(3), 1_800_000_000):
        with pytest.raises(mb.InputError, match=r"Set world\.frames_per_second"):
            policy.act(observations, {"ear": seconds})
    policy.act(observations, {"camera": 4, "ear": np.int64(7)})
    assert (policy.ages, policy.status["camera"]) == ({"camera": 3, "ear": 0}, "stale")


def test_exported_graph_includes_fallback(policy):
    controller = policy.with_fallback(safe_action=[1, 1], repetition=["ear"]).controller
    raw = {name: torch.randn(3, 1) for name in SPEC.sensors}
    present = {name: torch.ones(3, dtype=torch.bool) for name in raw}
    timestamps = {name: torch.zeros(3, dtype=torch.float64) for name in raw}
    inputs = raw, present, controller.create_initial_state(3, list(raw)), timestamps
    graph = torch.export.export(controller, inputs).module()
    raw["ear"][:2], timestamps["camera"][0] = math.nan, -1
    action, state = graph(*inputs)
    assert state["has_input"].tolist() == [False, True, True]
    torch.testing.assert_close(action, controller(*inputs)[0])


@pytest.mark.parametrize("pass_now", [False, True])
@pytest.mark.parametrize(
    ("faulty_times", "masked_steps"),
    [([500.3, 500.4, 500.5], [3, 4, 5]), ([math.inf] * 3, [3, 4, 5]), ([0.15, 0.4, 0.5], [3])],
)
def test_future_or_backward_timestamp_masks_only_its_sensor(
    policy, faulty_times, masked_steps, pass_now
):
    for step, camera_time in enumerate([0, 0.1, 0.2, *faulty_times, 0.6, 0.7]):
        timestamps = {"camera": camera_time, "ear": step / 10}
        policy.act({"camera": [0], "ear": [0]}, timestamps, step / 10 if pass_now else None)
        expected = "bad timestamp" if step in masked_steps else "used"
        assert policy.status == {"camera": expected, "ear": "used"}


def test_clock_that_is_ahead_stays_masked_after_the_other_sensor_drops_out(policy):
    for step in range(10):
        observations = {"camera": [0], "ear": None if step == 5 else [0]}
        policy.act(observations, {"camera": step / 10 + 100 * (step > 2), "ear": step / 10})
        if step > 2 and step != 5:
            assert policy.status == {"camera": "bad timestamp", "ear": "used"}


def test_paused_loop_and_growing_lag_are_not_future_timestamps(policy):
    statuses = []
    for camera_time, ear_time in [(0, 0), (9, 9), (9.01, 9.1), (9.02, 9.2), (9.03, 9.3)]:
        policy.act({"camera": [0], "ear": [0]}, {"camera": camera_time, "ear": ear_time})
        statuses.append((policy.status["camera"], policy.status["ear"]))
    assert statuses == [("used", "used")] * 4 + [("stale", "used")]
