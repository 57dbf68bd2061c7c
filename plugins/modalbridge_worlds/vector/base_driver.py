"""The bookkeeping that all drivers of vector envs share."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

import modalbridge as mb

from .batches import ActionBatcher, ObservationBuffer
from .options import VectorOptions

Mask = NDArray[np.bool_]
Seeds = NDArray[np.int64]


class Driver(ABC):
    """Gives `count` envs of the vector env `env` the reset and step semantics of `mb.World`.

    Attributes:
        observations: Each env's latest observation, which is the final one after its episode.
        info: The `info` of the latest step.
        is_seeded: Whether the next `reset` must use its seeds.
    """

    def __init__(self, env: Any, count: int, options: VectorOptions) -> None:
        self.env, self.count, self.options = env, count, options
        self.observations = ObservationBuffer(env.single_observation_space, count, options)
        self.info: Any = {}
        self._batcher = ActionBatcher(env.single_action_space)
        self._running, self._lengths = np.zeros(count, bool), np.zeros(count, np.int64)
        self.is_seeded, self._has_wins = True, False

    def prepare_reset(self, rows: mb.Rows, seeds: Seeds, seeded: bool) -> mb.Rows:
        """Implement `World.prepare_reset`."""
        self._running[rows] = False
        ready = self._select_ready_envs(rows, seeds, seeded)[: len(seeds)]
        self.is_seeded = seeded or not len(ready)
        return ready

    def reset(self, rows: mb.Rows, seeds: Seeds) -> None:
        """Start episodes in `rows`, from `seeds` unless `prepare_reset` has just waived that."""
        seeded, self.is_seeded = self.is_seeded, True
        self._running[rows] = False
        self._start_episodes(rows, seeds, seeded)
        self._running[rows], self._lengths[rows] = True, 0

    def step(self, rows: mb.Rows, actions: NDArray[Any]) -> mb.Outcome:
        """Implement `World.step`. `won` is None until a final `info` has had the win key."""
        if not self._running[rows].all():
            raise mb.InputError(
                "Cannot step an env without a running episode. A vector env ends the episodes of "
                "the envs that a step omits, so reset them first."
            )
        self._lengths[rows] += 1
        reward, terminated, truncated, has_win_key, won = self._step_envs(rows, actions)
        if self.options.max_frames:
            truncated = truncated | (self._lengths[rows] >= self.options.max_frames)
        ended = terminated | truncated
        self._running[rows] = ~ended
        if self.options.win:
            self._has_wins = self._has_wins or bool((has_win_key & ended).any())
        return mb.Outcome(reward, terminated, truncated, won if self._has_wins else None)

    def _require_idle_envs(self) -> None:
        if self._running.any():
            raise mb.InputError(
                "This vector env cannot seed some envs while others run. Reset them all, or reset "
                "only those that prepare_reset() returns."
            )

    @abstractmethod
    def _select_ready_envs(self, rows: mb.Rows, seeds: Seeds, seeded: bool) -> mb.Rows:
        """Return the envs among the idle `rows` that can start an episode now."""

    @abstractmethod
    def _start_episodes(self, rows: mb.Rows, seeds: Seeds, seeded: bool) -> None:
        """Start episodes in `rows`, and store their first observations."""

    @abstractmethod
    def _step_envs(self, rows: mb.Rows, actions: NDArray[Any]) -> tuple[NDArray[Any], ...]:
        """Step, and return (reward, terminated, truncated, has_win_key, won), each [len(rows)]."""

    @abstractmethod
    def render(self, rows: mb.Rows) -> Any:
        """Return an RGB frame for each of `rows`."""

    def close(self) -> None:
        """Close the vector env."""
        self.env.close()
