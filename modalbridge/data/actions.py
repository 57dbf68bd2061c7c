"""Conversion from agent actions (indices from 0, or vectors in [-1, 1]) to world actions."""

import numpy as np
import torch
from torch import Tensor

from ..config.specs import ActionSpec, DiscreteActions


def to_world_actions(spec: ActionSpec, actions: Tensor) -> Tensor:
    """Offset discrete `actions` by `spec.start`, or clamp and rescale to the bounds of `spec`."""
    if isinstance(spec, DiscreteActions):
        return actions + spec.start
    low, high = actions.new_tensor((spec.low, spec.high)).unbind()
    return torch.lerp(low, high, (actions.clamp(-1, 1) + 1) / 2)


def to_agent_actions(spec: ActionSpec, actions: Tensor) -> Tensor:
    """Invert `to_world_actions`, and clamp. A dimension with equal bounds becomes 0."""
    if isinstance(spec, DiscreteActions):
        return actions.long() - spec.start
    low, high = torch.tensor((spec.low, spec.high), dtype=torch.float64, device=actions.device)
    scaled: Tensor = (2 * actions.double() - low - high) / (high - low)
    return scaled.where(high > low, 0).clamp(-1, 1).float()


def create_zero_actions(spec: ActionSpec, *shape: int) -> Tensor:
    """Return zero actions: int64 [*shape] if discrete, or float32 [*shape, action_dim]."""
    if isinstance(spec, DiscreteActions):
        return torch.zeros(shape, dtype=torch.int64)
    return torch.zeros(*shape, len(spec.low))


def random_actions(spec: ActionSpec, count: int, rng: np.random.Generator) -> Tensor:
    """Sample `count` uniform agent actions: indices from 0, or vectors in [-1, 1]."""
    if isinstance(spec, DiscreteActions):
        return torch.from_numpy(rng.integers(spec.count, size=count))
    return torch.from_numpy(rng.uniform(-1, 1, (count, len(spec.low)))).float()
