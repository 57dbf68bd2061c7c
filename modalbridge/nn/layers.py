"""Torch building blocks that the core and plugins share."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..config.models import Activation, Norm, Precision
from .devices import CPU, get_training_device

ACTIVATIONS: dict[Activation, type[nn.Module]] = {"silu": nn.SiLU, "relu": nn.ReLU}


class _BatchNorm(nn.BatchNorm1d):
    def forward(self, input: Tensor) -> Tensor:
        if not self.training or len(input) > 1:
            return super().forward(input)
        # A batch of size 1 has no variance, so use the running statistics.
        return nn.functional.batch_norm(
            input, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
        )


_NORMS: dict[Norm, type[nn.Module]] = {
    "layer": nn.LayerNorm,
    "batch": _BatchNorm,
    "none": nn.Identity,
}


class MLP(nn.Sequential):
    """A multilayer perceptron: Linear, `norm` and `activation` for each width in `hidden`.

    Args:
        inputs: Number of input features.
        outputs: If set, the size of a final Linear layer with no norm or activation.

    Attributes:
        width: Number of output features.
    """

    def __init__(
        self,
        inputs: int,
        hidden: Sequence[int],
        outputs: int | None = None,
        *,
        norm: Norm = "layer",
        activation: Activation = "silu",
    ) -> None:
        super().__init__()
        for width in hidden:
            # An in-place SiLU would have to copy its input for the backward pass.
            nonlinearity = ACTIVATIONS[activation](inplace=activation == "relu")
            self.extend([nn.Linear(inputs, width), _NORMS[norm](width), nonlinearity])
            inputs = width
        if outputs is not None:
            self.append(nn.Linear(inputs, outputs))
        self.width = outputs or inputs


def to_attribute_name(key: str) -> str:
    """Return the attribute that holds the submodule `key`. Torch reserves dots as separators."""
    return f"[{key.replace('.', ':')}]"


class Named[M: nn.Module](nn.Module):
    """Submodules in sorted key order. Unlike `nn.ModuleDict`, it accepts keys such as "train"."""

    def __init__(self, modules: Mapping[str, M]) -> None:
        super().__init__()
        self.names = sorted(modules)
        for name in self.names:
            self.add_module(to_attribute_name(name), modules[name])

    def __getitem__(self, name: str) -> M:
        return cast(M, getattr(self, to_attribute_name(name)))

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def items(self) -> list[tuple[str, M]]:
        """Return the (name, module) pairs, sorted by name."""
        return [(name, self[name]) for name in self.names]


@cache
def resolve_precision(precision: Precision, device: torch.device = CPU) -> Precision:
    """Resolve `precision="auto"` to bfloat16 if `device` supports it natively, else float32."""
    if precision != "auto":
        return precision
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.get_device_capability(device) >= (8, 0) else "float32"
    capabilities = torch.cpu.get_capabilities()
    native = capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
    return "bfloat16" if native else "float32"


def autocast(precision: Precision) -> AbstractContextManager[Any]:
    """Return an autocast context for `precision` on the training device.

    Wrap only the forward pass: across an optimizer step, autocast reuses stale weight casts.
    """
    device = get_training_device()
    enabled = resolve_precision(precision, device) == "bfloat16"
    if not (enabled or torch.is_autocast_enabled(device.type)):
        return nullcontext()
    return torch.autocast(device.type, dtype=torch.bfloat16, enabled=enabled)


@contextmanager
def use_torch_seed(seed: int) -> Iterator[None]:
    """Seed torch with `seed` inside the context, and restore the RNG state on exit."""
    cuda_devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(devices=cuda_devices):
        # torch.manual_seed also formats a stack trace for each uninitialized GPU backend.
        generators = torch if torch.accelerator.is_available() else torch.default_generator
        generators.manual_seed(seed)
        yield
