"""Toy worlds, agents and factories with analytically known results."""

import hashlib
import json
import math
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

import modalbridge as mb
from modalbridge.recipes.files import list_bundled_recipes
from modalbridge_agents.dqn import DQNConfig
from modalbridge_agents.dqn.agent import DQN
from modalbridge_encoders.gaussian import Gaussian
from modalbridge_modalities.vector import VectorConfig
from modalbridge_modalities.vector.modality import Vector
from tests.support.forking import run_forked

ROOT = Path(__file__).parents[2]
_INSTALLED = mb.Registry.installed()
ENCODERS = [plugin.name for plugin in _INSTALLED.list_plugins("encoder")]
STUDIES = [
    name for name, path in list_bundled_recipes().items() if "[variations" in path.read_text()
]
# `lerobot_imitation` needs `data.path`, so it has its own test.
RECIPES = [name for name in list_bundled_recipes() if name not in [*STUDIES, "lerobot_imitation"]]

# Overrides that make any bundled recipe run in seconds.
TINY = {
    "data.pairs": 2000,
    "encoder.steps": 10,
    "encoder.batch_size": 32,
    "agent.steps": 1200,
    "agent.warm_up": 500,
    "agent.worlds": 32,
    "agent.batch_size": 32,
    "agent.update_every": 100,
    "protocol.episodes": 8,
    "protocol.audit_episodes": 0,
}
# For any recipe, in tests that do not depend on what it learns or on the episode count.
MINIMAL = TINY | {"data.pairs": 600, "encoder.steps": 2, "protocol.episodes": 2}
MINIMAL |= {"agent.steps": 256, "agent.warm_up": 64, "agent.update_every": 64}
# Adds small networks and short episodes, for recipes with the modalities image and sound.
BRIEF = MINIMAL | {"world.action_repeat": 10, "agent.hidden": [16], "encoder.latent_dim": 8}
BRIEF |= {
    f"modalities.{name}.{key}": [16]
    for name in ("image", "sound")
    for key in ("hidden", "decoder_hidden")
}


def format_flags(overrides):
    return [f"--set={key}={json.dumps(value)}" for key, value in overrides.items()]


TINY_FLAGS = format_flags(TINY)
# For tests that need at most one result record.
BRIEF_FLAGS = format_flags(BRIEF | {"protocol.test": [["sound"]], "protocol.controls": False})


def run_cli(*arguments, **options):
    return run_forked("-m", "modalbridge", *arguments, **options)


def run_python(code, **options):
    """Run `code` in a new interpreter. `run_forked` saves several seconds of imports."""
    command = [sys.executable, "-c", code]
    process = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


def hash_weights(module):
    tensors = module.state_dict().values()
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()


def make_vector_spec(size):
    return mb.SensorSpec(shape=(size,), dtype="float32")


class CounterConfig(mb.WorldConfig):
    ending: str = "terminated"
    start: int = 0
    continuous: bool = False

    def spec(self):
        box = mb.ContinuousActions(low=(0, -1), high=(5, 3))
        actions = box if self.continuous else mb.DiscreteActions(count=3, start=self.start)
        return mb.WorldSpec(sensors={"count": make_vector_spec(1)}, actions=actions)


class CounterWorld(mb.World):
    """Env 0 counts 0 to 7, then 100 to 107, ...; other envs count from 1000 and never end.

    The reward is -1 per env step. `read` reuses one buffer, to expose missing copies.
    """

    def __init__(self, config=None, count=1):
        super().__init__(config or CounterConfig(), count)
        self.value = np.zeros(count, np.float32)
        self.buffer = np.zeros((count, 1), np.float32)
        self.resets = 0
        self.received = []

    def reset(self, rows, seeds):
        self.value[rows] = np.where(rows == 0, 100 * self.resets, 1000)
        self.resets += 0 in rows

    def step(self, rows, actions):
        self.received += actions.tolist()
        self.value[rows] += 1
        ended = (rows == 0) & (self.value[rows] % 100 == 7)
        ending = self.config.ending
        return mb.Outcome(
            -np.ones(len(rows)), ended & (ending != "truncated"), ended & (ending != "terminated")
        )

    def read(self, sensor, rows):
        self.buffer[: len(rows), 0] = self.value[rows]
        return self.buffer[: len(rows)]


class SignpostConfig(mb.WorldConfig):
    """Two sensors with different encodings identify the rewarded action out of three."""

    def spec(self):
        sensors = {
            "sign": make_vector_spec(3),
            "voice": make_vector_spec(3),
            "state": make_vector_spec(1),
        }
        return mb.WorldSpec(sensors=sensors, actions=mb.DiscreteActions(count=3))


class SignpostWorld(mb.World):
    CODES = {  # noqa: RUF012
        "sign": np.eye(3),
        "voice": np.array([[500, 0.2, 1], [400, 0.1, 1], [450, 0.3, 1]]),
        "state": np.arange(3)[:, None],
    }

    def __init__(self, config, count):
        super().__init__(config, count)
        self.answer = np.zeros(count, np.int64)

    def reset(self, rows, seeds):
        self.answer[rows] = seeds % 3

    def step(self, rows, actions):
        won, ended = actions == self.answer[rows], np.ones(len(rows), bool)
        return mb.Outcome(won.astype(float), ended, ~ended, won)

    def read(self, sensor, rows):
        return self.CODES[sensor][self.answer[rows]].astype(np.float32)


