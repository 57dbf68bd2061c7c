"""Convert between Gymnasium spaces and a world's sensors and actions."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

import modalbridge as mb

# Envs often express an infinite bound as the largest float.
UNBOUNDED = 1e30
MIN_TEXT_BYTES, MAX_TEXT_BYTES = 256, 65_536
# Integer actions pass through float64, which is exact up to this.
MAX_INTEGER_ACTION = 2**53

Keys = tuple[str | int, ...]
Space = spaces.Space[Any]

_ACTION_KINDS: dict[type[Space], Any] = {
    spaces.Discrete: "discrete",
    spaces.MultiDiscrete: "multi_discrete",
    spaces.MultiBinary: "multi_binary",
    spaces.Box: "box",
}


def get_nested_value(observation: Any, keys: Keys) -> Any:
    """Return the value at the path `keys` in a nested `observation`, or raise InputError."""
    for key in keys:
        try:
            observation = observation[key]
        except KeyError, IndexError, TypeError:
            actual = list(observation) if isinstance(observation, Mapping) else type(observation)
            raise mb.InputError(
                f"The observation space has the key {key!r}, but an observation has {actual}. "
                "Make the env's observations match its space."
            ) from None
    return observation


def get_bounds(space: Space) -> tuple[Any, Any] | None:
    """Return the elementwise (low, high) of `space`, or None if it is not numeric."""
    match space:
        case spaces.Box():
            return space.low, space.high
        case spaces.Discrete():
            return space.start, space.start + space.n - 1
        case spaces.MultiDiscrete():
            return space.start, space.start + space.nvec - 1
        case spaces.MultiBinary():
            return 0, 1
    return None


def build_sensor_spec(space: Space, example: Any, text_bytes: int | None) -> mb.SensorSpec | None:
    """Build the SensorSpec of `space`, or return None if it is unsupported, as Graph is.

    A non-numeric space whose `example` observation is a string becomes a text sensor of
    `text_bytes` bytes, which by default fit the longest string of `space`.
    """
    if (bounds := get_bounds(space)) is None:
        if not isinstance(example, str):
            return None
        size = text_bytes or _compute_text_bytes(space)
        return mb.SensorSpec(shape=(size,), dtype="uint8", text=True)
    low, high = float(np.min(bounds[0])), float(np.max(bounds[1]))
    return mb.SensorSpec(
        shape=space.shape or (),
        dtype=mb.SensorSpec.to_supported_dtype(str(space.dtype)),
        low=low if low > -UNBOUNDED else None,
        high=high if high < UNBOUNDED else None,
    )


def _compute_text_bytes(space: Space) -> int:
    if not isinstance(space, spaces.Text):
        return MIN_TEXT_BYTES
    character_bytes = max((len(character.encode()) for character in space.characters), default=1)
    return min(max(space.max_length * character_bytes, MIN_TEXT_BYTES), MAX_TEXT_BYTES)


def describe_action_space(space: Space) -> mb.ActionSpace:
    """Return the Gymnasium action `space` as a spec, or raise InputError if it is unsupported."""
    if isinstance(space, spaces.Tuple) and space.spaces:
        return mb.TupleSpace(spaces=tuple(map(describe_action_space, space.spaces)))
    if isinstance(space, spaces.Dict) and set(map(type, space.spaces)) == {str}:
        return mb.DictSpace(spaces={k: describe_action_space(x) for k, x in space.spaces.items()})
    kind = next((kind for cls, kind in _ACTION_KINDS.items() if isinstance(space, cls)), None)
    if kind and (bounds := get_bounds(space)):
        shape, dtype = space.shape or (), np.dtype(space.dtype)
        to_number, limit = (float, UNBOUNDED) if dtype.kind == "f" else (int, MAX_INTEGER_ACTION)
        low, high = (tuple(map(to_number, np.broadcast_to(x, shape).flat)) for x in bounds)
        if low and max(map(abs, low + high)) < limit:
            return mb.ArraySpace(kind=kind, shape=shape, dtype=dtype.name, low=low, high=high)
    raise mb.InputError(
        f"Unsupported action space {space}. Use Discrete, MultiDiscrete, MultiBinary, a Box with "
        "finite bounds, or a non-empty Tuple or string-keyed Dict of these."
    )
