"""A world over one vector env."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

import modalbridge as mb

from ..gym.envs import wrap_env_errors
from ..gym.generators import GeneratorStates, preserve_generators
from .config import VectorEnvConfig
from .drivers import create_driver


class VectorWorld(mb.World):
    """A world of the `count` envs of a Gymnasium vector env or an EnvPool pool."""

    config: VectorEnvConfig
    has_independent_envs = False

    def __init__(self, config: VectorEnvConfig, count: int) -> None:
        super().__init__(config, count)
        self.uses_torch_generator = uses_torch = config.inspection.uses_torch_generator
        is_shared = uses_torch or config.traits.uses_global_generators
        # All envs share one state of each global generator, apart from the caller's.
        self._generators = GeneratorStates(uses_torch) if is_shared else None
        self._label = config.label
        with wrap_env_errors(self._label):
            self._driver = create_driver(config.build_vector_options(), count, is_shared)

    def prepare_reset(self, rows: mb.Rows, seeds: NDArray[np.int64], seeded: bool) -> mb.Rows:
        """Return the envs in `rows` that the vector env can reset now."""
        return self._driver.prepare_reset(rows, seeds, seeded)

    def reset(self, rows: mb.Rows, seeds: NDArray[np.int64]) -> None:
        """Reset envs `rows`. While others run, they must be a result of `prepare_reset`."""
        with self._use_env(seeds if self._driver.is_seeded else None):
            self._driver.reset(rows, seeds)

    def step(self, rows: mb.Rows, actions: NDArray[Any]) -> mb.Outcome:
        """Apply `actions` to envs `rows`, which must include every env whose episode continues."""
        with self._use_env():
            return self._driver.step(rows, actions)

    def read(self, sensor: str, rows: mb.Rows) -> NDArray[Any]:
        """Return the observations of `sensor` in envs `rows`."""
        spec = self.spec.sensors[sensor]
        if sensor == self.config.render:
            return np.asarray(self._render_envs(rows))
        values = self._driver.observations.read(sensor, rows)
        if spec.text:
            with wrap_env_errors(self._label):
                return np.array([mb.validate_observation(sensor, spec, text) for text in values])
        return values.astype(spec.dtype, copy=False)

    def render(self, row: int) -> NDArray[np.uint8] | None:
        """Return the RGB frame of env `row`, or None if the env does not render."""
        if self.config.inspection.render_mode != "rgb_array":
            return None
        return np.array(self._render_envs(np.array([row]))[0])

    def close(self) -> None:
        """Close the vector env."""
        with wrap_env_errors(self._label):
            self._driver.close()

    def _render_envs(self, rows: mb.Rows) -> Any:
        # Only some stages render, so it must not advance the generators of the episodes.
        with wrap_env_errors(self._label), preserve_generators(self.uses_torch_generator):
            return self._driver.render(rows)

    @contextmanager
    def _use_env(self, seeds: NDArray[np.int64] | None = None) -> Iterator[None]:
        """Wrap the env's errors, and install its generator states, which `seeds` replace."""
        with wrap_env_errors(self._label):
            if not (generators := self._generators):
                yield
                return
            with preserve_generators(self.uses_torch_generator):
                if seeds is None:
                    generators.activate()
                else:
                    generators.seed(int(mb.narrow_seeds(seeds[:1])[0]))
                yield
                generators.save()
