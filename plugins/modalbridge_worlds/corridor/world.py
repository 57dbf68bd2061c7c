"""The corridor world. The agent advances automatically, so its position cannot encode the cue."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import modalbridge as mb

from . import CorridorConfig

MAX_EXTRA_STEPS = 5


class Corridor(mb.World):
    """A batch of corridors.

    `view` concatenates the one-hot cue, a flag that is 1 at the doors, and a random wall shade.
    """

    config: CorridorConfig
    state_arrays = "_answer", "_frame", "_length", "_shades"

    def __init__(self, config: CorridorConfig, count: int) -> None:
        super().__init__(config, count)
        self._answer, self._frame, self._length = np.zeros((3, count), np.int64)
        self._shades = np.zeros((count, config.length + MAX_EXTRA_STEPS + 2), np.float32)

    def reset(self, rows: mb.Rows, seeds: NDArray[np.int64]) -> None:
        """Sample the rewarded door, length and wall shades of envs `rows` from `seeds`."""
        for index, seed in zip(rows, seeds, strict=True):
            rng = np.random.default_rng(seed)
            self._answer[index], extra = rng.integers([self.config.doors, MAX_EXTRA_STEPS + 1])
            self._frame[index], self._length[index] = 0, self.config.length + extra
            self._shades[index] = rng.random(self._shades.shape[1])

    def step(self, rows: mb.Rows, actions: NDArray[Any]) -> mb.Outcome:
        """Advance envs `rows`. At the doors, terminate with reward 1 if the action is correct."""
        terminated = self._frame[rows] == self._length[rows]
        won = terminated & (actions == self._answer[rows])
        self._frame[rows] += 1
        return mb.Outcome(won.astype(float), terminated, np.zeros_like(terminated), won)

    def read(self, sensor: str, rows: mb.Rows) -> NDArray[Any]:
        """Return the `view` observations of envs `rows`, float32 [len(rows), doors + 2]."""
        env_step = self._frame[rows]
        cue = np.eye(self.config.doors)[self._answer[rows]] * (env_step == 0)[:, None]
        parts = cue, env_step == self._length[rows], self._shades[rows, env_step]
        return np.column_stack(parts).astype(np.float32)
