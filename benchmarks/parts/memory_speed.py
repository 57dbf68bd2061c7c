"""Time per joint gradient step for each memory plugin, and the speedup from subsampling.

All cases train on the same short rollout and are interleaved, so machine load affects them equally.
"""

import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np
import torch

import modalbridge as mb
from modalbridge.recipes.builders import build_modalities

from ..options import Options

ROUNDS = 9
EVERY_PAIR = {"type": "pbl", "sampled_times": 10_000, "sampled_horizons": 1000}


def build_update_function(name: str, memory: dict[str, Any]) -> tuple[Callable[[], object], int]:
    """Return a function that trains recipe `name` on one rollout, and its gradient step count."""
    agent = mb.Recipe.load(name).to_dict()["agent"]
    rollout_size = agent["worlds"] * agent["horizon"]
    overrides = {f"memory.{key}": value for key, value in memory.items()}
    recipe = mb.Recipe.load(name, overrides | {"agent.steps": rollout_size})
    modalities, rng = build_modalities(recipe, recipe.policy_modalities), np.random.default_rng(0)
    with closing(recipe.world.build(agent["worlds"])) as world:
        mb.fit_scaling(modalities, mb.collect_pairs(world, modalities, recipe.data))
        assert recipe.memory is not None
        pipeline = mb.RawSenses(modalities)
        state = recipe.memory.build(pipeline.inputs, world.spec.actions)
        learner = recipe.agent.build(mb.Inputs(state.size), world.spec.actions)
        learn, replays = learner.learn, []

        def capture_replay(replay: mb.Replay, *_: object) -> dict[str, float]:
            replays.append(replay)
            return {}

        learner.learn = capture_replay
        mb.train_agent(
            learner, world, pipeline, recipe.policy_modalities, memory=state, jointly=True
        )
    return lambda: learn(replays[-1], 0, rng), agent["epochs"] * (
        rollout_size // agent["batch_size"]
    )


def main(options: Options) -> None:
    """Print each memory's milliseconds per gradient step and its ratio to `gru`."""
    torch.set_num_threads(1)
    kinds = [plugin.name for plugin in mb.Registry.installed().list_plugins("memory")]
    tables = {kind: {"type": kind} for kind in kinds} | {"pbl, every pair": EVERY_PAIR}
    cases = {label: build_update_function("minigrid_pbl", table) for label, table in tables.items()}
    times: dict[str, list[float]] = {label: [] for label in cases}
    for _ in range(1 + options.scale_count(ROUNDS)):
        for label, (update, steps) in cases.items():
            start = time.perf_counter()
            update()
            times[label].append(1000 * (time.perf_counter() - start) / steps)
    for label, (_, *samples) in times.items():
        ratio = np.median(samples) / np.median(times["gru"][1:])
        interval = f"({min(samples):.1f} to {max(samples):.1f})"
        print(f"{label:20} {np.median(samples):6.1f} ms {interval} {ratio:.2f}x")
