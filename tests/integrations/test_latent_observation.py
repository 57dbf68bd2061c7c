"""Tests of `LatentObservation`, the Gymnasium wrapper around a trained encoder."""

import math
import re
import runpy
import sys

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

import modalbridge as mb
from modalbridge_encoders.avae import AVAEConfig
from modalbridge_encoders.avae.encoder import AVAE
from modalbridge_modalities.vector import VectorConfig
from modalbridge_modalities.vector.modality import Vector
from tests.support.toys import ROOT, IdentityEncoder, make_policy, make_vector_spec


class CountingEnv(gymnasium.Env):
    """Counts up from its seed in one reused float64 array. `other` must never be read."""

    action_space = spaces.Discrete(1)

    def __init__(self, size=1):
        box = spaces.Box(0, 1000, (size,), np.float64)
        self.observation_space = spaces.Dict(count=box, other=box)
        self.count = np.zeros(size)

    def reset(self, *, seed=None, options=None):
        self.count[:] = seed + 10 * np.arange(len(self.count))
        return {"count": self.count, "other": object()}, {}

    def step(self, action):
        self.count += 1
        return {"count": self.count, "other": object()}, 0, False, False, {}


class RenderedEnv(gymnasium.Env):
    action_space, observation_space = spaces.Discrete(2), spaces.Box(0, 9, (1,))

    def __init__(self, render_mode=None):
        self.metadata, self.render_mode = {"render_modes": ["rgb_array"]}, render_mode

    def reset(self, *, seed=None, options=None):
        return np.float32([3]), {}

    def step(self, action):
        return np.float32([3]), 0, False, False, {}

    def render(self):
        return np.full((4, 4, 3), 7, np.uint8)


@pytest.fixture(scope="module")
def policy():
    return make_policy("pendulum_avae_ddpg")


def test_frame_stack_is_padded_and_cleared_on_reset():
    env = mb.LatentObservation(CountingEnv(), mb.Perception(IdentityEncoder()), ["count"])
    latents = [env.reset(seed=5)[0], env.step(0)[0], env.step(0)[0], env.reset(seed=100)[0]]
    assert np.array(latents).tolist() == [[5, 5], [5, 6], [6, 7], [100, 100]]


def test_nested_sensor_is_resolved_by_key_path():
    box = CountingEnv().observation_space["count"]
    nested = gymnasium.wrappers.TransformObservation(
        CountingEnv(),
        lambda obs: {"arm": {"joints": (None, obs["count"])}},
        spaces.Dict(arm=spaces.Dict(joints=spaces.Tuple([box, box]))),
    )
    flat = gymnasium.wrappers.TransformObservation(
        CountingEnv(),
        lambda obs: {"arm/joints/1": obs["count"]},
        spaces.Dict({"arm/joints/1": box}),
    )
    modality = Vector(VectorConfig(sensor="arm/joints/1"), make_vector_spec(1))
    perception = mb.Perception(AVAE(AVAEConfig(), {"count": modality}))
    first, second = (mb.LatentObservation(env, perception, ["count"]) for env in (nested, flat))
    assert first.reset(seed=5)[0].tolist() == second.reset(seed=5)[0].tolist()


def test_gymnasium_world_exposes_box_observation_and_rendered_image():
    env = mb.make_env("gymnasium", id=f"{__name__}:RenderedEnv", render="image")
    specs = {
        "observation": make_vector_spec(1),
        "image": mb.SensorSpec(shape=(4, 4, 3), dtype="uint8"),
    }
    modalities = {name: Vector(VectorConfig(stack=1), spec) for name, spec in specs.items()}
    perception = mb.Perception(AVAE(AVAEConfig(), modalities))
    observations = {"observation": np.float32([3]), "image": RenderedEnv().render()}
    for name, observation in observations.items():
        reference = gymnasium.wrappers.TransformObservation(
            CountingEnv(), lambda _: observations, env.observation_space
        )
        actual, expected = (
            mb.LatentObservation(base, perception, [name]) for base in (env, reference)
        )
        assert env.reset(seed=0)[0][name].tolist() == observation.tolist()
        assert actual.reset(seed=0)[0].tolist() == expected.reset(seed=0)[0].tolist()


