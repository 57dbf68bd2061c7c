"""A short random rollout that infers an env's sensors and validates them against its spaces."""

import hashlib
import json
import logging
import sys
import time
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from difflib import get_close_matches
from inspect import ismodule
from statistics import median
from typing import Any

import numpy as np

import modalbridge as mb

from .envs import EnvPool, wrap_env_errors
from .layers import FrameRateMeter, iter_layers
from .options import EnvOptions
from .spaces import build_sensor_spec, get_bounds

logger = logging.getLogger("modalbridge")

ENV_STEPS = 40
MAX_SENSORS = 1000
# Relative tolerance on bounds, for rounding error in the env.
RTOL = 1e-5


@dataclass(frozen=True)
class EnvInspection:
    """The result of `inspect_env`.

    Attributes:
        spec: The inferred sensors and actions.
        modules: The modules that define the env and its wrappers.
        digest: Hash of the rollout.
        step_seconds: Median duration of one env step.
        info_keys: The keys that any step's `info` had.
        render_mode: The env's `render_mode`.
        render_fps: The playback rate in the env's metadata, which may differ from its frame rate.
        repeats_reset: Whether a second reset with the same seed gave the same observation.
        uses_torch_generator: Whether the env may draw from torch's global generator.
    """

    spec: mb.WorldSpec
    modules: list[str]
    digest: str
    step_seconds: float
    info_keys: list[str]
    render_mode: str | None
    render_fps: float | None
    repeats_reset: bool
    uses_torch_generator: bool


def inspect_env(options: EnvOptions) -> EnvInspection:
    """Run ENV_STEPS random steps in one env created from `options`, and validate its output.

    Raises PluginError if the env fails.
    """
    with closing(EnvPool(options)) as pool, wrap_env_errors(options.label):
        pool.reset([0], [0])
        env, rng, text_bytes = pool.envs[0], np.random.default_rng(0), options.text_bytes
        spaces = dict(mb.flatten_space(env.observation_space).values())
        if len(spaces) > MAX_SENSORS:
            raise mb.InputError(
                f"The env has {len(spaces):,} sensors, over the limit of {MAX_SENSORS:,}. Merge "
                "some into one Box."
            )
        sensors = {
            name: sensor
            for name, keys in pool.keys.items()
            if (sensor := build_sensor_spec(spaces[keys], pool.get_value(0, name), text_bytes))
        }
        if "sound" in sensors and (sample_rate := options.sample_rate):
            sensors["sound"] = sensors["sound"].model_copy(update={"sample_rate": sample_rate})
        if options.render:
            sensors[options.render] = _build_render_spec(pool)
        actions, seconds = pool.action_converter.actions, []
        registration = env.spec and (env.spec.kwargs, env.spec.max_episode_steps)
        digest = hashlib.sha256(json.dumps(registration, default=_to_json, skipkeys=True).encode())
        meter, info_keys, uses_torch = FrameRateMeter(env), set[str](), False
        initial_checksums = pool.compute_checksums([0], list(sensors))
        for env_step in range(1, ENV_STEPS + 1):
            meter.start_step()
            start = time.perf_counter()
            observations = {name: pool.read([0], name, spec)[0] for name, spec in sensors.items()}
            reward, terminated, truncated, *_ = pool.step([0], _sample_action(actions, rng))[0]
            seconds.append(time.perf_counter() - start)
            meter.end_step(is_final=bool(terminated or truncated))
            uses_torch = uses_torch or pool.has_drawn_from_torch(0)
            info_keys.update(map(str, pool.info or ()))
            for value in (*observations.values(), np.array([reward, terminated, truncated])):
                digest.update(value.tobytes())
            if not np.isfinite(reward):
                raise mb.InputError(f"step() returned reward {reward}. Rewards must be finite.")
            for name, observation in observations.items():
                bounds = get_bounds(spaces[pool.keys[name]]) if name in pool.keys else None
                _check_bounds(name, observation, bounds if options.check_ranges else None)
            if terminated or truncated:
                pool.reset([0], [env_step])
        spec = mb.WorldSpec(
            sensors=sensors,
            actions=actions,
            frames_per_second=meter.compute_frame_rate(),
            env_actions=pool.action_converter.space,
        )
        modules = sorted({cls.__module__ for x in iter_layers(env) for cls in type(x).__mro__})
        _warn_of_similar_key(options.win, info_keys)
        pool.reset([0], [0])
        return EnvInspection(
            spec,
            modules,
            digest.hexdigest(),
            median(seconds),
            sorted(info_keys),
            env.render_mode,
            env.metadata.get("render_fps") or None,
            pool.compute_checksums([0], list(sensors)) == initial_checksums,
            uses_torch or _references_torch(modules),
        )


def _warn_of_similar_key(win: str | None, info_keys: set[str]) -> None:
    # Not an error, because an env may add its key only to the `info` of a won episode.
    if win and win not in info_keys and (matches := get_close_matches(win, info_keys, n=1)):
        logger.warning("world.win = %r is not a key of `info`. Did you mean %r?", win, matches[0])


def _references_torch(modules: Iterable[str]) -> bool:
    """Return whether a global variable of one of `modules` is torch or is defined in torch."""
    values = [
        x for name in modules for x in getattr(sys.modules.get(name), "__dict__", {}).values()
    ]
    names = (x.__name__ if ismodule(x) else getattr(x, "__module__", "") for x in values)
    return any(str(name).partition(".")[0] == "torch" for name in names)


def _to_json(value: Any) -> Any:
    """Convert `value` to a list or its type name. A repr could include a memory address."""
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else type(value).__name__


def _build_render_spec(pool: EnvPool) -> mb.SensorSpec:
    if (name := pool.options.render) in pool.keys:
        raise mb.InputError(f"Sensor {name!r} already exists. Set `render` to another name.")
    frame = pool.get_value(0, str(name))
    if not (isinstance(frame, np.ndarray) and frame.dtype == np.uint8 and frame.ndim == 3):
        raise mb.InputError(
            f"render() returned {type(frame).__name__}. With render_mode='rgb_array', return "
            "uint8 [height, width, 3], or unset `render`."
        )
    return mb.SensorSpec(shape=frame.shape, dtype="uint8")


def _sample_action(actions: mb.ActionSpec, rng: np.random.Generator) -> Any:
    if isinstance(actions, mb.DiscreteActions):
        return actions.start + rng.integers(actions.count, size=1)
    return rng.uniform(actions.low, actions.high)[None]


def _check_bounds(name: str, observation: Any, bounds: tuple[Any, Any] | None) -> None:
    if np.isnan(observation).all():  # Some NaN may be the holes of a depth image.
        raise mb.InputError(f"Observation {name!r} contains NaN and nothing else. Fix the env.")
    if bounds is None:
        return
    low, high = (np.broadcast_to(bound, observation.shape).astype(float) for bound in bounds)
    with np.errstate(over="ignore"):  # A bound may be the largest float64.
        outside = (observation < low - RTOL * abs(low)) | (observation > high + RTOL * abs(high))
    if outside.any():  # The modality decides what infinities and sentinels mean.
        outside = outside & np.isfinite(observation) & ~mb.is_sentinel_code(observation)
    if outside.any():
        raise mb.InputError(
            f"Observation {name!r} contains {observation[outside][0]:g}, outside its space's "
            f"bounds [{low[outside][0]:g}, {high[outside][0]:g}]. Fix the env, or set "
            "check_ranges = false."
        )
