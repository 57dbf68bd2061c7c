"""Write samples of every saved format, with the outputs that they must reproduce.

When a format changes, run `make_samples.py tests/compatibility/stored/format-N` and update the
manifest, as tests/compatibility/README.md describes. Never regenerate an older format's samples.
"""

import argparse
import hashlib
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch

import modalbridge as mb

RECIPE = """
world.type = "pendulum"
modalities.sound = { type = "vector", hidden = [8], decoder_hidden = [8] }
modalities.state = { type = "vector", hidden = [8], decoder_hidden = [8] }
data = { pairs = 600, worlds = 2 }
encoder = { type = "avae", latent_dim = 1, steps = 300, batch_size = 16, precision = "float32" }
agent = { type = "ddpg", hidden = [8], steps = 200, worlds = 2, warm_up = 50, batch_size = 16 }
protocol = { type = "zero_shot", train = ["state"], test = [["sound"]], episodes = 2 }
"""
FAULTS = """
fallback = { stale_frames = 2, safe_action = [0.5] }
faults = [{ kind = "dead", sensor = "sound" }, { kind = "noisy", severity = [0.5, 2] }]
"""
PROBE_RECIPE = """
world.type = "object_room"
modalities.image = { type = "image", layout = "HWC", size = 5, stack = 1, hidden = [8] }
data.pairs = 2000
memory = { type = "pbl", size = 8, hidden = [8], latent_dim = 4, steps = 10, batch_size = 64 }
protocol = { type = "probe", train = ["image"], pairs = 2000, steps = 20, hidden = [8] }
"""
STUDY = """
variations.only.recipe = "sample.toml"
published = [{ variation = "only", test = ["sound"], score = "reward_per_step", mean = -2.0 }]
"""
SAVED_FILES = {
    "results.json",
    "study.json",
    "recipe.toml",
    "policy.safetensors",
    "encoder.safetensors",
}
STEP_COUNT = 12
SENSORS = {
    "image": mb.SensorSpec(shape=(12, 12, 3), dtype="uint8", low=0, high=255),
    "sound": mb.SensorSpec(shape=(2, 64), dtype="int16", low=-8000, high=8000, sample_rate=8000),
    "grid": mb.SensorSpec(shape=(2, 2), dtype="int64", low=0, high=2),
    "text": mb.SensorSpec(shape=(16,), dtype="uint8", text=True),
    "state": mb.SensorSpec(shape=(3,), dtype="float32"),
}
CONVOLUTIONS = [{"channels": 2, "kernel": 3, "stride": 2, "padding": 1}] * 2
IMAGE = {"type": "image", "sensor": "image", "layout": "HWC", "size": 8, "stack": 1}
MODALITIES = {
    "dense": IMAGE | {"size": 4, "bgr": True, "stack": 2},
    "image": IMAGE | {"convolutions": CONVOLUTIONS},
    "unscaled": IMAGE | {"convolutions": CONVOLUTIONS, "standardise": False, "norm": "none"},
    "spectrum": {"type": "sound", "sensor": "sound", "slice": "0:1", "stack": 1},
    "bands": {"type": "sound", "sensor": "sound", "bands": 4},
    "grid": {"type": "grid"},
    "text": {"type": "text", "words": 3, "vocabulary": 8},
    "state": {"type": "vector"},
    "minmax": {"type": "vector", "sensor": "state", "scaling": "minmax", "norm": "batch"},
}
ENCODER_SETTINGS = {
    "gmc": {"common_dim": 4, "head_hidden": [4]},
    "jmvae": {"joint_hidden": [4]},
    "m2vae": {"joint_hidden": [4]},
    "muse": {"code_dim": 3, "top_hidden": [4]},
}
PREDICTION = {"horizon": 2, "sampled_times": 2, "sampled_horizons": 1, "latent_dim": 4}
MEMORY_SETTINGS = {
    "gru": {},
    "cpc": PREDICTION | {"hidden": [4], "negatives": 2},
    "pbl": PREDICTION | {"hidden": [4], "skip": True},
    "random_projection": PREDICTION | {"hidden": [4]},
    "pixel_control": {},
    "simcore_draw": PREDICTION | {"draws": 2, "draw_size": 4},
}
OFF_POLICY = {"warm_up": 64, "update_every": 16}
AGENTS = {
    "ddpg": OFF_POLICY | {"type": "ddpg"},
    "td3": OFF_POLICY | {"type": "td3"},
    "sac": OFF_POLICY | {"type": "sac"},
    "ppo": {"type": "ppo", "horizon": 8, "learning_rate": 0.03},
    "ppo_discrete": {"type": "ppo", "horizon": 8, "steps": 1500, "learning_rate": 0.02},
    "dqn": OFF_POLICY | {"type": "dqn", "steps": 1500, "learning_rate": 0.02, "discount": 0.1},
}
AGENTS["dqn_plain"] = AGENTS["dqn"] | {"dueling": False, "norm": "none"}
AGENTS["dqn_levels"] = AGENTS["dqn"] | {"levels": 3}
DISCRETE_AGENTS = {"dqn", "dqn_plain", "ppo_discrete"}
# Modalities, encoder, memory and agent. A policy with no encoder acts on raw sensors.
POLICIES = [
    (["image", "spectrum", "grid", "text", "state"], "avae", None, "ddpg"),
    (["dense", "bands"], "contrastive", None, "td3"),
    (["state", "grid"], "gmc", None, "dqn"),
    (["unscaled", "minmax"], "jmvae", None, "sac"),
    (["state", "text", "grid"], "m2vae", None, "ppo"),
    (["state", "bands"], "mmvae", "gru", "ppo"),
    (["state", "dense"], "mopoe", "pbl", "sac"),
    (["state", "image"], "muse", None, "td3"),
    (["state", "grid"], "mvae", None, "ppo_discrete"),
    (["image", "spectrum", "grid", "text", "state"], None, None, "sac"),
    (["state"], None, None, "dqn_plain"),
    (["state"], None, None, "dqn_levels"),
    (["dense", "bands"], None, None, "ddpg"),
    (["state", "grid"], None, "gru", "dqn"),
    (["state", "text"], None, "cpc", "ppo"),
    (["image", "text"], None, "pbl", "ppo"),
    (["state", "bands"], None, "random_projection", "td3"),
    (["image"], None, "pixel_control", "ppo"),
    (["image", "state"], None, "simcore_draw", "ppo"),
]


