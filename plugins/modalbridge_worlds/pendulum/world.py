"""Gymnasium's Pendulum-v1 dynamics, vectorized over envs."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

import modalbridge as mb

from . import MAX_SPEED, MAX_TORQUE, PendulumConfig, sensors

GRAVITY, STEP_SECONDS = 10.0, 0.05
TIME_LIMIT = 300


class Pendulum(mb.World):
    """A batch of pendulums. The angle is 0 upright and increases counterclockwise."""

    state_arrays = ("_state",)

    def __init__(self, config: PendulumConfig, count: int) -> None:
        super().__init__(config, count)
        self._state = np.zeros((3, count))
        self._angle, self._speed, self._env_step = self._state
        self._microphones = np.array([[mic.up, mic.left] for mic in config.microphones])

    def reset(self, rows: mb.Rows, seeds: NDArray[np.int64]) -> None:
        """Sample the initial angle and speed of envs `rows` from `seeds`."""
        for env_index, seed in zip(rows, seeds, strict=True):
            start = np.random.default_rng(seed).uniform([-np.pi, -1], [np.pi, 1])
            self._state[:, env_index] = *start, 0
        self._integrate_dynamics(rows, np.zeros(len(rows)))

    def step(self, rows: mb.Rows, actions: NDArray[Any]) -> mb.Outcome:
        """Apply the torques `actions`, [len(rows), 1]. Episodes truncate at TIME_LIMIT steps."""
        torque = actions[:, 0].clip(-MAX_TORQUE, MAX_TORQUE)
        wrapped_angle = (self._angle[rows] + np.pi) % (2 * np.pi) - np.pi
        cost = wrapped_angle**2 + 0.1 * self._speed[rows] ** 2 + 0.001 * torque**2
        self._integrate_dynamics(rows, torque)
        self._env_step[rows] += 1
        return mb.Outcome(-cost, np.zeros(len(rows), bool), self._env_step[rows] >= TIME_LIMIT)

    def _integrate_dynamics(self, indices: mb.Rows, torque: NDArray[Any]) -> None:
        if not np.isfinite(torque).all():
            raise mb.InputError("`actions` contains NaN. Torques must be in [-2, 2].")
        acceleration = 1.5 * GRAVITY * np.sin(self._angle[indices]) + 3 * torque
        speed = self._speed[indices] + acceleration * STEP_SECONDS
        self._speed[indices] = speed.clip(-MAX_SPEED, MAX_SPEED)
        self._angle[indices] += self._speed[indices] * STEP_SECONDS

    def read(self, sensor: str, rows: mb.Rows) -> NDArray[Any]:
        """Compute the observations of `sensor` in envs `rows`."""
        angle, speed = self._angle[rows], self._speed[rows]
        match sensor:
            case "image":
                return sensors.render_images(angle)
            case "sound":
                return sensors.compute_sounds(angle, speed, self._microphones)
            case "state":
                return np.stack([np.cos(angle), np.sin(angle), speed], axis=1).astype(np.float32)
        raise mb.InputError(f"No sensor {sensor!r}. {mb.suggest_name(sensor, self.spec.sensors)}")

    def arrange(self, row: int, options: Mapping[str, Any]) -> None:
        """Set the initial `angle` or `speed` of env `row` from `options`."""
        allowed = {"angle": (self._angle, 1000.0), "speed": (self._speed, MAX_SPEED)}
        for key, value in options.items():
            if key not in allowed:
                raise mb.InputError(f"No reset option {key!r}. {mb.suggest_name(key, allowed)}")
            values, limit = allowed[key]
            if not (isinstance(value, Real) and abs(float(value)) <= limit):
                raise mb.InputError(f"The reset option {key!r} must be within ±{limit:g}.")
            values[row] = value

    def render(self, row: int) -> NDArray[np.uint8]:
        """Render env `row` in color, uint8 [height, width, 3]."""
        from .drawing import render_frame  # noqa: PLC0415 (training does not need pygame)

        return render_frame(float(self._angle[row]), self._microphones.tolist())

    def controls(self, row: int) -> mb.Controls:
        """Return the keys that decrease and increase the torque."""
        return {"torque": ("right", "left")}
