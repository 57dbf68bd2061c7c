"""The first env of a vector env as a Gymnasium env, which `inspect_env` can run."""

import pickle
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

import modalbridge as mb

from ..gym.layers import iter_layers
from ..gym.spaces import describe_action_space
from .drivers import create_driver
from .options import VectorOptions, VectorTraits

_ROWS = np.zeros(1, np.int64)


class SingleEnv(gymnasium.Env[Any, Any]):
    """Runs env 0 of the vector env of `options`, and records what it observes in `traits`."""

    def __init__(self, options: VectorOptions, traits: VectorTraits) -> None:
        self._driver, self._traits = create_driver(options, 1, shares_generator=False), traits
        env = self._driver.env
        self.observation_space = spaces.Dict(list(self._driver.observations.spaces.items()))
        self.action_space = env.single_action_space
        self._converter = mb.ActionConverter(describe_action_space(self.action_space))
        self.render_mode, self.metadata = env.render_mode, dict(env.metadata)
        layers = list(iter_layers(env))
        for sub_env in getattr(env.unwrapped, "envs", [])[:1]:
            layers += iter_layers(sub_env)
        traits.modules |= {cls.__module__ for layer in layers for cls in type(layer).__mro__}
        self.dt = getattr(env.unwrapped, "dt", None)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Reset env 0 with `seed`."""
        with self._detect_global_draws():
            self._driver.reset(_ROWS, np.array([seed or 0]))
        return self._read_observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Step env 0. `info` has only the keys of the vector env's."""
        with self._detect_global_draws():
            outcome = self._driver.step(_ROWS, self._converter.to_world_actions([action]))
        info = self._driver.info
        keys = list(info if isinstance(info, Mapping) else info[0])
        ends = bool(outcome.terminated[0]), bool(outcome.truncated[0])
        public_keys = dict.fromkeys(key for key in keys if not str(key).startswith("_"))
        return self._read_observation(), float(outcome.reward[0]), *ends, public_keys

    def render(self) -> Any:
        """Return the frame of env 0."""
        return self._driver.render(_ROWS)[0]

    def close(self) -> None:
        """Close the vector env, unless it is the caller's."""
        if not self._driver.options.is_instance:
            self._driver.close()

    def _read_observation(self) -> dict[str, Any]:
        buffer = self._driver.observations
        return {name: buffer.read(name, _ROWS)[0] for name in buffer.spaces}

    @contextmanager
    def _detect_global_draws(self) -> Iterator[None]:
        before = _serialize_generators()
        yield
        self._traits.uses_global_generators |= _serialize_generators() != before


def _serialize_generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(legacy=False)))
