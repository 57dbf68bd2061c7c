"""Loss and gradient utilities shared by the encoder and memory rules."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

import modalbridge as mb

from .assertions import require, require_tensor

Tensors = dict[str, Tensor]


def _compute_gradients(module: nn.Module, losses: list[Tensor]) -> Tensors:
    """Return the gradient of the summed `losses` by parameter name, with zeros if unused."""
    module.zero_grad()
    if any(loss.requires_grad for loss in losses):
        torch.stack(losses).sum().backward()
    return {
        name: torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.clone()
        for name, parameter in module.named_parameters()
    }


def find_nonzero(gradients: Tensors) -> set[str]:
    """Return the names of the `gradients` that have a nonzero element."""
    return {name for name, gradient in gradients.items() if gradient.any()}


def find_used_parameters(module: nn.Module, output: Tensor) -> set[str]:
    """Return the names of the parameters of `module` that receive a gradient from `output`."""
    return find_nonzero(_compute_gradients(module, [(output * torch.randn_like(output)).sum()]))


def apply_sign_update(module: nn.Module, losses: list[Tensor]) -> None:
    """Update `module` by one step of sign gradient descent on `losses`, with learning rate 0.01."""
    for name, gradient in _compute_gradients(module, losses).items():
        module.get_parameter(name).data -= 0.01 * gradient.sign()


def validate_losses(
    module: nn.Module, compute_losses: Callable[[], Tensors], precision: mb.Precision
) -> tuple[Tensors, Tensors]:
    """Call `compute_losses` in `precision`, and return the losses and the gradients of `module`.

    Raises:
        Violation: Unless the losses are named scalars, and losses and gradients are finite.
    """
    with mb.use_torch_seed(0), mb.autocast(precision):
        losses = compute_losses()
    require(isinstance(losses, dict), f"losses() returned a {type(losses).__name__}, not a dict")
    for name, loss in losses.items():
        require(isinstance(name, str), f"the loss name {name!r} is not a string")
        require_tensor(loss, f"the loss {name!r}", (), torch.float32, torch.float64)
    gradients = _compute_gradients(module, list(losses.values()))
    for name, gradient in gradients.items():
        require(gradient.isfinite().all(), f"the gradient of {name} is not finite")
    return losses, gradients
