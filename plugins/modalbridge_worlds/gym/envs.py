"""A pool of envs in one process. This module avoids importing torch, so workers start quickly."""

import math
import sys
import traceback
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import modalbridge as mb

from .generators import DrawDetector, GeneratorStates, preserve_generators, seed_generators
from .layers import has_time_limit, remove_registered_limit
from .options import EnvOptions
from .spaces import Keys, describe_action_space, get_nested_value

DEFAULT_MAX_STEPS = 10_000


@contextmanager
def wrap_env_errors(label: str) -> Iterator[None]:
    """Re-raise any exception as a PluginError with the env's `label` and the failing line."""
    try:
        yield
    except mb.PluginError:
        raise
    except mb.InputError as error:
        raise mb.PluginError(f"{label}: {error}") from error
    except Exception as error:  # Not SystemExit, which signal handlers such as submitit's raise.
        last = traceback.extract_tb(error.__traceback__)[-1]
        raise mb.PluginError(
            f"{label} raised {type(error).__name__}: {error} ({last.filename}, line {last.lineno})"
        ) from error


@dataclass
class _Episode:
    generators: GeneratorStates
    seed: int = 0
    length: int = 0


class EnvPool:
    """Envs addressed by index, each created on its first reset.

    Each episode has its own states of the global random generators, seeded with its seed.
    Arguments and results have one entry for each of `env_indices`.

    Attributes:
        info: The `info` of the latest step.
        detector: If set, episodes have no such states, and a call that draws from `random` or
            `np.random` raises GlobalDrawError.
    """

    def __init__(self, options: EnvOptions) -> None:
        self.options, self._uses_torch = options, options.uses_torch_generator
        self.envs: dict[int, Any] = {}
        self.observations: dict[int, Any] = {}
        self.keys: dict[str, Keys] = {}
        self.info: Any = {}
        self.detector: DrawDetector | None = None
        self._episodes: dict[int, _Episode] = {}
        self._render_generators = GeneratorStates(self._uses_torch)
        self._exit_stack = ExitStack()

    def reset(
        self,
        env_indices: Sequence[int],
        seeds: Sequence[int],
        options: Mapping[str, Any] | None = None,
    ) -> None:
        """Reset the envs at `env_indices` with `seeds`, and with any reset `options`."""
        kwargs, is_isolated = {"options": dict(options)} if options else {}, not self.detector
        with wrap_env_errors(self.options.label), self._guard_generators():
            for index, seed in zip(env_indices, map(int, seeds), strict=True):
                if index not in self.envs:
                    with seed_generators(0):  # Parameters that `__init__` samples must be equal.
                        self._create_env(index)
                episode = self._episodes[index]
                episode.seed, episode.length = seed, 0
                if is_isolated:
                    episode.generators.seed(seed)
                result = self.envs[index].reset(seed=seed, **kwargs)
                if is_isolated:
                    episode.generators.save()
                self.observations[index], _ = _check_result(result, "reset", 2)

    def step(self, env_indices: Sequence[int], actions: NDArray[Any]) -> NDArray[np.float64]:
        """Apply `actions`, and return rows of (reward, terminated, truncated, won, has_win_key).

        A win key that is only ever true in mid-episode does not count for `has_win_key`.
        """
        outcomes, win, is_isolated = [], self.options.win, not self.detector
        with wrap_env_errors(self.options.label), self._guard_generators():
            env_actions = self.action_converter.to_env_actions(actions)
            for index, action in zip(env_indices, env_actions, strict=True):
                episode = self._episodes[index]
                if is_isolated:
                    episode.generators.activate()
                result = _check_result(self.envs[index].step(action), "step", 5)
                if is_isolated:
                    episode.generators.save()
                self.observations[index], reward, terminated, truncated, self.info = result
                episode.length += 1
                reward = reward if isinstance(reward, (float, int)) else _to_scalar_reward(reward)
                truncated = bool(truncated) or episode.length >= self._step_limit
                won = has_win_key = False
                if win and win in (self.info or ()):
                    won = bool(self.info[win])
                    has_win_key = bool(terminated) or truncated or not won
                outcomes.append((reward, bool(terminated), truncated, won, has_win_key))
        return np.array(outcomes, float)

    def read(self, env_indices: Sequence[int], sensor: str, spec: mb.SensorSpec) -> NDArray[Any]:
        """Return the observations of `sensor`, [len(env_indices), *spec.shape], as `spec.dtype`."""
        batch = np.empty((len(env_indices), *spec.shape), spec.dtype)
        with wrap_env_errors(self.options.label):
            for position, index in enumerate(env_indices):
                value = self.get_value(index, sensor)
                dtype_matches = isinstance(value, np.ndarray) and value.dtype == batch.dtype
                if not (dtype_matches and value.shape == spec.shape):
                    value = mb.validate_observation(sensor, spec, value)
                    if value.dtype != batch.dtype:
                        raise mb.InputError(f"Observation {sensor!r} contains NaN. Fix the env.")
                batch[position] = value
        return batch

    def get_value(self, index: int, sensor: str) -> Any:
        """Return the unvalidated observation of `sensor` in the env at `index`."""
        if sensor == self.options.render:
            return self._render_env(index)
        return get_nested_value(self.observations[index], self.keys[sensor])

    def render(self, env_indices: Sequence[int]) -> Any:
        """Return an RGB frame per env, or None where `render_mode` is not "rgb_array"."""
        with wrap_env_errors(self.options.label):
            renders = {index: self.envs[index].render_mode == "rgb_array" for index in env_indices}
            return [self._render_env(index) if renders[index] else None for index in env_indices]

    def compute_checksums(self, env_indices: Sequence[int], sensors: Sequence[str]) -> list[int]:
        """Return one checksum per env of the observations of `sensors`, except rendered frames."""
        names = [name for name in sensors if name != self.options.render]
        with wrap_env_errors(self.options.label):
            values = ([np.asarray(self.get_value(i, name)) for name in names] for i in env_indices)
            return [zlib.crc32(b"".join(x.tobytes() for x in arrays)) for arrays in values]

    def get_controls(self, env_indices: Sequence[int]) -> Any:
        """Return each env's `play_controls` attribute, or None where it has none."""
        envs, name = [self.envs[index] for index in env_indices], "play_controls"
        return [env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None for env in envs]

    def has_drawn_from_torch(self, index: int) -> bool:
        """Return whether the episode at `index` has drawn from torch's global generator."""
        return self._episodes[index].generators.has_drawn_from_torch()

    def close(self) -> None:
        """Close all envs. While an exception is being handled, suppress errors from closing."""
        guard = nullcontext() if sys.exception() is None else suppress(mb.PluginError)
        with guard, wrap_env_errors(self.options.label):
            self._exit_stack.close()

    def _guard_generators(self) -> AbstractContextManager[None]:
        return self.detector.watch() if self.detector else preserve_generators(self._uses_torch)

    def _create_env(self, index: int) -> None:
        try:
            env = self.options.make_env()
        except TypeError as error:
            if self.options.render and "render_mode" in str(error):
                raise mb.InputError(
                    f"{error}. `render` requires the env to accept render_mode='rgb_array'."
                ) from error
            raise
        if not all(hasattr(env, name) for name in ("reset", "step", "unwrapped")):
            raise mb.InputError(f"Expected a gymnasium.Env, got {type(env).__name__}.")
        self._exit_stack.callback(env.close)
        if self.options.max_frames:
            env = remove_registered_limit(env)
        default_limit = math.inf if has_time_limit(env) else DEFAULT_MAX_STEPS
        self._step_limit = self.options.max_frames or default_limit
        if not self.envs:
            self.action_converter = mb.ActionConverter(describe_action_space(env.action_space))
        self.envs[index], self._episodes[index] = env, _Episode(GeneratorStates(self._uses_torch))
        self.keys = {
            name or self.options.observation: keys
            for name, (keys, _) in mb.flatten_space(env.observation_space).items()
        }
        if self.options.render:
            # MuJoCo aims its camera at the first rendered scene, so that must match across envs.
            env.reset(seed=0)
            self._render_env(index)

    def _render_env(self, index: int) -> Any:
        env, episode = self.envs[index], self._episodes[index]
        # Gymnasium would otherwise render in the GL context of the last MuJoCo env created.
        if viewer := getattr(getattr(env.unwrapped, "mujoco_renderer", None), "viewer", None):
            viewer.make_context_current()
        with preserve_generators(self._uses_torch):
            # A separate stream, because only some stages render, and episodes must not differ.
            self._render_generators.seed(hash((episode.seed, episode.length)) % 2**32)
            return env.render()


def _to_scalar_reward(reward: Any) -> float:
    if isinstance(reward, Mapping) or np.size(reward) != 1:
        raise mb.InputError(
            f"step() returned the vector reward {reward!r}, but agents maximize one number. "
            "Combine its components, for example with gymnasium.wrappers.TransformReward."
        )
    return float(np.asarray(reward, float).item())


def _check_result(result: Any, method: str, count: int) -> Any:
    if not (isinstance(result, tuple) and len(result) == count):
        raise mb.InputError(f"{method}() must return {count} values, as in Gymnasium's API.")
    return result
