"""Evaluation of constant actions, and a bounded search for the best one. No sensor is read."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from ..artifacts.results import Episode
from ..config.specs import ActionSpec, DiscreteActions
from ..data.actions import random_actions, to_world_actions
from ..interfaces.world import Rows, World
from ..monitoring.monitor import Monitor
from .evaluation import run_episodes
from .loop import Observations, Rollout

MAX_DISCRETE_CANDIDATES, CONTINUOUS_CANDIDATES = 64, 32
# Per search round: the standard deviation of new candidates around the best, in agent actions.
_NOISE_SCALES = (0.4, 0.15, 0, 0)


class _ConstantActor:
    """Takes `actions[i]` throughout episode i."""

    def __init__(self, actions: Tensor, env_count: int) -> None:
        self._actions, self._episode_indices = actions, np.zeros(env_count, np.int64)

    def start_episodes(self, env_indices: Rows, episode_indices: Rows) -> None:
        self._episode_indices[env_indices] = episode_indices

    def observe(self, env_indices: Rows, observations: Observations, first: bool) -> None:
        """Ignore `observations`, which is empty."""

    def act(self, env_indices: Rows) -> Tensor:
        return self._actions[self._episode_indices[env_indices]]


def evaluate_constants(
    world: World,
    actions: Tensor,
    seeds: Sequence[int],
    max_steps: int,
    monitor: Monitor,
    discount: float = 1,
) -> list[list[Episode]]:
    """Return the episodes of `seeds`, up to `max_steps` long, for each of the world `actions`."""
    actor = _ConstantActor(actions.repeat_interleave(len(seeds), dim=0), world.count)
    args = world, actor, (), [*seeds] * len(actions)
    rollout = Rollout(*args, discount=discount, max_steps=max_steps, on_reset=actor.start_episodes)
    episodes = run_episodes(rollout, monitor)
    return [episodes[start : start + len(seeds)] for start in range(0, len(episodes), len(seeds))]


def find_best_constant(
    world: World, seeds: Sequence[int], episode_count: int, max_steps: int, monitor: Monitor
) -> Tensor:
    """Return the world action with the highest win rate, and then return, by successive halving.

    Each of up to four rounds divides `episode_count` episodes among its candidates, at least one
    each, on new `seeds`, and keeps the best quarter. Continuous candidates are also refined.
    """
    spec, rng = world.spec.actions, np.random.default_rng(seeds[0])
    candidates = _sample_candidates(spec, rng)
    for scale in _NOISE_SCALES:
        seed_count = max(episode_count // len(candidates), 1)
        round_seeds, seeds = seeds[:seed_count], seeds[seed_count:]
        actions = to_world_actions(spec, candidates)
        scores = [
            (fmean(bool(x.won) for x in episodes), fmean(x.total_reward for x in episodes))
            for episodes in evaluate_constants(world, actions, round_seeds, max_steps, monitor)
        ]
        ranking = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)
        if len(ranking) <= 2:
            break
        candidates = candidates[ranking[: max(len(ranking) // 4, 2)]]
        if scale and not isinstance(spec, DiscreteActions):
            noise = torch.from_numpy(rng.normal(0, scale, tuple(candidates.shape))).float()
            candidates = torch.cat([candidates, (candidates[0] + noise).clamp(-1, 1)])
    return actions[ranking[0]]


def _sample_candidates(spec: ActionSpec, rng: np.random.Generator) -> Tensor:
    """Return agent actions: every discrete one or a sample, or else extreme and uniform vectors."""
    if isinstance(spec, DiscreteActions):
        # Action 0 is always a candidate, because it is usually the no-op.
        others = rng.choice(spec.count - 1, min(spec.count, MAX_DISCRETE_CANDIDATES) - 1, False)
        return torch.tensor([0, *sorted((others + 1).tolist())])
    # The center, the two diagonal corners, and other combinations of bounds and midpoints.
    lattice = torch.from_numpy(rng.integers(-1, 2, (CONTINUOUS_CANDIDATES // 2, len(spec.low))))
    lattice[:3] = torch.tensor([[0], [-1], [1]])
    lattice = lattice.unique(dim=0).float()
    return torch.cat([lattice, random_actions(spec, CONTINUOUS_CANDIDATES - len(lattice), rng)])
