"""The health model masks wrong observations without timestamps, and keeps healthy ones."""

import logging

import numpy as np
import pytest

import modalbridge as mb
from modalbridge.monitoring.monitor import SILENT
from modalbridge.pipeline.saved_run import DEMO_DIRECTORY
from modalbridge.rollout.fault_evaluation import evaluate_faults
from tests.support.rover import (
    RoverConfig,
    RoverWorld,
    make_corruptions,
    make_rover_policy,
    observe_rover,
)

ALL_USED = {"camera": "used", "goal": "used", "odometry": "used"}


@pytest.fixture(scope="module")
def fitted_policy():
    return make_rover_policy()


@pytest.fixture
def policy(fitted_policy):
    return fitted_policy.with_fallback()


def observe_circle(step):
    return observe_rover(0.5 * np.array([np.cos(step / 8), np.sin(step / 8)]))


@pytest.mark.parametrize("onset", [0, 7])
@pytest.mark.parametrize(("sensor", "name", "status"), [x[:3] for x in make_corruptions()])
def test_fault_is_masked_within_three_steps_and_sensor_recovers(
    policy, sensor, name, status, onset
):
    corrupt = next(x[3] for x in make_corruptions() if x[:2] == (sensor, name))
    frozen, statuses = observe_circle(max(onset - 1, 0))[sensor], []
    for step in range(40):
        observations = observe_circle(step)
        if onset <= step < 25:
            observations[sensor] = corrupt(observations[sensor], frozen)
        policy.act(observations)
        statuses.append(policy.status[sensor])
        assert policy.status | {sensor: "used"} == ALL_USED
    assert set(statuses[:onset]) <= {"used"}
    assert set(statuses[onset + 3 : 25]) <= set(status.split("|"))
    assert set(statuses[29:]) == {"used"}


def test_masked_sensor_has_no_effect_on_the_action(policy):
    reference = policy.with_fallback()
    for step in range(5):
        observations = observe_circle(step)
        action = policy.act(observations | {"camera": np.zeros((8, 8), np.float32)})
        np.testing.assert_allclose(
            action, reference.act(observations | {"camera": None}), atol=1e-6
        )


@pytest.mark.parametrize("sensors", [["camera", "goal", "odometry"], ["camera"], ["odometry"]])
@pytest.mark.parametrize(
    "get_position",
    [
        pytest.param(lambda step: [0.3, 0.2], id="still from the start"),
        pytest.param(lambda step: [0.5 * 0.8**step, 0.3 * 0.8**step], id="settles at zero"),
        pytest.param(lambda step: [min(step, 5) / 10, 0], id="stops abruptly"),
        pytest.param(lambda step: 0.7 * np.array([np.cos(step / 2), np.sin(step / 2)]), id="fast"),
    ],
)
def test_healthy_sensors_are_used(policy, sensors, get_position):
    for step in range(150):
        observations = observe_rover(np.array(get_position(step), float))
        policy.act({name: observations[name] for name in sensors})
        assert {policy.status[name] for name in sensors} == {"used"}, step


def test_state_far_outside_the_pairs_is_used_only_if_reached_gradually(policy):
    for step in range(300):
        policy.act({"odometry": np.float32([step / 10, 0]), "goal": np.float32([0.5])})
        assert (policy.status["odometry"], policy.status["goal"]) == ("used", "used")
    policy.reset()
    policy.act({"odometry": np.float32([30, 0]), "goal": np.float32([0.5])})
    assert policy.status["odometry"] == "out of range"


def test_last_sensor_raises_only_when_its_fault_persists(policy):
    black = {"camera": np.zeros((8, 8), np.float32)}
    for step in range(2):
        for _ in range(2):
            policy.act(black)
            assert policy.status["camera"] == "blank"
        with pytest.raises(mb.NoUsableSensorError, match=r"camera is blank.*health_model=false"):
            policy.act(black)
        policy.act({"camera": observe_circle(step)["camera"]})


def test_safe_action_is_taken_at_once_and_detection_can_be_disabled(policy):
    black, safe = {"camera": np.zeros((8, 8), np.float32)}, policy.with_fallback(safe_action=[1, 0])
    safe.act({"camera": observe_circle(0)["camera"]})
    assert safe.act(black).tolist() == [1, 0]
    unchecked = policy.with_fallback(health_model=False)
    unchecked.act(black)
    assert unchecked.status["camera"] == "used"


