"""Files that a release stored still open, and give the recorded actions and latents."""

import hashlib
import json
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import modalbridge as mb

from .constants import STORED

# Allows for float32 rounding on other CPUs. Each policy's actions span at least 0.02.
TOLERANCE = 1e-3
POLICIES = sorted(path.parent for path in STORED.glob("*/policies/*/policy.safetensors"))
RUNS = sorted(path.parent for path in STORED.rglob("results.json"))


def format_test_id(path):
    return path.relative_to(STORED).as_posix()


@pytest.fixture(params=sorted(STORED.glob("format-*")), ids=format_test_id)
def samples(request, tmp_path):
    """A writable copy of one format's samples."""
    return shutil.copytree(request.param, tmp_path / "samples")


def read_json(path):
    return json.loads(path.read_text())


def read_observations(directory):
    with np.load(directory / "observations.npz") as arrays:
        return [dict(zip(arrays, values)) for values in zip(*arrays.values())]


def assert_actions_match(policy, observations, cases):
    for case in cases:
        policy.reset()
        actions = [policy.act({n: step[n] for n in case["sensors"]}) for step in observations]
        np.testing.assert_allclose(
            actions, case["actions"], atol=TOLERANCE, err_msg=f"sensors={case['sensors']}"
        )


class ReplayEnv(gymnasium.Env):
    """Returns recorded observations in order, whatever the action."""

    def __init__(self, observations):
        self.observations = observations
        self.action_space = gymnasium.spaces.Discrete(1)
        spaces = {
            name: gymnasium.spaces.Box(
                min(step[name].min() for step in observations),
                max(step[name].max() for step in observations),
                value.shape,
                value.dtype,
            )
            for name, value in observations[0].items()
        }
        self.observation_space = gymnasium.spaces.Dict(spaces)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.iterator = iter(self.observations)
        return next(self.iterator), {}

    def step(self, action):
        return next(self.iterator), 0.0, False, False, {}


def compute_latents(encoder, modality, observations):
    env = mb.LatentObservation(ReplayEnv(observations), encoder, [modality])
    return [env.reset(seed=0)[0], *(env.step(0)[0] for _ in observations[1:])]


@pytest.mark.parametrize("directory", POLICIES, ids=format_test_id)
def test_policy_gives_the_recorded_actions_and_latents(directory):
    expected = read_json(directory / "expected.json")
    observations = read_observations(directory.parent)
    policy = mb.Policy.load(directory)
    assert_actions_match(policy, observations, expected["cases"])
    for modality, latents in expected["latents"].items():
        actual = compute_latents(policy, modality, observations)
        np.testing.assert_allclose(actual, latents, rtol=TOLERANCE, atol=TOLERANCE)
    policy.save("saved_again")
    assert_actions_match(mb.Policy.load("saved_again"), observations, expected["cases"][:1])


def test_demo_policy_gives_the_recorded_actions(samples):
    directory = Path(mb.__file__).parent / "demo/seed-0/policy"
    expected = read_json(samples / "demo/expected.json")
    path = directory / "policy.safetensors"
    if not path.exists() or hashlib.sha256(path.read_bytes()).hexdigest() != expected["sha256"]:
        pytest.skip("The bundled demo policy was replaced after these actions were recorded.")
    observations = read_observations(samples / "demo")
    assert_actions_match(mb.Policy.load(directory), observations, expected["cases"])


def test_policy_of_a_study_gives_the_recorded_actions(samples):
    policy = mb.Policy.load(samples / "study/only/seed-0/policy")
    records = read_json(samples / "actions.json")
    actions = [policy.act(record["readings"]) for record in records]
    np.testing.assert_allclose(actions, [record["action"] for record in records], atol=1e-4)


def test_policy_keeps_its_fallback_settings(samples):
    policy = mb.Policy.load(samples / "faults/seed-0/policy")
    np.testing.assert_allclose(policy.act({"state": None}), [0.5])


def test_encoder_equals_the_one_in_the_policy_and_can_be_reused(samples):
    env = mb.make_env("pendulum")
    observations = [env.reset(seed=seed)[0] for seed in range(4)]
    encoders = mb.load_encoder(samples / "encoder"), mb.load_encoder(samples / "study/only")
    for modality in ("sound", "state"):
        first, second = (compute_latents(x, modality, observations) for x in encoders)
        np.testing.assert_allclose(first, second, atol=1e-6)
        assert np.ptp(first) > 0.01
    overrides = {"encoder.from": str(samples / "encoder")}
    recipe = mb.Recipe.load(samples / "study/only/recipe.toml", overrides)
    assert mb.run(recipe, progress=False).rows


@pytest.mark.parametrize("directory", RUNS, ids=format_test_id)
def test_run_opens_with_all_its_records_and_curves(directory):
    expected, result = read_json(directory / "results.json"), mb.Result.load(directory)
    for stored, loaded in zip(expected["rows"], result.rows, strict=True):
        assert stored.items() <= dict(loaded).items()
    for stored, loaded in zip(expected.get("curves", []), result.curves, strict=True):
        assert [list(point) for point in loaded.points] == stored["points"]
    mb.Recipe.load(directory / "recipe.toml")


@pytest.mark.parametrize("run", ["study/only", "faults"])
def test_run_evaluates_to_its_stored_return(samples, run):
    def find_return(records):
        return next(x["return"] for x in records if x["method"] == "avae+ddpg" and not x["fault"])

    expected = find_return(read_json(samples / run / "results.json")["rows"])
    actual = find_return(mb.evaluate_run(samples / run, progress=False).rows)
    assert actual == pytest.approx(expected, rel=0.01)


def test_report_shows_stored_and_published_scores(samples):
    mb.write_report([samples / name for name in ("study", "encoder", "faults", "probe")], "report")
    page = Path("report/report.html").read_text()
    record = read_json(samples / "study/only/results.json")["rows"][-1]
    for expected in (f"{record['reward_per_step']:.3f}", "-2.000", "noisy"):
        assert expected in page
