"""The object room. The agent observes its neighboring cells, whose color encodes position."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import modalbridge as mb

from . import TILE, VIEW, RoomConfig

MOVES = np.array([[-1, 0], [0, 1], [1, 0], [0, -1]])
NEVER = -1


class Room(mb.World):
    """A batch of rooms.

    The `object` sensor holds the object's row-major cell index, and the env steps since it was last
    visible (NEVER if it has not been).
    """

    config: RoomConfig
    state_arrays = "_agent", "_object", "_frame", "_unseen"

    def __init__(self, config: RoomConfig, count: int) -> None:
        super().__init__(config, count)
        self._agent, self._object = np.zeros((2, count, 2), np.int64)
        self._frame, self._unseen = np.zeros((2, count), np.int64)
        y, x = 40 + np.indices((config.size,) * 2) * 160 // (config.size - 1)
        floor = np.stack([y, x, np.full_like(y, 60)], axis=-1)
        self._cells = np.pad(floor, [(VIEW // 2,) * 2] * 2 + [(0, 0)]).astype(np.uint8)

    def reset(self, rows: mb.Rows, seeds: NDArray[np.int64]) -> None:
        """Sample the agent and object positions of envs `rows` from `seeds`."""
        for env_index, seed in zip(rows, seeds, strict=True):
            positions = np.random.default_rng(seed).integers(self.config.size, size=(2, 2))
            self._agent[env_index], self._object[env_index] = positions
        self._frame[rows], self._unseen[rows] = 0, np.where(self._is_visible(rows), 0, NEVER)

    def step(self, rows: mb.Rows, actions: NDArray[Any]) -> mb.Outcome:
        """Move the agents of envs `rows` up, right, down or left, for `actions` 0 to 3."""
        self._agent[rows] = (self._agent[rows] + MOVES[actions]).clip(0, self.config.size - 1)
        unseen = self._unseen[rows]
        self._unseen[rows] = np.where(self._is_visible(rows), 0, unseen + (unseen != NEVER))
        self._frame[rows] += 1
        truncated = self._frame[rows] >= self.config.frames
        return mb.Outcome(np.zeros(len(rows)), np.zeros_like(truncated), truncated)

    def read(self, sensor: str, rows: mb.Rows) -> NDArray[Any]:
        """Compute the observations of `sensor` in envs `rows`."""
        if sensor == "object":
            return np.column_stack([self._object[rows] @ [self.config.size, 1], self._unseen[rows]])
        y, x = self._agent[rows].T[:, :, None] + np.arange(VIEW)
        image = self._cells[y[:, :, None], x[:, None]].repeat(TILE, 1).repeat(TILE, 2)
        visible = np.flatnonzero(self._is_visible(rows))
        corners = (self._object[rows] - self._agent[rows] + VIEW // 2)[visible] * TILE
        y, x = corners.T[:, :, None] + np.arange(1, TILE - 1)
        image[visible[:, None, None], y[:, :, None], x[:, None]] = 255
        return np.asarray(image)

    def _is_visible(self, indices: mb.Rows) -> NDArray[np.bool_]:
        distance = np.abs(self._object[indices] - self._agent[indices]).max(axis=1)
        return np.asarray(distance <= VIEW // 2)
