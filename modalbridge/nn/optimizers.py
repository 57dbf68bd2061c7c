"""Optimizers and parameter groups."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from .state import Stateful


class Group(NamedTuple):
    """A parameter group, whose gradients are clipped jointly. `share` scales its learning rate."""

    parameters: list[Tensor]
    share: float = 1.0


class Adam(Stateful):
    """Torch's fused functional AdamW. Create it after moving `parameters` to their device.

    A `torch.optim.Optimizer` imports torch's compiler, which takes seconds, and for a small network
    its per-step overhead equals a forward pass.

    Args:
        parameters: Tensors, which form one group, or `Group`s.
        rate: Initial learning rate.
        beta2: Decay rate of the second moment estimate.
        weight_decay: Decoupled weight decay coefficient.
        max_gradient: Maximum L2 norm of each group's gradient, or None to disable clipping.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor] | Iterable[Group],
        rate: float,
        *,
        beta2: float = 0.999,
        weight_decay: float = 0,
        max_gradient: float | None = None,
    ) -> None:
        items: list[Any] = list(parameters)
        self._groups = items if all(isinstance(x, Group) for x in items) else [Group(items)]
        self.parameters = [x for group in self._groups for x in group.parameters]
        self._scales = [1, *(group.share for group in self._groups)]
        # The base rate, then each group's. As tensors, a taped step reads their current values.
        device = self.parameters[0].device if self.parameters else None
        self._rates = [torch.zeros((), dtype=torch.float32, device=device) for _ in self._scales]
        self.rate = rate
        self._max_gradient = max_gradient
        self._options: dict[str, Any] = {
            "beta1": 0.9,
            "beta2": beta2,
            "weight_decay": weight_decay,
            "eps": 1e-8,
            "amsgrad": False,
            "maximize": False,
            "fused": True,
        }
        self._state = [
            (torch.zeros_like(x), torch.zeros_like(x), torch.zeros((), device=x.device))
            for x in self.parameters
        ]

    @property
    def rate(self) -> float:
        """The current learning rate, which each group multiplies by its `share`."""
        return self._rates[0].item()

    @rate.setter
    def rate(self, rate: float) -> None:
        for tensor, scale in zip(self._rates, self._scales, strict=True):
            tensor.fill_(rate * scale)

    def zero_grad(self) -> None:
        """Set the gradient of every parameter to None."""
        for parameter in self.parameters:
            parameter.grad = None

    @torch.no_grad()
    def step(self) -> None:
        """Apply one AdamW update, skipping parameters whose gradient is None."""
        states = iter(self._state)
        for group, rate in zip(self._groups, self._rates[1:], strict=True):
            entries = [(x, x.grad, *next(states)) for x in group.parameters]
            if active := [entry for entry in entries if entry[1] is not None]:
                weights, gradients, means, squares, steps = map(list, zip(*active, strict=True))
                if self._max_gradient is not None:
                    torch.nn.utils.clip_grad_norm_(weights, self._max_gradient)
                adamw(weights, gradients, means, squares, [], steps, lr=rate, **self._options)
