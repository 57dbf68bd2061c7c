"""The `World` implementation of Hyperhot."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

import modalbridge as mb

from . import HyperhotConfig, rules, sensors


class Hyperhot(mb.World):
    """A batch of Hyperhot games.

    Actions 0 to 5: stop, left, right, shoot, shoot and left, shoot and right.
    """

    def __init__(self, config: HyperhotConfig, count: int) -> None:
        super().__init__(config, count)
        self._games = np.zeros(count, rules.GAME)
        self._microphones = np.array([[m.x, m.y, m.on_ship] for m in config.microphones])
        self._tables = sensors.build_wavetables(config.wave)

    def reset(self, rows: mb.Rows, seeds: NDArray[np.int64]) -> None:
        """Start a game in each of envs `rows`, from `seeds`."""
        rules.reset(self._games, self._validate_indices(rows, seeds), seeds)

    def step(self, rows: mb.Rows, actions: NDArray[Any]) -> mb.Outcome:
        """Apply `actions` to envs `rows`. Every ending, including the time limit, is terminal."""
        reward = rules.step(self._games, self._validate_indices(rows, actions), actions)
        return mb.Outcome(reward, reward != 0, np.zeros(len(rows), bool), won=reward > 0)

    def read(self, sensor: str, rows: mb.Rows) -> NDArray[Any]:
        """Compute the observations of `sensor` in envs `rows`."""
        rows = self._validate_indices(rows, rows)
        match sensor:
            case "image":
                return sensors.render_images(self._games, rows)
            case "sound":
                return sensors.render_sounds(self._games, rows, self._microphones, *self._tables)
            case "state":
                return sensors.compute_states(self._games, rows)
        raise mb.InputError(f"No sensor {sensor!r}. {mb.suggest_name(sensor, self.spec.sensors)}")

    def _validate_indices(self, env_indices: mb.Rows, values: NDArray[Any]) -> mb.Rows:
        """Check `env_indices` and the length of `values`, since the kernels check no bounds."""
        invalid = env_indices.astype(np.uint64) >= self.count  # Negative indices wrap around.
        if len(values) != len(env_indices) or np.count_nonzero(invalid):
            raise mb.InputError(f"`rows` must be in [0, {self.count - 1}], with one value each.")
        return env_indices

    def arrange(self, row: int, options: Mapping[str, Any]) -> None:
        """Override the random `ship_x`, `direction` or per-step `shooters` of env `row`."""
        allowed = {
            "ship_x": range(10, 131),
            "direction": range(-1, 2, 2),
            "shooters": range(-1, rules.ENEMIES),
        }
        for key, value in options.items():
            if key not in allowed:
                raise mb.InputError(f"No reset option {key!r}. {mb.suggest_name(key, allowed)}")
            if np.ndim(value) != (key == "shooters") or not np.isin(value, allowed[key]).all():
                low, high = allowed[key][0], allowed[key][-1]
                expected = {"direction": "-1 or 1", "shooters": f"a list of {low} to {high}"}
                valid = expected.get(key, f"from {low} to {high}")
                raise mb.InputError(f"The reset option {key!r} must be {valid}.")
            if key == "shooters":
                interval = rules.FIRE_INTERVAL
                shooters = np.asarray(value)[interval - 1 : rules.TIME_LIMIT : interval]
                self._games["script"][row, : len(shooters)] = shooters
            else:
                self._games[key][row] = value

    def render(self, row: int) -> NDArray[np.uint8]:
        """Render env `row` in color, uint8 [height, width, 3]."""
        from .drawing import render_frame  # noqa: PLC0415 (training does not need pygame)

        return render_frame(self._games[row])

    def controls(self, row: int) -> mb.Controls:
        """Return the key bindings of the six actions."""
        return {
            "stop": (),
            "left": ("left",),
            "right": ("right",),
            "shoot": ("space",),
            "shoot + left": ("space", "left"),
            "shoot + right": ("space", "right"),
        }

    def snapshot(self) -> dict[str, NDArray[Any]]:
        """Return a copy of all game records as bytes."""
        return {"games": self._games.view(np.uint8).copy()}

    def restore(self, snapshot: Mapping[str, NDArray[Any]]) -> None:
        """Overwrite all game records from `snapshot`."""
        self._games.view(np.uint8)[:] = snapshot["games"]
