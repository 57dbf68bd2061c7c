"""Conversion between world actions and an env's own actions, without torch or Gymnasium."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..utils.errors import InputError
from .action_spaces import ActionSpace, ArraySpace, DictSpace, count_dimensions, iter_leaves
from .specs import DiscreteActions, flatten_action_space


class ActionConverter:
    """Converts batches between the env actions of `space` and the world actions that encode them.

    Attributes:
        space: The env's own action space, such as `WorldSpec.action_space`.
        actions: The spec of the world actions, from `flatten_action_space`.
        element_count: The number of elements in all the arrays of one env action.
    """

    def __init__(self, space: ActionSpace) -> None:
        self.space, self.actions = space, flatten_action_space(space)
        self._leaves = [_LeafConverter(leaf) for leaf in iter_leaves(space)]
        self._element_slices = _build_slices(len(leaf.low) for leaf in self._leaves)
        self._dimension_slices = _build_slices(count_dimensions(x.space) for x in self._leaves)
        self._value_counts = [count for leaf in self._leaves for count in leaf.value_counts]
        self.element_count = self._element_slices[-1].stop

    def to_env_actions(self, world_actions: ArrayLike) -> list[Any]:
        """Convert `world_actions` [batch] or [batch, action_dim] to a list of env actions."""
        batch = np.asarray(world_actions)
        if self.space.kind == "discrete":
            return list(map(int, batch.tolist()))
        if isinstance(self.actions, DiscreteActions):
            offsets = np.empty((len(batch), self.element_count), np.int64)
            indices = batch.astype(np.int64) - self.actions.start
            for column in reversed(range(self.element_count)):
                indices, offsets[:, column] = np.divmod(indices, self._value_counts[column])
            parts = zip(self._leaves, self._element_slices, strict=True)
            arrays = (leaf.to_arrays(offsets[:, columns] + leaf.low) for leaf, columns in parts)
        else:
            parts = zip(self._leaves, self._dimension_slices, strict=True)
            arrays = (leaf.to_arrays(leaf.decode(batch[:, columns])) for leaf, columns in parts)
        return _nest_leaves(self.space, arrays)

    def to_world_actions(self, env_actions: Iterable[Any]) -> NDArray[Any]:
        """Convert `env_actions` to int64 [batch], or to float64 [batch, action_dim].

        Raises:
            InputError: If an action is not an element of `space`.
        """
        elements = self.flatten_actions(env_actions)
        for leaf, columns in zip(self._leaves, self._element_slices, strict=True):
            if leaf.space.is_float:
                with np.errstate(over="ignore"):  # The bounds are exact only in the leaf's dtype.
                    leaf.check_elements(elements[:, columns].astype(leaf.space.dtype))
        return self.encode_elements(elements)

    def flatten_actions(self, env_actions: Iterable[Any]) -> NDArray[np.float64]:
        """Return `env_actions` as [batch, element_count], or raise InputError for a wrong shape."""
        rows = [np.concatenate(list(_flatten_action(self.space, x))) for x in env_actions]
        return np.array(rows, np.float64).reshape(-1, self.element_count)

    def encode_elements(self, elements: NDArray[np.float64]) -> NDArray[Any]:
        """Convert flattened env actions [batch, element_count] to world actions.

        Raises:
            InputError: If an integer element is invalid. Float elements are not checked.
        """
        slices = zip(self._leaves, self._element_slices, strict=True)
        parts = [(leaf, elements[:, columns]) for leaf, columns in slices]
        for leaf, values in parts:
            if not leaf.space.is_float:
                leaf.check_elements(values)
        if not isinstance(self.actions, DiscreteActions):
            return np.hstack([leaf.encode(values) for leaf, values in parts])
        offsets = np.hstack([values - leaf.low for leaf, values in parts]).astype(np.int64)
        strides = np.cumprod([1, *self._value_counts[:0:-1]])[::-1]
        return np.asarray(offsets @ strides + self.actions.start)


class _LeafConverter:
    """Converts one array of an action space. Its values are flat: [batch, elements]."""

    def __init__(self, space: ArraySpace) -> None:
        self.space = space
        dtype = space.dtype if space.is_float else np.int64
        self.low, self.high = np.array(space.low, dtype), np.array(space.high, dtype)
        self.value_counts = [] if space.is_float else space.value_counts
        self._score_slices = _build_slices(self.value_counts)

    def check_elements(self, values: NDArray[Any]) -> None:
        is_valid = (self.low <= values) & (values <= self.high)
        if not self.space.is_float:
            is_valid &= values == values.round()
        if not is_valid.all():
            row, column = np.argwhere(~is_valid)[0]
            raise InputError(
                f"expected {'a number' if self.space.is_float else 'an integer'} in "
                f"[{self.low[column]}, {self.high[column]}], got {values[row, column]:g}"
            )

    def encode(self, values: NDArray[np.float64]) -> NDArray[Any]:
        if not self.space.is_categorical:
            return values
        columns = zip((values - self.low).T, self.value_counts, strict=True)
        return np.hstack([x[:, None] == np.arange(count) for x, count in columns], dtype=float)

    def decode(self, dimensions: NDArray[Any]) -> NDArray[Any]:
        if self.space.is_categorical:
            offsets = [dimensions[:, scores].argmax(axis=1) for scores in self._score_slices]
            return np.asarray(np.stack(offsets, axis=1) + self.low)
        values = dimensions if self.space.is_float else dimensions.round()
        return np.asarray(np.minimum(np.maximum(values, self.low), self.high))

    def to_arrays(self, values: NDArray[Any]) -> list[Any]:
        batch = values.astype(self.space.dtype).reshape(len(values), *self.space.shape)
        if self.space.kind == "discrete":
            return list(batch.tolist())
        return [batch[index, ...] for index in range(len(batch))]  # `...` keeps a 0-d array.


def _build_slices(sizes: Iterable[int]) -> list[slice]:
    stop = 0
    return [slice(stop, stop := stop + size) for size in sizes]


def _nest_leaves(space: ActionSpace, leaves: Iterator[list[Any]]) -> list[Any]:
    """Return a batch of actions of `space`, taking one batch from `leaves` for each array."""
    if isinstance(space, ArraySpace):
        return next(leaves)
    if isinstance(space, DictSpace):
        batches = {key: _nest_leaves(space.spaces[key], leaves) for key in sorted(space.spaces)}
        rows = zip(*(batches[key] for key in space.spaces), strict=True)
        return [dict(zip(space.spaces, row, strict=True)) for row in rows]
    return list(zip(*(_nest_leaves(subspace, leaves) for subspace in space.spaces), strict=True))


def _flatten_action(space: ActionSpace, action: Any) -> Iterator[NDArray[Any]]:
    """Yield the flattened arrays of `action`, or raise InputError if its structure is wrong."""
    if isinstance(space, ArraySpace):
        with suppress(ValueError):  # Raised for a ragged list.
            array = np.asarray(action)
            if array.dtype.kind in "biuf" and array.shape == space.shape:
                yield array.ravel()
                return
        raise InputError(f"expected numbers of shape {list(space.shape)}, got {action!r}")
    if isinstance(space, DictSpace):
        if not isinstance(action, Mapping) or action.keys() != space.spaces.keys():
            raise InputError(f"expected a dict with the keys {list(space.spaces)}, got {action!r}")
        for key in sorted(space.spaces):
            yield from _flatten_action(space.spaces[key], action[key])
        return
    items = action.tolist() if isinstance(action, np.ndarray) else action
    if not isinstance(items, Sequence) or len(items) != len(space.spaces):
        raise InputError(f"expected a tuple of length {len(space.spaces)}, got {action!r}")
    for subspace, item in zip(space.spaces, items, strict=True):
        yield from _flatten_action(subspace, item)
