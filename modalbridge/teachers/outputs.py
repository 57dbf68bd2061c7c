"""Validation of a teacher's outputs, and their conversion to agent actions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..config.action_converter import ActionConverter
from ..config.action_spaces import ActionSpace, ArraySpace, iter_leaves
from ..config.specs import ContinuousActions, DiscreteActions, WorldSpec, to_action_space
from ..data.actions import to_agent_actions
from ..utils.errors import InputError
from .base import Labels

# Rescaling in float32 can exceed a bound by a rounding error.
BOUND_TOLERANCE = 1e-5


class OutputConverter:
    """Converts a teacher's actions or logits to `Labels`. The options are `TeacherConfig`'s."""

    def __init__(self, spec: WorldSpec, normalized: bool = False, clip: bool = False) -> None:
        self._actions, self._clip = spec.actions, clip
        self.space: ActionSpace = spec.action_space
        if normalized and isinstance(actions := spec.actions, DiscreteActions):
            self.space = to_action_space(DiscreteActions(count=actions.count))
        elif normalized and isinstance(actions, ContinuousActions):
            size = len(actions.low)
            self.space = to_action_space(ContinuousActions(low=(-1,) * size, high=(1,) * size))
        self._converter = ActionConverter(self.space)
        leaves = list(iter_leaves(self.space))
        self._low = np.concatenate([leaf.low for leaf in leaves], dtype=float)
        self._high = np.concatenate([leaf.high for leaf in leaves], dtype=float)
        self._is_float = np.concatenate([[leaf.is_float] * len(leaf.low) for leaf in leaves])

    @property
    def value_counts(self) -> list[int]:
        """The number of logits of each action element. Empty unless the space is categorical."""
        space = self.space
        return space.value_counts if isinstance(space, ArraySpace) and space.is_categorical else []

    def convert_actions(self, actions: Sequence[Any] | NDArray[Any]) -> Tensor:
        """Return the agent actions for a batch of the teacher's `actions`, or raise InputError."""
        try:
            world_actions = self._converter.encode_elements(self._to_elements(actions))
        except InputError as error:
            raise InputError(f"The teacher returned an invalid action: {error}.") from None
        return to_agent_actions(self._converter.actions, torch.from_numpy(world_actions))

    def _to_elements(self, actions: Sequence[Any] | NDArray[Any]) -> NDArray[np.float64]:
        low, high = self._low, self._high
        if len(low) == 1 and isinstance(space := self.space, ArraySpace):
            is_scalar = [np.isscalar(x) or getattr(x, "size", None) == 1 for x in actions]
            pairs = zip(actions, is_scalar, strict=True)
            actions = [np.reshape(x, space.shape) if is_one else x for x, is_one in pairs]
        elements = self._converter.flatten_actions(actions)
        if not np.isfinite(elements).all():
            raise InputError(f"expected finite numbers, got {elements[~np.isfinite(elements)][0]}")
        tolerance = BOUND_TOLERANCE * np.maximum(abs(low), abs(high))
        is_outside = self._is_float & ((elements < low - tolerance) | (elements > high + tolerance))
        if is_outside.any() and not self._clip:
            row, column = np.argwhere(is_outside)[0]
            raise InputError(
                f"element {column} is {elements[row, column]:g}, outside [{low[column]:g}, "
                f"{high[column]:g}]. Set the teacher's `clip` if the env clips its actions, or "
                "`normalized` if they are in [-1, 1]"
            )
        return elements

    def convert_offsets(self, offsets: NDArray[Any]) -> Tensor:
        """Return the agent actions for categories [batch, ...] that each count from 0."""
        assert isinstance(self.space, ArraySpace)
        elements = offsets.reshape(len(offsets), -1) + self._low
        return self.convert_actions(elements.reshape(len(offsets), *self.space.shape))

    def convert_logits(self, logits: Tensor) -> Labels:
        """Return the labels for `logits` [batch, sum(value_counts)]. -inf masks an action."""
        parts = [x.float().softmax(dim=1) for x in logits.split(self.value_counts, dim=1)]
        if not all(part.isfinite().all() for part in parts):
            raise InputError("The teacher returned NaN or infinite logits. Check its inputs.")
        actions = self.convert_offsets(torch.stack([x.argmax(dim=1) for x in parts], 1).numpy())
        if not isinstance(self._actions, DiscreteActions):
            return Labels(actions)
        joint = parts[0]
        for part in parts[1:]:  # The last element varies fastest, as in a world action.
            joint = (joint[:, :, None] * part[:, None]).flatten(1)
        return Labels(actions, probabilities=joint)