class SampleWorldConfig(mb.WorldConfig):
    """Five sensors observe one of three labels. The reward is highest for that label's action."""

    discrete: bool = False

    def spec(self):
        continuous = mb.ContinuousActions(low=(-2,), high=(4,))
        actions = mb.DiscreteActions(count=3, start=1) if self.discrete else continuous
        return mb.WorldSpec(sensors=SENSORS, actions=actions)


class SampleWorld(mb.World):
    def __init__(self, config, count):
        super().__init__(config, count)
        self.seeds = np.zeros(count, np.int64)
        self.steps = np.zeros(count, np.int64)

    def reset(self, rows, seeds):
        self.seeds[rows], self.steps[rows] = seeds, 0

    def step(self, rows, actions):
        labels = np.array([self.sample_observation(index)["label"] for index in rows])
        targets = labels + 1 if self.config.discrete else 3 * labels - 2
        self.steps[rows] += 1
        truncated = self.steps[rows] >= STEP_COUNT
        rewards = -np.abs(actions.reshape(-1) - targets).astype(float)
        return mb.Outcome(rewards, np.zeros_like(truncated), truncated)

    def read(self, sensor, rows):
        observations = [self.sample_observation(index)[sensor] for index in rows]
        return np.array(observations, SENSORS[sensor].dtype)

    def sample_observation(self, env_index):
        rng = np.random.default_rng([self.seeds[env_index], self.steps[env_index]])
        label = rng.integers(3)
        text = [b"go left", b"stay right here", b"go right"][label]
        return {
            "label": label,
            "image": rng.integers(0, 100, (12, 12, 3)) + 150 * np.eye(3)[label],
            "sound": rng.integers(-2000, 2000, (2, 64)) * (label + 1),
            "grid": [[label, rng.integers(3)], [rng.integers(3), label]],
            "text": np.frombuffer(text.ljust(16, b"\0"), np.uint8),
            "state": 10 + 5 * np.eye(3)[label] + rng.normal(0, 0.3, 3),
        }


def build_recipe_tables(modalities, encoder, memory, agent):
    networks = {"hidden": [6], "decoder_hidden": [4]}
    training = {"batch_size": 32, "precision": "float32"}
    tables = {
        "world": {"type": "sample", "discrete": agent in DISCRETE_AGENTS},
        "modalities": {name: MODALITIES[name] | networks for name in modalities},
        "data": {"pairs": 600, "worlds": 8},
        "agent": training | {"hidden": [8], "steps": 256, "worlds": 8} | AGENTS[agent],
        "protocol": {"type": "direct", "train": modalities, "episodes": 1, "controls": False},
    }
    if encoder:
        tables["encoder"] = training | ENCODER_SETTINGS.get(encoder, {})
        tables["encoder"] |= {"type": encoder, "latent_dim": 2, "steps": 60, "learning_rate": 0.02}
        tables["protocol"] |= {"type": "zero_shot", "train": modalities[:1]}
        tables["protocol"]["test"] = [modalities[1:]]
    if memory:
        tables["memory"] = training | {"type": memory, "size": 6, "length": 8, "steps": 5}
        tables["memory"] |= MEMORY_SETTINGS[memory]
        if AGENTS[agent]["type"] in ("dqn", "ppo"):  # Other agents need a frozen memory.
            tables["protocol"]["type"] = "joint"
    if agent == "ddpg":
        tables["world"]["action_repeat"] = 2
    return tables


def record_observations(env, path):
    observations = [env.reset(seed=0)[0]]
    env.action_space.seed(0)
    observations += [env.step(env.action_space.sample())[0] for _ in range(STEP_COUNT - 1)]
    arrays = {name: np.stack([step[name] for step in observations]) for name in observations[0]}
    np.savez_compressed(path, **arrays)
    return observations


