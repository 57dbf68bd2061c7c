"""Many simulations at once. Each method works on the `rows` that it is given, and no others."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import modalbridge as mb

from . import ReleasedWorldConfig

BEACONS = np.array([-1.5, 1.5])


class ReleasedWorldWorld(mb.World):
    """Action 0 steps left, and 1 steps right."""

    config: ReleasedWorldConfig

    def __init__(self, config: ReleasedWorldConfig, count: int) -> None:
        super().__init__(config, count)
        self.position = np.zeros(count)
        self.frame = np.zeros(count, np.int64)

    def reset(self, rows: mb.Rows, seeds: NDArray[np.int64]) -> None:
        self.position[rows] = [np.random.default_rng(seed).uniform(-1, 1) for seed in seeds]
        self.frame[rows] = 0

    def step(self, rows: mb.Rows, actions: NDArray[Any]) -> mb.Outcome:
        moved = self.position[rows] + self.config.stride * (2 * actions - 1)
        self.position[rows] = moved.clip(-1, 1)
        self.frame[rows] += 1
        won = abs(self.position[rows]) < self.config.stride
        out_of_time = self.frame[rows] >= self.config.time_limit
        return mb.Outcome(won.astype(float), terminated=won, truncated=out_of_time, won=won)

    def read(self, sensor: str, rows: mb.Rows) -> NDArray[Any]:
        position = self.position[rows, None]
        reading = position if sensor == "position" else 1 / (1 + (position - BEACONS) ** 2)
        return reading.astype(np.float32)
