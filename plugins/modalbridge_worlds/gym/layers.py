"""What an env's stack of wrappers implies: its time limit and its frame rate."""

import math
import sys
from collections.abc import Iterator
from numbers import Real
from typing import Any

import gymnasium
from gymnasium.wrappers import TimeLimit

_CARTPOLE_MODULE = "gymnasium.envs.classic_control.cartpole"


def iter_layers(env: Any) -> Iterator[Any]:
    """Yield `env` and each env that it wraps, outermost first."""
    yield env
    if env is not env.unwrapped:
        yield from iter_layers(env.env)


def has_time_limit(env: Any) -> bool:
    """Return whether a `TimeLimit` wrapper truncates the episodes of `env`."""
    return any(isinstance(layer, TimeLimit) for layer in iter_layers(env))


def remove_registered_limit(env: Any) -> Any:
    """Return `env` without the `TimeLimit` that `gymnasium.make` adds for a registered id."""
    if env is env.unwrapped:
        return env
    if isinstance(env, TimeLimit) and env.spec and not has_time_limit(env.env):
        registered = gymnasium.registry.get(env.spec.id)
        if registered and registered.max_episode_steps == env.spec.max_episode_steps:
            return env.env
    env.env = remove_registered_limit(env.env)
    return env


class FrameRateMeter:
    """Measures the simulated time of one step of `env`, which wrappers may repeat.

    It counts the steps of the innermost layer with a time step, so `env` is modified.
    """

    def __init__(self, env: Any) -> None:
        self._call_count = 0
        self._counts: dict[bool, set[int]] = {False: set(), True: set()}
        for layer in reversed(list(iter_layers(env))):
            if time_step := _get_time_step(layer):
                self._step, layer.step = layer.step, self._count_step
                break
        self._time_step = time_step

    def _count_step(self, *args: Any, **kwargs: Any) -> Any:
        self._call_count += 1
        return self._step(*args, **kwargs)

    def start_step(self) -> None:
        """Discard the inner steps so far, such as those of a reset."""
        self._call_count = 0

    def end_step(self, is_final: bool) -> None:
        """Record the inner steps since `start_step`. An episode's final step may have fewer."""
        self._counts[is_final].add(self._call_count)

    def compute_frame_rate(self) -> float | None:
        """Return the steps per second, or None if the time step is unknown or varies."""
        counts = self._counts[False] or self._counts[True]
        if not self._time_step or len(counts) > 1 or 0 in counts:
            return None
        return float(f"{1 / (self._time_step * max(counts)):.7g}")  # `dt` may be a float32.


def _get_time_step(layer: Any) -> float | None:
    """Return the seconds per step of `layer`: `dt`, or its equivalent in Gymnasium's own envs."""
    seconds = getattr(layer, "dt", None)
    for module in (base.__module__ for base in type(layer).__mro__ if seconds is None):
        if module == _CARTPOLE_MODULE:
            seconds = layer.tau
        elif module.startswith("gymnasium.envs.box2d."):
            seconds = 1 / sys.modules[module].FPS
    return float(seconds) if isinstance(seconds, Real) and 0 < float(seconds) < math.inf else None
