"""A robot and a pillar in a circular room. Points are complex numbers, in meters."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import modalbridge as mb

from . import CAMERA_PIXELS, RoomConfig

WALL, PILLAR, ROBOT = 3.0, 0.4, 0.3  # Radii.
STRIDE, TURN = 0.25, np.pi / 8
CAMERA_RANGE = 5.0
TIME_LIMIT = 40

Points = NDArray[Any]


def intersect_circle(
    center: Points, radius: float, beams: Points
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the entry and exit distances of unit rays `beams` from the origin through a circle.

    `center` is [batch]. Both results are [batch, beams], with NaN where a ray misses.
    """
    relative = center[:, None] / beams
    with np.errstate(invalid="ignore"):
        half_chord = np.sqrt(radius**2 - relative.imag**2)
    return relative.real - half_chord, relative.real + half_chord


class Room(mb.World):
    """Actions: turn left, drive, turn right. Reward: progress in meters, plus 1 on contact."""

    config: RoomConfig

    def __init__(self, config: RoomConfig, count: int) -> None:
        super().__init__(config, count)
        self.robot, self.heading, self.pillar = np.ones((3, count), complex)
        self.step_count = np.zeros(count, np.int64)
        self.dropped = np.zeros((count, TIME_LIMIT + 1, config.beams), bool)
        self.beams = np.exp(2j * np.pi * np.arange(config.beams) / config.beams)
        side = np.linspace(CAMERA_RANGE, -CAMERA_RANGE, CAMERA_PIXELS)
        self.pixels = side[:, None] + 1j * side  # Egocentric: the heading points up.

    def reset(self, rows: mb.Rows, seeds: NDArray[np.int64]) -> None:
        """Sample the poses and the beam dropout of each env in `rows` from its seed."""
        for index, seed in zip(rows, seeds, strict=True):
            rng = np.random.default_rng(seed)
            robot = pillar = 0j
            while abs(robot - pillar) < PILLAR + ROBOT + STRIDE:
                radii = (WALL - 2 * PILLAR) * np.sqrt(rng.random(2))
                robot, pillar = radii * np.exp(2j * np.pi * rng.random(2))
            self.robot[index], self.pillar[index] = robot, pillar
            self.heading[index] = np.exp(2j * np.pi * rng.random())
            # Sample the dropout here, because read() must not modify state.
            self.dropped[index] = rng.random(self.dropped.shape[1:]) < self.config.lost_returns
        self.step_count[rows] = 0

    def step(self, rows: mb.Rows, actions: NDArray[Any]) -> mb.Outcome:
        """Apply `actions`, [len(rows)]. An episode terminates on contact with the pillar."""
        before = abs(self.pillar[rows] - self.robot[rows])
        self.heading[rows] *= np.exp(1j * TURN * (1 - actions))
        ahead = self.robot[rows] + STRIDE * self.heading[rows]
        moves = (actions == 1) & (abs(ahead) < WALL - ROBOT)
        self.robot[rows[moves]] = ahead[moves]
        self.step_count[rows] += 1
        after = abs(self.pillar[rows] - self.robot[rows])
        won = after < PILLAR + ROBOT
        return mb.Outcome(before - after + won, won, self.step_count[rows] >= TIME_LIMIT, won)

    def read(self, sensor: str, rows: mb.Rows) -> NDArray[Any]:
        """Return camera images, or lidar ranges in meters with 0 for no return."""
        center = -self.robot[rows] / self.heading[rows]
        pillar = center + self.pillar[rows] / self.heading[rows]
        if sensor == "camera":
            return self._render_camera(center, pillar)
        to_pillar = intersect_circle(pillar, PILLAR, self.beams)[0]
        ranges = np.where(to_pillar > 0, to_pillar, intersect_circle(center, WALL, self.beams)[1])
        returned = (ranges < self.config.max_range) & ~self.dropped[rows, self.step_count[rows]]
        return np.where(returned, ranges, 0).astype(np.float32)

    def _render_camera(self, center: Points, pillar: Points) -> NDArray[Any]:
        """Render an egocentric top-down view: a white pillar on a dark gray floor."""

        def draw_disk(position: Points, radius: float) -> NDArray[Any]:
            coverage: NDArray[Any] = 0.5 + radius - abs(self.pixels - position[:, None, None])
            return coverage.clip(0, 1)

        image: NDArray[Any] = 40 * draw_disk(center, WALL) + 215 * draw_disk(pillar, PILLAR)
        return image.astype(np.uint8)
