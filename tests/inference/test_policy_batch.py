"""A policy batch gives the results of separate policies."""

import math

import numpy as np
import pytest

import modalbridge as mb
from modalbridge_agents.ddpg import DDPGConfig
from modalbridge_agents.ddpg.agent import DDPG
from tests.support.toys import make_vector_avae, make_vector_spec

SIZE, SENSORS = 4, ("camera", "ear")
ACTIONS = mb.ContinuousActions(low=(0, -1), high=(5, 3))
SPEC = mb.WorldSpec(
    sensors=dict.fromkeys(SENSORS, make_vector_spec(2)), actions=ACTIONS, frames_per_second=10
)


def make_policy(has_latent=True, **fallback):
    encoder = make_vector_avae(SENSORS, 2, modality={"stack": 2})
    pipeline = (
        mb.Perception(encoder) if has_latent else mb.RawSenses(dict(encoder.modalities.items()))
    )
    plugin = mb.Registry.installed().get("memory", "gru")
    memory = plugin.load()(plugin.config(size=8), pipeline.inputs, ACTIONS)
    agent = DDPG(DDPGConfig(), mb.Inputs(memory.size), ACTIONS)
    return mb.Policy(pipeline, agent, SPEC, 2, mb.FallbackConfig(**fallback), memory)


def sample_observation(rng):
    return [None, [math.nan, 0], rng.normal(size=2)][rng.choice(3, p=[0.2, 0.1, 0.7])]


@pytest.mark.parametrize(("has_latent", "safe_action"), [(True, None), (False, [1, 2])])
def test_batch_matches_separate_policies(has_latent, safe_action):
    policy, rng = make_policy(has_latent, safe_action=safe_action), np.random.default_rng(0)
    batch, policies = policy.create_batch(SIZE), [policy.with_fallback() for _ in range(SIZE)]
    statuses, unusable_count = set(), 0
    for step in range(30):
        is_done = rng.random(SIZE) < 0.15
        batch.reset(is_done if step % 2 else np.flatnonzero(is_done).tolist())
        for index in np.flatnonzero(is_done):
            policies[index].reset()
        assert batch.status == [x.status for x in policies]
        readings = {name: [sample_observation(rng) for _ in policies] for name in SENSORS}
        lags = {name: rng.choice([0, 0.05, 0.5, math.nan], SIZE) for name in SENSORS}
        timestamps = {name: step / 10 - lag for name, lag in lags.items()}
        now = step / 10 if step % 3 else None
        actions = batch.act(readings, timestamps, now)
        for index, single in enumerate(policies):
            inputs = [{name: x[name][index] for name in SENSORS} for x in (readings, timestamps)]
            try:
                np.testing.assert_allclose(actions[index], single.act(*inputs, now), atol=1e-5)
            except mb.NoUsableSensorError:
                assert actions[index] is None
            used = [reason == "used" for reason in single.status.values()]
            assert batch.usable[index] == (any(used) if has_latent else all(used))
            statuses |= set(single.status.values())
        assert batch.status == [x.status for x in policies]
        assert batch.ages == [x.ages for x in policies]
        unusable_count += batch.usable.count(False)
    assert statuses >= {"used", "absent", "not finite", "stale"}
    assert 0 < unusable_count < 30 * SIZE


def test_robot_without_usable_sensor_gets_none_and_others_act():
    batch = make_policy().create_batch(2)
    first, second = batch.act({"ear": [None, [0, 1]], "camera": None})
    assert (first, second.shape, batch.usable) == (None, (2,), [False, True])
    assert batch.act({"ear": [None, None]}) == batch.act({}) == [None, None]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (({"ears": np.zeros((2, 2))},), "Did you mean 'ear'"),
        (({"ear": np.zeros((3, 2))},), "must have 2 entries, one per robot, got 3"),
        (({"ear": np.array(1.0)},), "must have 2 entries"),
        (({"ear": [[0, 0], [0]]},), "At batch index 1: Sensor 'ear'"),
        (({"ear": np.zeros((2, 2))}, {"ear": [0.1]}), r"timestamps\['ear'\]` must have 2"),
        (({"ear": np.zeros((2, 2))}, None, "0"), "Invalid timestamp"),
    ],
)
def test_invalid_input_is_rejected_before_any_robot_advances(arguments, message):
    batch = make_policy().create_batch(2)
    with pytest.raises(mb.InputError, match=message):
        batch.act(*arguments)
    assert batch.status == [{}, {}]


@pytest.mark.parametrize("indices", [2, [-1], [True], 0.5, "0"])
def test_reset_rejects_invalid_indices(indices):
    with pytest.raises(mb.InputError, match=r"integers in \[0, 2\) or a boolean mask"):
        make_policy().create_batch(2).reset(indices)
