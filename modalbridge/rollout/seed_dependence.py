"""Detects a world that plays the same episode whatever its seed."""

import zlib
from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from ..inference.policy import Policy
from ..interfaces.world import Rows, World
from .actors import PolicyActor
from .evaluation import resolve_policy_sensors
from .loop import Observations, Rollout

MAX_SEEDS = 100

_FIRST_ENV = np.zeros(1, np.int64)


class _ComparingActor:
    """Runs `actor` in the first episode, and repeats its actions in the other `env_count` envs.

    Running it in each env would make episodes differ, because rounding depends on batch position.
    """

    def __init__(self, actor: PolicyActor, env_count: int) -> None:
        self.has_mismatch = False
        self._actor, self._steps = actor, np.zeros(env_count, np.int64)
        self._checksums: list[list[int]] = []
        self._actions: list[Tensor] = []

    def observe(self, env_indices: Rows, observations: Observations, first: bool) -> None:
        self._steps[env_indices] = 0 if first else self._steps[env_indices] + 1
        for position, step in enumerate(self._steps[env_indices].tolist()):
            single = {name: x[position : position + 1] for name, x in observations.items()}
            checksums = [zlib.crc32(x.numpy().tobytes()) for x in single.values()]
            if step == len(self._checksums):
                self._actor.observe(_FIRST_ENV, single, first)
                self._checksums.append(checksums)
                self._actions.append(self._actor.act(_FIRST_ENV))
            elif checksums != self._checksums[step]:
                self.has_mismatch = True

    def act(self, env_indices: Rows) -> Tensor:
        return torch.cat([self._actions[step] for step in self._steps[env_indices]])


@torch.no_grad()
def has_identical_episodes(
    policy: Policy, world: World, modalities: Collection[str], seeds: Sequence[int]
) -> bool:
    """Return whether `policy` gets equal observations of `modalities` and returns for all `seeds`.

    It compares up to `MAX_SEEDS` episodes, and stops at the first difference, usually at a reset.
    """
    if len(seeds) < 2:
        return False
    actor = _ComparingActor(PolicyActor(policy.controller, modalities, 1), world.count)
    sensors, outcomes = resolve_policy_sensors(policy, world, modalities), set()
    for step in Rollout(world, actor, sensors, seeds[:MAX_SEEDS]):
        outcomes |= {(episode.frames, episode.total_reward) for episode in step.episodes}
        if actor.has_mismatch or len(outcomes) > 1:
            return False
    return True
