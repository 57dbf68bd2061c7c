"""Assertions that the contract rules share."""

from collections.abc import Callable
from typing import Any

import torch


class Violation(Exception):
    """Raised by a rule that fails. The message describes the observed behavior."""


def require(condition: Any, message: str) -> None:
    """Raise Violation with `message` unless `condition` is true."""
    if not condition:
        raise Violation(message)


def require_tensor(value: Any, name: str, shape: tuple[int, ...], *dtypes: torch.dtype) -> None:
    """Raise Violation unless `value` is a finite tensor with `shape` and one of `dtypes`, if any.

    `name` identifies the value in the message.
    """
    require(isinstance(value, torch.Tensor), f"{name} is a {type(value).__name__}, not a tensor")
    require(value.shape == shape, f"{name} has shape {list(value.shape)}, not {list(shape)}")
    expected = " or ".join(map(str, dtypes))
    require(not dtypes or value.dtype in dtypes, f"{name} is {value.dtype}, not {expected}")
    require(value.isfinite().all(), f"{name} contains NaN or infinity")


def is_close(first: Any, second: Any, tolerance: float = 1e-4) -> bool:
    """Compare nested tensors or arrays, with `tolerance` as both rtol and atol. NaN equals NaN."""
    try:
        torch.testing.assert_close(first, second, rtol=tolerance, atol=tolerance, equal_nan=True)
    except AssertionError:
        return False
    return True


def require_round_trip[M: torch.nn.Module](
    model: M, target: M, compute_output: Callable[[M], Any], subject: str
) -> None:
    """Load the state dict of `model` into `target`, and require equal `compute_output` results.

    `subject` starts the message, as in "the latent differs".
    """
    target.eval().load_state_dict(model.state_dict())
    expected = compute_output(model)
    require(is_close(compute_output(target), expected), f"{subject} after load_state_dict()")
