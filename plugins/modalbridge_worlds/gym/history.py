"""The seeds and actions of the current episodes, from which a checkpoint replays them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

import modalbridge as mb


class EpisodeHistory:
    """The latest episode of each of `count` envs.

    Attributes:
        seeds: Each env's reset seed, or -1 before its first reset.
        lengths: Each env's step count since its reset.
        actions: [capacity, count, *action_shape], valid up to each env's length.
        rewards: [capacity, count], likewise.
    """

    def __init__(self, count: int) -> None:
        self.seeds, self.lengths = np.full(count, -1, np.int64), np.zeros(count, np.int64)
        self.actions: NDArray[Any] = np.zeros((0, count))
        self.rewards: NDArray[Any] = np.zeros((0, count))

    def start_episodes(self, env_indices: mb.Rows, seeds: NDArray[np.int64]) -> None:
        """Replace the episodes of `env_indices` with empty ones that have `seeds`."""
        self.seeds[env_indices], self.lengths[env_indices] = seeds, 0

    def add_step(self, env_indices: mb.Rows, actions: NDArray[Any], rewards: NDArray[Any]) -> None:
        """Append `actions` and `rewards` to the episodes of `env_indices`."""
        steps = self.lengths[env_indices]
        if steps.max() == len(self.actions):
            self.actions = _double_capacity(self.actions, actions)
            self.rewards = _double_capacity(self.rewards, rewards)
        self.actions[steps, env_indices], self.rewards[steps, env_indices] = actions, rewards
        self.lengths[env_indices] = steps + 1

    def to_arrays(self) -> Mapping[str, NDArray[Any]]:
        """Return a copy of the attributes, without unused capacity."""
        length = self.lengths.max()
        steps = {"actions": self.actions[:length], "rewards": self.rewards[:length]}
        return {name: array.copy() for name, array in (vars(self) | steps).items()}


def _double_capacity(array: NDArray[Any], batch: NDArray[Any]) -> NDArray[Any]:
    extra = np.zeros((len(array) + 1, array.shape[1], *batch.shape[1:]), batch.dtype)
    return np.concatenate([array, extra]) if len(array) else extra
