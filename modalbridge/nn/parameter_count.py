"""Parameter counting without allocating large tensors."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .layers import use_torch_seed

MAX_WEIGHTS = 10**9
# Tensors up to this size are allocated, for plugins that read them during construction.
_MAX_ALLOCATED_SIZE = 2**16


class _ParameterCounter(TorchFunctionMode):
    """Count the elements requested from `torch.empty`; put large tensors on the meta device."""

    count = 0

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.empty:
            meta_tensor = func(*args, **{**(kwargs or {}), "device": "meta"})
            self.count += meta_tensor.numel()
            if meta_tensor.numel() > _MAX_ALLOCATED_SIZE:
                return meta_tensor
        return func(*args, **(kwargs or {}))


def count_weights(build: Callable[[], object]) -> int:
    """Return the number of parameters that `build()` creates before it returns or raises."""
    counter = _ParameterCounter()
    # A plugin may fail or warn on meta tensors. The real build repeats any other problem.
    with use_torch_seed(0), suppress(Exception), warnings.catch_warnings(action="ignore"), counter:
        build()
    return counter.count
