"""A robot, a pillar and a round wall. Places are complex numbers, in metres from the centre."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import modalbridge as mb

from . import CAMERA_PIXELS, RoomConfig

WALL, PILLAR, ROBOT = 3.0, 0.4, 0.3  # Radii.
STRIDE, TURN = 0.25, np.pi / 8
CAMERA_REACH = 5.0
TIME_LIMIT = 40

Places = NDArray[Any]


def crossings(centre: Places, radius: float, beams: Places) -> tuple[NDArray[Any], NDArray[Any]]:
    """How far along each beam from 0 a circle begins and ends: [rows, beams], NaN for a miss."""
    seen = centre[:, None] / beams
    with np.errstate(invalid="ignore"):
        half_chord = np.sqrt(radius**2 - seen.imag**2)
    return seen.real - half_chord, seen.real + half_chord


class Room(mb.World):
    """Actions: turn left, drive, turn right. The reward is the metres gained, and 1 for a touch."""

    config: RoomConfig

    def __init__(self, config: RoomConfig, count: int) -> None:
        super().__init__(config, count)
        self.robot, self.heading, self.pillar = np.ones((3, count), complex)
        self.frame = np.zeros(count, np.int64)
        self.lost = np.zeros((count, TIME_LIMIT + 1, config.beams), bool)
        self.beams = np.exp(2j * np.pi * np.arange(config.beams) / config.beams)
        side = np.linspace(CAMERA_REACH, -CAMERA_REACH, CAMERA_PIXELS)
        self.pixels = side[:, None] + 1j * side  # Ahead is up, and left is left.

    def reset(self, rows: mb.Rows, seeds: NDArray[np.int64]) -> None:
        for row, seed in zip(rows, seeds, strict=True):
            rng = np.random.default_rng(seed)
            robot = pillar = 0j
            while abs(robot - pillar) < PILLAR + ROBOT + STRIDE:
                radii = (WALL - 2 * PILLAR) * np.sqrt(rng.random(2))
                robot, pillar = radii * np.exp(2j * np.pi * rng.random(2))
            self.robot[row], self.pillar[row] = robot, pillar
            self.heading[row] = np.exp(2j * np.pi * rng.random())
            # Drawn now, because reading a sensor must change nothing.
            self.lost[row] = rng.random(self.lost.shape[1:]) < self.config.lost_returns
        self.frame[rows] = 0

    def step(self, rows: mb.Rows, actions: NDArray[Any]) -> mb.Outcome:
        before = abs(self.pillar[rows] - self.robot[rows])
        self.heading[rows] *= np.exp(1j * TURN * (1 - actions))
        ahead = self.robot[rows] + STRIDE * self.heading[rows]
        drives = (actions == 1) & (abs(ahead) < WALL - ROBOT)
        self.robot[rows[drives]] = ahead[drives]
        self.frame[rows] += 1
        after = abs(self.pillar[rows] - self.robot[rows])
        won = after < PILLAR + ROBOT
        return mb.Outcome(before - after + won, won, self.frame[rows] >= TIME_LIMIT, won)

    def read(self, sensor: str, rows: mb.Rows) -> NDArray[Any]:
        centre = -self.robot[rows] / self.heading[rows]
        pillar = centre + self.pillar[rows] / self.heading[rows]
        if sensor == "camera":
            return self._camera(centre, pillar)
        to_pillar = crossings(pillar, PILLAR, self.beams)[0]
        ranges = np.where(to_pillar > 0, to_pillar, crossings(centre, WALL, self.beams)[1])
        returned = (ranges < self.config.max_range) & ~self.lost[rows, self.frame[rows]]
        return np.where(returned, ranges, 0).astype(np.float32)

    def _camera(self, centre: Places, pillar: Places) -> NDArray[Any]:
        """From above and turning with the robot: a white pillar on a dim floor."""

        def disc(at: Places, radius: float) -> NDArray[Any]:
            cover: NDArray[Any] = 0.5 + radius - abs(self.pixels - at[:, None, None])
            return cover.clip(0, 1)

        picture: NDArray[Any] = 40 * disc(centre, WALL) + 215 * disc(pillar, PILLAR)
        return picture.astype(np.uint8)
