"""The baseline comparisons. All implementations in one take their settings from the same recipe."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import modalbridge as mb

from .. import fixtures
from ..options import Options

OURS, OURS_FLOAT32 = "ours", "ours-float32"
TIANSHOU_COLLECTION = 2048
"""Tianshou's default number of steps per collection. It scans its entire buffer after each."""
EPOCH_BATCHES = 50


@dataclass(frozen=True)
class Workload:
    """A recipe and the number of samples that training on it processes."""

    recipe: mb.Recipe
    sample_count: int
    """Number of agent steps, or of pairs for an encoder."""


@dataclass(frozen=True)
class Comparison:
    """A training speed comparison between modalbridge and one or more baseline libraries."""

    build_workload: Callable[[int], Workload]
    """Takes the approximate number of agent steps, or of gradient steps for an encoder."""
    steps: int
    entry_point: str
    """Our "module:function". It takes a baseline's arguments and an `UpdateCounter`."""
    baselines: Mapping[str, str]
    """Each is a "module:function" that maps (recipe, seed, files) to a training function."""
    files: Mapping[str, Callable[[Options], Path]] = field(default_factory=dict)
    scored_steps: int | None = None
    trains_encoder: bool = False
    parameter_tolerance: float = 0

    @property
    def implementations(self) -> dict[str, str]:
        """The "module:function" entry point of each implementation, by name."""
        return {OURS: self.entry_point, OURS_FLOAT32: self.entry_point, **self.baselines}


def _round_up(count: float, unit: int) -> int:
    return unit * math.ceil(count / unit)


def _build_off_policy_workload(name: str, steps: int, overrides: Mapping[str, Any]) -> Workload:
    """Round `steps` and the warm-up so that every library performs the same number of updates."""
    agent = mb.Recipe.load(name).to_dict()["agent"]
    unit = math.lcm(agent["worlds"], agent["update_every"])
    warm_up = _round_up(min(agent["warm_up"], steps / 40), unit)
    steps = warm_up + _round_up(steps, math.lcm(unit, TIANSHOU_COLLECTION))
    counts = {"agent.steps": steps, "agent.warm_up": warm_up, "agent.latent_noise": 0}
    return Workload(mb.Recipe.load(name, {**counts, **overrides}), steps)


def _build_dqn_workload(steps: int) -> Workload:
    return _build_off_policy_workload(fixtures.HEADLINE, steps, {})


def _build_plain_dqn_workload(steps: int) -> Workload:
    plain = {"agent.double": False, "agent.dueling": False, "agent.huber_delta": 1}
    return _build_off_policy_workload(fixtures.HEADLINE, steps, plain)


def _build_ddpg_workload(steps: int) -> Workload:
    """Use one learning rate for the actor and the critic, as Stable-Baselines3 requires."""
    name = "pendulum_avae_ddpg"
    learning_rate = mb.Recipe.load(name).to_dict()["agent"]["learning_rate"]
    return _build_off_policy_workload(
        name, steps, {"agent.critic_learning_rate": learning_rate, "agent.noise_theta": 1}
    )


def _build_ppo_workload(steps: int) -> Workload:
    agent = mb.Recipe.load("minigrid_pbl").to_dict()["agent"]
    steps = _round_up(steps, agent["worlds"] * agent["horizon"])
    tables = {
        "world": {"type": "minigrid", "level": "MiniGrid-MemoryS7-v0"},
        "modalities": {"codes": {"type": "grid", "stack": 1, "hidden": [128]}},
        "memory": {"type": "gru", "schedule": "constant"},
        "agent": agent | {"steps": steps, "norm": "none", "anneal": False},
        "protocol": {"type": "joint", "train": ["codes"]},
    }
    return Workload(mb.Recipe.from_dict(tables), steps)


def _build_encoder_comparison(method: str) -> Comparison:
    def build_workload(steps: int) -> Workload:
        tables = mb.Recipe.load(fixtures.HEADLINE).to_dict()
        steps = _round_up(steps, min(steps, EPOCH_BATCHES))
        shared = {key: tables["encoder"][key] for key in ("latent_dim", "batch_size")}
        # MultiVae can change its learning rate only between epochs.
        training = {"steps": steps, "schedule": "constant", "learning_rate": 1e-3}
        tables["encoder"] = {"type": method, **shared, **training}
        return Workload(mb.Recipe.from_dict(tables), steps * shared["batch_size"])

    files = {"pairs": fixtures.get_hyperhot_pairs, "multivae": fixtures.install_multivae}
    baselines = {"multivae": "multivae_baseline:prepare_encoder"}
    return Comparison(
        build_workload,
        EPOCH_BATCHES,
        "modalbridge_runner:prepare_encoder",
        baselines,
        files,
        trains_encoder=True,
    )


_HYPERHOT, _PENDULUM = {"run": fixtures.get_hyperhot_run}, {"run": fixtures.get_pendulum_run}

COMPARISONS = {
    "dqn-sb3": Comparison(
        _build_plain_dqn_workload,
        60_000,
        "modalbridge_runner:prepare_agent",
        {"sb3": "sb3_baseline:prepare_dqn"},
        _HYPERHOT,
        400_000,
    ),
    "dqn-tianshou": Comparison(
        _build_dqn_workload,
        60_000,
        "modalbridge_runner:prepare_agent",
        {"tianshou": "tianshou_baseline:prepare_dqn"},
        _HYPERHOT,
        400_000,
    ),
    "ddpg": Comparison(
        _build_ddpg_workload,
        16_000,
        "modalbridge_runner:prepare_agent",
        {"sb3": "sb3_baseline:prepare_ddpg", "tianshou": "tianshou_baseline:prepare_ddpg"},
        _PENDULUM,
        60_000,
    ),
    **{method: _build_encoder_comparison(method) for method in ("mvae", "mmvae", "mopoe", "jmvae")},
    "ppo": Comparison(
        _build_ppo_workload,
        12_000,
        "modalbridge_runner:prepare_recurrent_agent",
        {"sb3-contrib": "sb3_contrib_baseline:prepare_ppo"},
        parameter_tolerance=0.03,
    ),
}
