"""Worlds as Gymnasium envs. Importing this registers `modalbridge/NAME-v0` for each world."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from numpy.typing import NDArray

from .config.action_converter import ActionConverter
from .config.action_spaces import ActionSpace, DictSpace, TupleSpace
from .config.registry import ConfiguredPlugin, Registry
from .config.specs import SensorSpec, to_action_space
from .config.tables import parse_plugin_table
from .interfaces.world import World
from .utils.errors import InputError, PluginError

Observation = dict[str, NDArray[Any]]

_ENV_INDICES = np.zeros(1, np.int64)


class WorldEnv(gymnasium.Env[Observation, Any]):
    """A Gymnasium env over one simulation of the world plugin `name`, with no action repeat."""

    # `gymnasium.make` supplies "human" by showing "rgb_array" in a pygame window.
    metadata: dict[str, Any] = {"render_modes": ["rgb_array"], "render_fps": 30}  # noqa: RUF012

    def __init__(self, name: str, render_mode: str | None = None, **settings: Any) -> None:
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise InputError(f"render_mode {render_mode!r} is unknown. Use 'human' or 'rgb_array'.")
        if settings.get("action_repeat", 1) != 1:
            raise InputError("An env requires action_repeat=1. The policy repeats actions itself.")
        plugin = _configure_world(name, settings, settings.pop("registry", None))
        if render_mode:
            plugin = replace(plugin, config=plugin.config.enable_rendering())
        world: World = plugin.build(1)
        self.world = world
        self.render_mode = render_mode
        if rate := world.spec.frames_per_second or world.config.playback_rate:
            self.metadata = {**self.metadata, "render_fps": rate}
        sensors = {name: _build_sensor_space(sensor) for name, sensor in world.spec.sensors.items()}
        self.observation_space = spaces.Dict(sensors)  # type: ignore[assignment, arg-type]
        self.action_space = build_action_space(world.spec.action_space)
        self._world_action_space = build_action_space(to_action_space(world.spec.actions))
        has_encoding = self.action_space != self._world_action_space
        self._action_converter = ActionConverter(world.spec.action_space) if has_encoding else None
        self._running = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Start an episode. The same `seed` produces the same episode as `mb.evaluate`."""
        super().reset(seed=seed)
        episode_seed = self.np_random.integers(2**63) if seed is None else seed % 2**63
        self.world.reset(_ENV_INDICES, np.array([episode_seed], np.int64))
        if options:
            self.world.arrange(0, options)
        self._running = True
        return self._read_observation(), {}

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        """Advance one env step. The final `info` has "won" if the world has a win condition."""
        if not self._running:
            raise gymnasium.error.ResetNeeded("No episode is running. Call reset() first.")
        outcome = self.world.step(_ENV_INDICES, self._to_world_action(action))
        terminated, truncated = bool(outcome.terminated[0]), bool(outcome.truncated[0])
        self._running = not (terminated or truncated)
        info = {} if self._running or outcome.won is None else {"won": bool(outcome.won[0])}
        return self._read_observation(), float(outcome.reward[0]), terminated, truncated, info

    def render(self) -> Any:
        """Return an RGB image [height, width, 3], or None if `render_mode` is None."""
        if self.render_mode is None:
            return None
        image = self.world.render(0)
        if image is None:
            raise PluginError(f"{type(self.world).__name__} cannot render. Omit render_mode.")
        return image

    def close(self) -> None:
        """Close the world."""
        self.world.close()

    def _to_world_action(self, action: Any) -> NDArray[Any]:
        """Return `action` as a batch of one. It may already be a world action."""
        with suppress(InputError):
            if self._action_converter:
                return self._action_converter.to_world_actions([action])
        space = self._world_action_space
        with suppress(TypeError, ValueError):
            if isinstance(space, spaces.Box):
                array = np.asarray(action, np.float32)
                # `space.contains` would take a fifth of the step time.
                lows, highs = space.low.tolist(), space.high.tolist()
                bounds = zip(lows, array.ravel().tolist(), highs, strict=False)
                if array.shape == space.shape and all(lo <= x <= hi for lo, x, hi in bounds):
                    return np.array([array])
            elif space.contains(action):
                return np.array([action], space.dtype)
        raise InputError(f"Action {action!r} is not in the action space {self.action_space}.")

    def _read_observation(self) -> Observation:
        return {x: self.world.read(x, _ENV_INDICES)[0].copy() for x in self.world.spec.sensors}