def compute_actions(policy, observations, sensors):
    policy.reset()
    inputs = [{name: observation[name] for name in sensors} for observation in observations]
    return np.array([policy.act(observation) for observation in inputs])


def record_actions(directory, observations, sensor_subsets):
    """Return the actions for each subset, or None if they are constant or sensitive to rounding."""
    policy, perturbed = mb.Policy.load(directory), mb.Policy.load(directory)
    for parameter in perturbed.agent.actor.parameters():
        parameter.data *= 1 + 1e-4 * torch.randn_like(parameter)
    cases = []
    for sensors in sensor_subsets:
        actions = compute_actions(policy, observations, sensors)
        if not np.allclose(compute_actions(perturbed, observations, sensors), actions, atol=0.01):
            return None
        cases.append({"sensors": sensors, "actions": actions.tolist()})
    return cases if np.ptp(cases[0]["actions"]) > 0.02 else None


def record_latents(directory, env, observations, modalities):
    latents = {}
    for name in modalities:
        wrapper = mb.LatentObservation(env, mb.Policy.load(directory), [name])
        latents[name] = [wrapper.observation(step).tolist() for step in observations]
    return latents


def write_json(path, value):
    path.write_text(json.dumps(value) + "\n")


def write_policies(work_directory, output_directory, options):
    registry = mb.Registry.installed()
    registry.add("world", "sample", SampleWorldConfig, SampleWorld)
    output_directory.mkdir()
    env = mb.make_env("sample", registry=registry)
    observations = record_observations(env, output_directory / "observations.npz")
    for modalities, encoder, memory, agent in POLICIES:
        name = "-".join(filter(None, [encoder or "raw", memory, agent]))
        tables = build_recipe_tables(modalities, encoder, memory, agent)
        sensors = [MODALITIES[modality].get("sensor", modality) for modality in modalities]
        subsets = [sensors, *([sensor] for sensor in sensors if encoder)]
        for seed in range(10):
            recipe = mb.Recipe.from_dict(tables | {"seeds": [seed]}, registry=registry)
            result = mb.run(recipe, work_directory / f"{name}-{seed}", **options)
            source = result.folder / f"seed-{seed}/policy"
            if cases := record_actions(source, observations, subsets):
                break
        else:
            raise RuntimeError(f"Policy {name} has constant or unstable actions for all 10 seeds.")
        directory = output_directory / name
        directory.mkdir()
        shutil.copy(source / "policy.safetensors", directory)
        latents = record_latents(directory, env, observations, modalities) if encoder else {}
        write_json(directory / "expected.json", {"cases": cases, "latents": latents})


def write_demo_actions(output_directory):
    """Record the bundled policy's actions. The policy itself is too large to copy."""
    output_directory.mkdir()
    directory = Path(mb.__file__).parent / "demo/seed-0/policy"
    env = mb.make_env("hyperhot")
    observations = record_observations(env, output_directory / "observations.npz")
    expected = {
        "sha256": hashlib.sha256((directory / "policy.safetensors").read_bytes()).hexdigest(),
        "cases": record_actions(directory, observations, [["sound"], ["image"]]),
    }
    assert expected["cases"], "The demo policy has constant or unstable actions."
    write_json(output_directory / "expected.json", expected)


def write_runs(work_directory, output_directory, options):
    texts = {"sample": RECIPE, "study": STUDY, "faults": RECIPE + FAULTS, "probe": PROBE_RECIPE}
    for name, text in texts.items():
        (work_directory / f"{name}.toml").write_text(text)
    runs = work_directory / "runs"
    mb.run_study(work_directory / "study.toml", runs / "study", jobs=1, **options)
    pretraining = mb.Recipe.load(work_directory / "sample.toml", {"protocol.type": "pretrain"})
    mb.run(pretraining, runs / "encoder", **options)
    for name in ("faults", "probe"):
        mb.run(mb.Recipe.load(work_directory / f"{name}.toml"), runs / name, **options)
    for source in runs.rglob("*"):
        if source.name in SAVED_FILES:
            destination = output_directory / source.relative_to(runs)
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, destination)

    policy = mb.Policy.load(output_directory / "study/only/seed-0/policy")
    env, records = mb.make_env("pendulum"), []
    observation, _ = env.reset(seed=0)
    for sensors in [["sound"], ["sound", "state"], ["state"]] * 2:
        inputs = {sensor: np.asarray(observation[sensor]).tolist() for sensor in sensors}
        action = policy.act(inputs)
        records.append({"readings": inputs, "action": action.tolist()})
        observation, *_ = env.step(action)
    write_json(output_directory / "actions.json", records)


def write_samples(work_directory, output_directory):
    options = {"cache": work_directory / "cache", "progress": False, "report": False}
    write_runs(work_directory, output_directory, options)
    write_demo_actions(output_directory / "demo")
    write_policies(work_directory, output_directory / "policies", options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path, help="Must not exist yet.")
    arguments = parser.parse_args()
    arguments.output_directory.mkdir()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_samples(Path(temporary_directory), arguments.output_directory)
