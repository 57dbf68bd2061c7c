"""Helpers for inference code that is traced for export, but must be fast on one observation.

On small arrays a NumPy call costs a fraction of a torch call. So logic with many small steps uses
only operations that both libraries share, and runs on NumPy arrays except while it is exported.
"""

import math
from collections.abc import Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

type Array = Any
"""A NumPy array or a tensor."""


class ConstantArrays:
    """Named CPU tensors, converted by `to_array` once instead of at every use."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = SimpleNamespace(**tensors)
        self._arrays = SimpleNamespace(**{name: x.numpy() for name, x in tensors.items()})

    def get_namespace(self) -> Any:
        """Return an object that has each array as an attribute."""
        return self._tensors if torch.compiler.is_exporting() else self._arrays


def to_array(tensor: Tensor) -> Array:
    """Return a NumPy view of the CPU `tensor`, or `tensor` itself during export."""
    return tensor if torch.compiler.is_exporting() else tensor.numpy()


def to_tensor(array: Array) -> Tensor:
    """Return a tensor that shares the memory of `array`."""
    return torch.from_numpy(array) if isinstance(array, np.ndarray) else array


def get_library(array: Array) -> ModuleType:
    """Return the module, `numpy` or `torch`, whose functions apply to `array`."""
    return np if isinstance(array, np.ndarray) else torch


def compute_dot(left: Array, right: Array) -> Array:
    """Return the dot product of `left` and `right` over their last axis, with broadcasting."""
    return np.vecdot(left, right) if isinstance(left, np.ndarray) else (left * right).sum(-1)


def compute_norm(array: Array) -> Array:
    """Return the L2 norm of `array` over its last axis."""
    return compute_dot(array, array) ** 0.5


def may_have_any(mask: Array) -> bool:
    """Return whether `mask` [batch, ...] has a True element. During export, it always may."""
    return torch.compiler.is_exporting() or _count_true(mask) > 0


def is_surely_all(mask: Array) -> bool:
    """Return whether every element of `mask` is True. During export, that is never known."""
    if torch.compiler.is_exporting():
        return False
    return _count_true(mask) == math.prod(mask.shape)


def _count_true(mask: Array) -> int:
    if isinstance(mask, np.ndarray):
        return int(np.count_nonzero(mask))
    # Python reduces a short list faster than torch does.
    return int(sum((mask if mask.ndim == 1 else mask.reshape(-1)).tolist()))
