"""Reward-free exploration that rewinds a finished episode and continues it differently."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..interfaces.world import Outcome, Rows, World
from ..utils.errors import SettingError


class RetryWrapper(World):
    """Resumes each episode of `world` `retries` times, however it ended.

    Each retry starts 1 to `rewind` env steps before the latest end. The wrapper reaches that
    state by replaying the same seed and actions.
    """

    state_arrays = "_seeds", "_steps", "_remaining", "_history"

    def __init__(self, world: World, retries: int, rewind: int, rng: np.random.Generator) -> None:
        if not world.has_independent_envs:
            raise SettingError(
                "data.retries", "a vector env cannot replay one episode alone. Set retries = 0."
            )
        super().__init__(world.config, world.count)
        self._world, self._retries, self._rewind, self._rng = world, retries, rewind, rng
        self._seeds, self._steps, self._remaining = np.zeros((3, world.count), np.int64)
        self._history: NDArray[Any] = np.zeros(0)  # Actions, as [env_step, env_index].

    def reset(self, rows: Rows, seeds: NDArray[np.int64]) -> None:
        """Rewind the envs in `rows` that have retries left, and reset the rest with `seeds`."""
        retry = self._remaining[rows] > 0
        rewind = self._rng.integers(1, self._rewind + 1, len(rows))
        self._steps[rows] = starts = np.where(retry, (self._steps[rows] - rewind).clip(min=0), 0)
        self._remaining[rows] = np.where(retry, self._remaining[rows] - 1, self._retries)
        self._seeds[rows[~retry]] = seeds[~retry]
        self._world.reset(rows, self._seeds[rows])
        for step in range(starts.max()):
            replaying = rows[starts > step]
            self._world.step(replaying, self._history[step, replaying])

    def step(self, rows: Rows, actions: NDArray[Any]) -> Outcome:
        """Record `actions` for later replay, and step the wrapped world."""
        if self._steps[rows].max() == len(self._history):
            shape = len(self._history) + 1, self.count, *actions.shape[1:]
            extra = np.zeros(shape, actions.dtype)
            self._history = np.concatenate([self._history, extra]) if len(self._history) else extra
        self._history[self._steps[rows], rows] = actions
        self._steps[rows] += 1
        return self._world.step(rows, actions)

    def snapshot(self) -> dict[str, NDArray[Any]] | None:
        """Return the wrapper's and the wrapped world's state, or None if the latter has none."""
        if (inner := self._world.snapshot()) is None:
            return None
        return (super().snapshot() or {}) | {f"/{name}": array for name, array in inner.items()}

    def restore(self, snapshot: Mapping[str, NDArray[Any]]) -> None:
        """Restore from `snapshot`. The caller must restore `rng`."""
        self._history = np.empty_like(snapshot["_history"])  # Its length varies.
        super().restore(snapshot)
        self._world.restore({key[1:]: array for key, array in snapshot.items() if key[0] == "/"})

    def read(self, sensor: str, rows: Rows) -> NDArray[Any]:
        """Return the wrapped world's observations of `sensor`."""
        return self._world.read(sensor, rows)