def build_action_space(space: ActionSpace) -> spaces.Space[Any]:
    """Return the Gymnasium space that the spec `space` describes."""
    if isinstance(space, TupleSpace):
        return spaces.Tuple(map(build_action_space, space.spaces))
    if isinstance(space, DictSpace):
        return spaces.Dict([(key, build_action_space(x)) for key, x in space.spaces.items()])
    dtype = np.dtype(space.dtype).type
    low, high = (np.array(x, dtype).reshape(space.shape) for x in (space.low, space.high))
    match space.kind:
        case "discrete":
            return spaces.Discrete(space.value_counts[0], start=int(low), dtype=dtype)
        case "multi_discrete":
            counts = np.reshape(space.value_counts, space.shape)
            return spaces.MultiDiscrete(counts, dtype, start=low)
        case "multi_binary":
            return spaces.MultiBinary(space.shape[0] if len(space.shape) == 1 else space.shape)
    return spaces.Box(low, high, space.shape, dtype)


def _build_sensor_space(sensor: SensorSpec) -> spaces.Box:
    dtype = np.dtype(sensor.dtype)
    if dtype.kind == "b":
        return spaces.Box(0, 1, sensor.shape, dtype.type)
    limits = np.iinfo(dtype) if dtype.kind in "iu" else np.finfo(dtype)
    low = -np.inf if sensor.low is None or sensor.low <= float(limits.min) else sensor.low
    high = np.inf if sensor.high is None or sensor.high >= float(limits.max) else sensor.high
    # `Box.sample` overflows between the limits of a float or an int64, so those stay infinite.
    if dtype.kind != "f" and dtype != np.int64:
        low, high = max(low, int(limits.min)), min(high, int(limits.max))
    return spaces.Box(low, high, sensor.shape, dtype.type)


def make_world(
    name: str, count: int = 1, *, registry: Registry | None = None, **settings: Any
) -> World:
    """Build the world plugin `name` with `count` envs. `settings` are its recipe table's keys."""
    world: World = _configure_world(name, settings, registry).build(count)
    return world


def _configure_world(
    name: str, settings: dict[str, Any], registry: Registry | None = None
) -> ConfiguredPlugin[Any]:
    return parse_plugin_table(registry or Registry.installed(), "world", {**settings, "type": name})


def _build_env_spec(name: str, /, **settings: Any) -> EnvSpec:
    # WorldEnv validates calls itself, so Gymnasium's checking wrappers would only add overhead.
    slug = re.sub(r"[^\w.-]", "_", name)
    return EnvSpec(
        f"modalbridge/{slug}-v0",
        f"{__name__}:WorldEnv",
        order_enforce=False,
        disable_env_checker=True,
        kwargs={**settings, "name": name},
    )


def make_env(
    name: str, *, render_mode: str | None = None, **settings: Any
) -> gymnasium.Env[Observation, Any]:
    """Build the world plugin `name` as a Gymnasium env with {sensor: array} observations.

    `render_mode` is None, "human" or "rgb_array". `settings` are as in `make_world`.
    """
    return gymnasium.make(_build_env_spec(name, **settings), render_mode=render_mode)


for _plugin in Registry.installed().list_plugins("world"):
    _spec = _build_env_spec(_plugin.name)
    gymnasium.registry[_spec.id] = _spec
