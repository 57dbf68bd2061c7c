"""Selection of the training device."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, Protocol

import torch

from ..utils.errors import SettingError

logger = logging.getLogger(__name__)

CPU = torch.device("cpu")

_training_device = ContextVar("training_device", default=CPU)


class _SupportsTo(Protocol):
    def to(self, device: torch.device, /) -> object: ...


def get_default_device() -> torch.device:
    """Return the current CUDA device, or the CPU if torch cannot use one."""
    if not torch.cuda.is_available():
        return CPU
    device = torch.device("cuda", torch.cuda.current_device())
    if problem := _find_kernel_problem(device):
        _warn_once(f"Training on the CPU, because {problem}")
        return CPU
    return device


def resolve_device(name: str) -> torch.device:
    """Convert `name` ("auto", "cpu", "cuda" or "cuda:N") to a torch device.

    Raises:
        SettingError: If the device is not available, or torch has no kernels for it.
    """
    if name in ("auto", "cpu"):
        return get_default_device() if name == "auto" else CPU
    available = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if not (available and name in ("cuda", *available)):
        options = ", ".join(["auto", "cpu", *available])
        raise SettingError("device", f"{name!r} is not available to torch. Choose from: {options}.")
    device = torch.device(f"cuda:{torch.cuda.current_device()}" if name == "cuda" else name)
    if problem := _find_kernel_problem(device):
        raise SettingError("device", problem)
    return device


def _find_kernel_problem(device: torch.device) -> str | None:
    """Return why this torch build cannot run on the GPU `device`, or None if it can."""
    architectures = torch.cuda.get_arch_list()
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(architectures))  # Empty on ROCm.
    capability = torch.cuda.get_device_capability(device)
    # A binary runs on later minor versions, and PTX is compiled for any later version.
    if not targets or any(
        (int(major), int(minor)) <= capability
        and (kind == "compute" or int(major) == capability[0])
        for kind, major, minor in targets
    ):
        return None
    return (
        f"{device} has compute capability {capability[0]}.{capability[1]}, but this torch build "
        f"has kernels only for {', '.join(architectures)}. Install another build from pytorch.org."
    )


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)


def get_training_device() -> torch.device:
    """Return the device set by the enclosing `use_training_device`, or the CPU outside one."""
    return _training_device.get()


@contextmanager
def use_training_device(name: str, *networks: _SupportsTo | None) -> Iterator[torch.device]:
    """Set the training device to `name` and move `networks` to it inside the context.

    On exit the networks return to the CPU, so saved files never depend on the device.
    """
    device = resolve_device(name)
    with ExitStack() as stack:
        stack.callback(_training_device.reset, _training_device.set(device))
        if device.type == "cuda":
            stack.enter_context(_use_deterministic_cuda(device))
        for network in networks:
            if network is not None:
                stack.callback(network.to, CPU)
                network.to(device)
        yield device


@contextmanager
def _disable_cudnn_tf32() -> Iterator[None]:
    """Stop cuDNN from computing float32 in TF32, its default, which has a 10-bit mantissa."""
    cudnn: Any = torch.backends.cudnn  # Its annotations lack the per-operator settings.
    precisions = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    # `flags` reads `allow_tf32`, which raises if the host program has set a per-operator precision.
    cudnn.allow_tf32 = False
    try:
        with cudnn.flags(enabled=cudnn.enabled, deterministic=True, allow_tf32=False):
            yield
    finally:
        cudnn.allow_tf32 = "tf32" in precisions
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = precisions


@contextmanager
def _use_deterministic_cuda(device: torch.device) -> Iterator[None]:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    was_enabled = torch.are_deterministic_algorithms_enabled()
    if not was_enabled:
        torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with torch.cuda.device(device), _disable_cudnn_tf32():
            yield
    finally:
        if not was_enabled:
            torch.use_deterministic_algorithms(False)