def test_batch_masks_each_robot_separately(policy):
    batch = policy.create_batch(3)
    for step in range(8):
        robots = [observe_circle(step) for _ in range(3)]
        robots[1]["camera"] = observe_circle(0)["camera"]
        robots[2]["camera"] = np.full((8, 8), 1.001, np.float32)  # `Camera.check` rejects it.
        batch.act({name: [robot[name] for robot in robots] for name in ALL_USED})
    assert [status["camera"] for status in batch.status] == ["used", "stuck", "out of range"]


def test_too_few_pairs_fit_no_model():
    assert make_rover_policy(pair_count=400).controller.perception.health_model is None


def test_evaluation_warns_instead_of_raising_on_a_rejected_last_sensor(policy, caplog):
    with caplog.at_level(logging.WARNING):
        mb.evaluate(policy, RoverWorld(RoverConfig(), 2), ["camera"], range(2))
        assert not caplog.text
        episodes = mb.evaluate(policy, RoverWorld(RoverConfig(light=0), 2), ["camera"], range(2))
    assert len(episodes) == 2
    assert "rejected camera" in caplog.text


@pytest.mark.parametrize("sensor", ["image", "sound"])
def test_bundled_policy_detects_faults_without_timestamps(sensor):
    policy = mb.Policy.load(DEMO_DIRECTORY / "seed-0/policy")
    kinds = ["blank", "saturated", "noise_only", "frozen"]
    faults = [mb.Fault(sensor=sensor, kind=kind) for kind in kinds]
    arguments = policy, mb.make_world("hyperhot", 40), ["image", "sound"], range(10), faults
    results = evaluate_faults(*arguments, True, 0.99, SILENT)
    for result in results:
        assert result.detection.detected == 1
        assert result.detection.detection_delay <= 3
        assert result.detection.false_alarms < 0.005
    assert np.mean([x.won for result in results for x in result.episodes]) >= 0.7


def test_integer_beyond_the_dtype_is_masked_but_a_float_is_an_error():
    policy = mb.Policy.load(DEMO_DIRECTORY / "seed-0/policy")
    observations = mb.make_env("hyperhot").reset(seed=0)[0]
    image = observations["image"].astype(np.int64)
    image[0, 0] = 256
    policy.act(observations | {"image": image})
    assert policy.status == {"image": "out of range", "sound": "used"}
    with pytest.raises(mb.InputError, match="Pass them as uint8"):
        policy.act(observations | {"image": image / 255})


@pytest.mark.parametrize("gain", [0, 0.1])
def test_faint_microphone_is_masked_because_it_disagrees_with_the_image(gain):
    policy, env = mb.Policy.load(DEMO_DIRECTORY / "seed-0/policy"), mb.make_env("hyperhot")
    observations, rng, statuses = env.reset(seed=0)[0], np.random.default_rng(0), []
    for step in range(40):
        if step >= 8:
            hiss = 0 if gain else 100 * rng.standard_normal(observations["sound"].shape)
            observations["sound"] = (gain * observations["sound"] + hiss).astype(np.int16)
        observations = env.step(policy.act(observations))[0]
        statuses.append(policy.status)
    assert {status["image"] for status in statuses} == {"used"}
    assert "used" not in {status["sound"] for status in statuses[11:]}


def test_parked_camera_is_not_stuck_beside_slightly_noisy_odometry(policy):
    rng = np.random.default_rng(0)
    for _ in range(100):
        observations = observe_rover(np.array([0.3, 0.2]))
        observations["odometry"] += rng.normal(0, 0.005, 2)
        policy.act(observations)
        assert policy.status == ALL_USED


def test_sensor_that_never_varies_in_the_pairs_accepts_any_value(monkeypatch):
    read = RoverWorld.read
    monkeypatch.setattr(RoverWorld, "read", lambda w, s, rows: read(w, s, rows) * (s != "goal"))
    policy = make_rover_policy(pair_count=1000)
    for step in range(10):
        policy.act(observe_circle(step) | {"goal": np.float32([20 * (step > 4)])})
        assert policy.status == ALL_USED