def create_registry():
    registry = mb.Registry.installed()
    registry.add("world", "counter", CounterConfig, CounterWorld)
    registry.add("world", "signpost", SignpostConfig, SignpostWorld)
    return registry


def make_signpost_recipe(registry=None, **tables):
    small = {"type": "vector", "hidden": [32], "decoder_hidden": [32], "stack": 1}
    values = {
        "world": {"type": "signpost"},
        "modalities": {"sign": small, "voice": small},
        "data": {"pairs": 600},
        "encoder": {"type": "avae", "latent_dim": 4, "steps": 200, "batch_size": 32},
        "agent": {
            "type": "dqn",
            "hidden": [32],
            "steps": 3000,
            "worlds": 32,
            "warm_up": 100,
            "update_every": 32,
            "batch_size": 32,
            "learning_rate": 0.01,
        },
        "protocol": {"type": "zero_shot", "train": ["sign"], "test": [["voice"]], "episodes": 300},
    }
    values["protocol"]["audit_episodes"] = 0
    for name, overrides in tables.items():
        values[name] = (
            values.get(name, {}) | overrides if isinstance(overrides, dict) else overrides
        )
    return mb.Recipe.from_dict(values, registry=registry or create_registry())


class IdentityEncoder(mb.MultimodalEncoder):
    """Returns the frame stack as the latent, so that tests can inspect an agent's inputs."""

    def __init__(self, stack=2):
        modality = Vector(VectorConfig(stack=stack), make_vector_spec(1))
        super().__init__(mb.EncoderConfig(latent_dim=stack), {"count": modality})

    def losses(self, batch):
        raise NotImplementedError

    def latent(self, batch):
        return batch.readings["count"].flatten(2)


class FunctionModule(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


class ScriptedAgent(mb.Agent):
    """Acts with a fixed `function` of the latent, and exposes the replay buffer as `replay`."""

    def __init__(self, actions, function=None, steps=20, latent_dim=2):
        config = mb.AgentConfig(steps=steps, precision="float32", normalize_rewards=False)
        super().__init__(config, mb.Inputs(latent_dim), actions)
        self.actor = FunctionModule(function or (lambda z: torch.zeros(len(z), dtype=torch.int64)))

    def explore(self, latents, progress, rng):
        return self.actor(latents)

    def learn(self, replay, progress, rng):
        self.replay = replay
        return {}


def make_vector_encoder(kind, names=("a", "b"), size=3, modality=None, **settings):
    config = VectorConfig(**{"hidden": [16], "decoder_hidden": [16], **(modality or {})})
    modalities = {name: Vector(config, make_vector_spec(size)) for name in names}
    plugin = _INSTALLED.get("encoder", kind)
    settings = {"latent_dim": 4, "precision": "float32", **settings}
    return plugin.load()(plugin.config(**settings), modalities)


make_vector_avae = partial(make_vector_encoder, "avae")


def make_random_batch(names, batch_size=6):
    return mb.Batch.complete({name: torch.randn(batch_size, 1, 2, 3) for name in names})


def make_gaussian(mean, variance):
    return Gaussian(torch.tensor([float(mean)]), torch.tensor([math.log(variance)]))


def make_pairs(**features):
    """Return Pairs of `features` by modality name, with one env step per episode."""
    count = len(next(iter(features.values())))
    return mb.Pairs(
        {name: np.asarray(values, np.float32) for name, values in features.items()},
        {name: np.ones(count, bool) for name in features},
        np.zeros(count, np.int64),
        np.ones(count, bool),
    )


def make_small_dqn(latent_dim, actions, **settings):
    small = {"hidden": [16], "steps": 600, "worlds": 4, "warm_up": 100, "update_every": 50}
    return DQN(DQNConfig(**{**small, "batch_size": 16, **settings}), mb.Inputs(latent_dim), actions)


def use_stock_tianshou(monkeypatch):
    """Patch new agents to use Tianshou's unmodified policies, optimizers and target networks."""
    from tianshou.algorithm.optim import AdamOptimizerFactory  # noqa: PLC0415

    from modalbridge_agents import tianshou_adapter as adapter  # noqa: PLC0415

    for name in ("DQN", "DDPG", "TD3", "SAC", "AutoAlpha"):
        monkeypatch.setattr(adapter, name, getattr(adapter, name).__bases__[-1])
    for policy in (adapter.QPolicy, adapter.DeterministicPolicy, adapter.SACPolicy):
        monkeypatch.delattr(policy, "forward")
    monkeypatch.setattr(adapter, "AdamFactory", lambda rate: AdamOptimizerFactory(lr=rate))


def make_policy(name, **overrides):
    """Build a policy for recipe `name`, with fitted normalization and an untrained actor."""
    torch.manual_seed(0)
    recipe = mb.Recipe.load(name, {"encoder.steps": 5, "encoder.batch_size": 32, **overrides})
    world = recipe.world.build(16)
    modalities = {m: x.build(world.spec.sensors[m]) for m, x in recipe.modalities.items()}
    pairs = mb.collect_pairs(world, modalities, mb.DataConfig(pairs=1500))
    perception = mb.train_encoder(recipe.encoder.build(modalities), pairs)
    agent = recipe.agent.build(perception.inputs, world.spec.actions)
    return mb.Policy(perception, agent, world.spec, recipe.world.config.action_repeat)