def test_modality_is_masked_when_its_slice_is_not_finite():
    parts = {
        name: Vector(VectorConfig(sensor="count", slice=part), make_vector_spec(1))
        for name, part in {"left": "0:1", "right": "1:2"}.items()
    }
    perception = mb.Perception(AVAE(AVAEConfig(latent_dim=3), parts))
    both = mb.LatentObservation(CountingEnv(2), perception, ["left", "right"])
    left = mb.LatentObservation(CountingEnv(2), perception, ["left"])
    assert not np.allclose(both.reset(seed=0)[0], left.reset(seed=0)[0])
    both.unwrapped.count[1] = math.nan
    assert both.step(0)[0] == pytest.approx(left.step(0)[0], abs=1e-6)
    assert both.status == {"left": "used", "right": "not finite"}
    both.unwrapped.count[0] = math.inf
    with pytest.raises(mb.NoUsableSensorError, match="not finite"):
        both.step(0)


@pytest.mark.filterwarnings("ignore:.*(different from the unwrapped|symmetric and normalized)")
@pytest.mark.parametrize("modalities", [["image"], ["sound"], ["image", "sound"]])
def test_latent_matches_policy_for_every_modality_subset(policy, modalities):
    policy.save("policy")
    env = mb.LatentObservation(mb.make_env("pendulum"), "policy", modalities)
    plain = mb.make_env("pendulum")
    latent, observations = env.reset(seed=3)[0], plain.reset(seed=3)[0]
    policy.reset()
    for _ in range(5):
        action = policy.act({sensor: observations[sensor] for sensor in modalities})
        assert latent.tolist() == policy._state["latent"][0].tolist()
        latent, observations = env.step(action)[0], plain.step(action)[0]
    noisy = mb.LatentObservation(plain, policy, ["image"], noise=1)
    assert env.observation_space == noisy.observation_space
    check_env(env)
    check_env(noisy, skip_render_check=True)


def test_noise_is_seeded_sample_of_latent_residuals(policy):
    perception = policy.controller.perception
    image, sound = perception.examples

    def compute_first_latent(noise, seed):
        env = mb.LatentObservation(mb.make_env("pendulum"), perception, ["image"], noise=noise)
        return torch.from_numpy(env.reset(seed=seed)[0])

    offsets = [
        compute_first_latent(0.5, seed) - compute_first_latent(0, seed) for seed in (1, 1, 2)
    ]
    assert offsets[0].equal(offsets[1])
    assert not offsets[0].allclose(offsets[2], atol=1e-3)
    assert ((sound - image) / 2 - offsets[0]).norm(dim=1).min() < 1e-5


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"modalities": ["cont"]}, "Did you mean 'count'"),
        ({"modalities": "count"}, "a list of one or more"),
        ({"env": CountingEnv(2)}, r"encoder expects float32 \[1\]"),
        ({"env": gymnasium.make("CartPole-v1")}, "a Dict with the key 'count'"),
        ({"env": mb.make_env("pendulum")}, "no sensor 'count'"),
        ({"encoder": mb.RawSenses({})}, "no shared latent"),
        ({"noise": math.nan}, "noise must be finite and non-negative"),
    ],
)
def test_constructor_rejects_invalid_arguments(overrides, message):
    defaults = {
        "env": CountingEnv(),
        "encoder": mb.Perception(IdentityEncoder()),
        "modalities": ["count"],
    }
    with pytest.raises(mb.InputError, match=message):
        mb.LatentObservation(**defaults | overrides)


def test_stable_baselines_trains_on_one_sensor_and_runs_on_another(monkeypatch, capsys):
    sizes = ["--pairs=1000", "--encoder-steps=10", "--steps=150", "--episodes=1"]
    monkeypatch.setattr(sys, "argv", ["sb3_transfer.py", *sizes])
    runpy.run_path(str(ROOT / "examples/sb3_transfer.py"), run_name="__main__")
    scores = dict(re.findall(r"(\w+) +(-\d+\.\d\d) reward", capsys.readouterr().out))
    assert list(scores) == ["untrained", "image", "sound"]
    assert scores["untrained"] != scores["image"]
