"""Conversion between a vector env's batches and a world's arrays."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from numpy.typing import NDArray

import modalbridge as mb

from ..gym.spaces import Keys, Space, describe_action_space, get_bounds, get_nested_value
from .options import VectorOptions


def is_tensor(value: Any) -> bool:
    """Return whether `value` is a torch tensor, without importing torch."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def to_numpy(value: Any) -> NDArray[Any]:
    """Return `value`, which may be a tensor on any device, as an array. It may share memory."""
    return np.asarray(value.numpy(force=True) if is_tensor(value) else value)


def to_flat_array(value: Any, dtype: type, count: int, name: str) -> NDArray[Any]:
    """Return the step result `name` as an array [count], or raise InputError."""
    array = to_numpy(value)
    if array.size != count:
        raise mb.InputError(
            f"step() returned {name} of shape {list(array.shape)} for {count} envs. Return one "
            "value per env."
        )
    return array.astype(dtype).reshape(count)


class ObservationBuffer:
    """A copy of the latest observation of each of `count` envs of `space`.

    Attributes:
        spaces: Each sensor's space.
        device: The device of the env's observations, or None if they are not tensors.
    """

    def __init__(self, space: Space, count: int, options: VectorOptions) -> None:
        self.spaces: dict[str, Space] = {}
        self.device: Any = None
        self._leaves: dict[str, tuple[Keys, NDArray[Any]]] = {}
        for key, (keys, leaf) in mb.flatten_space(space).items():
            name = key or options.observation
            if isinstance(leaf, spaces.Text):
                self._leaves[name], self.spaces[name] = (keys, np.full(count, "", object)), leaf
            elif get_bounds(leaf):
                self._leaves[name] = keys, np.zeros((count, *(leaf.shape or ())), leaf.dtype)
                self.spaces[name] = _fix_lower_bound(leaf)
        self._is_concatenated = options.concatenate
        if options.concatenate:
            self.spaces = {options.observation: _concatenate_spaces(self.spaces)}

    def write(self, rows: mb.Rows, batch: Any, size: int, positions: mb.Rows | slice) -> None:
        """Store entries `positions` of `batch`, which has `size` observations, for envs `rows`."""
        for name, (keys, buffer) in self._leaves.items():
            value = get_nested_value(batch, keys)
            if is_tensor(value):
                self.device = value.device
            array = to_numpy(value)
            if array.shape != (size, *buffer.shape[1:]):
                raise mb.InputError(
                    f"Observation {name!r} has shape {list(array.shape)}, but its space implies "
                    f"{[size, *buffer.shape[1:]]} for {size} envs. Make them match."
                )
            buffer[rows] = array[positions]

    def write_single(self, row: int, observation: Any) -> None:
        """Store the unbatched `observation` for env `row`."""
        for keys, buffer in self._leaves.values():
            value = get_nested_value(observation, keys)
            buffer[row] = value if isinstance(value, str) else to_numpy(value)

    def read(self, sensor: str, rows: mb.Rows) -> NDArray[Any]:
        """Return a copy of the observations of `sensor`, [len(rows), *shape]."""
        if not self._is_concatenated:
            return self._leaves[sensor][1][rows]
        parts = [buffer.reshape(len(buffer), -1)[rows] for _, buffer in self._leaves.values()]
        return np.concatenate(parts, axis=1, dtype=np.float32)


def _fix_lower_bound(space: Space) -> Space:
    """Replace the smallest positive float, by which EnvPool means no lower bound, with -inf."""
    if not (isinstance(space, spaces.Box) and space.low.dtype.kind == "f"):
        return space
    low = np.where(space.low == np.finfo(space.low.dtype).tiny, -np.inf, space.low)
    return spaces.Box(low, space.high, dtype=space.low.dtype.type)


def _concatenate_spaces(leaves: Mapping[str, Space]) -> Space:
    bounds = []
    for name, leaf in leaves.items():
        if (limits := get_bounds(leaf)) is None:
            raise mb.InputError(f"Observation {name!r} is text. Set concatenate = false.")
        bounds.append([np.broadcast_to(limit, leaf.shape or ()).ravel() for limit in limits])
    with np.errstate(over="ignore"):  # The largest float64 becomes infinite.
        low, high = np.concatenate(bounds, axis=1).astype(np.float32)
    return spaces.Box(low, high)


class ActionBatcher:
    """Converts world actions to a batch of the single action `space`."""

    def __init__(self, space: Space) -> None:
        self._space, self._converter = space, mb.ActionConverter(describe_action_space(space))

    def create_actions(self, count: int) -> NDArray[Any]:
        """Return a valid world action for each of `count` envs."""
        spec = self._converter.actions
        if isinstance(spec, mb.DiscreteActions):
            return np.full(count, spec.start, np.int64)
        return np.tile(np.add(spec.low, spec.high) / 2, (count, 1))

    def to_batch(self, actions: NDArray[Any], device: Any = None) -> Any:
        """Return `actions` as a new batch of arrays, or of tensors on `device`."""
        space, count = self._space, len(actions)
        batch: Any
        if isinstance(space, spaces.Discrete):
            batch = actions.astype(space.dtype)
        elif isinstance(space, spaces.Box) and space.low.dtype.kind == "f":
            clipped = actions.reshape(count, *space.shape).clip(space.low, space.high)
            batch = clipped.astype(space.dtype)
        else:
            env_actions = self._converter.to_env_actions(actions)
            batch = create_empty_array(space, count)
            batch = concatenate(space, env_actions, batch)
        return batch if device is None else _to_tensors(batch, device)


def _to_tensors(batch: Any, device: Any) -> Any:
    if isinstance(batch, Mapping):
        return {key: _to_tensors(value, device) for key, value in batch.items()}
    if isinstance(batch, tuple):
        return tuple(_to_tensors(value, device) for value in batch)
    return sys.modules["torch"].from_numpy(batch).to(device)


def read_info_flags(info: Any, key: str, size: int) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Return, for each of `size` envs, whether `info` has `key` and whether it is true.

    `info` is a dict of batches with optional "_KEY" masks, or a sequence of one dict per env.
    """
    if not isinstance(info, Mapping):
        values = [(entry or {}).get(key) for entry in info]
        return np.array([x is not None for x in values]), np.array([bool(x) for x in values])
    if key not in info:
        return np.zeros(size, bool), np.zeros(size, bool)
    present = to_flat_array(info.get(f"_{key}", np.ones(size)), bool, size, f"info['_{key}']")
    return present, present & to_flat_array(info[key], bool, size, f"info[{key!r}]")
