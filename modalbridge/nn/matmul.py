"""Selection of the CPU backend for matrix multiplication."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache

import torch
from torch import nn

from .devices import CPU

LARGE_LAYER_SIZE = 256 * 256


@contextmanager
def select_matmul_backend(*, large: bool) -> Iterator[None]:
    """Use oneDNN for float32 CPU matmuls inside the context, if they are `large` and it is faster.

    On AMD AVX-512 cores, oneDNN is twice as fast as MKL on large matrices but has more overhead.
    """
    with _use_onednn() if large and _is_onednn_preferred() else nullcontext():
        yield


@contextmanager
def _use_onednn() -> Iterator[None]:
    """Enable oneDNN matmuls. The flag also permits bfloat16, which oneDNN uses only on AMX."""
    settings = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    previous, settings.fp32_precision = settings.fp32_precision, "bf16"
    try:
        yield
    finally:
        settings.fp32_precision = previous


def has_large_layers(*networks: nn.Module | None) -> bool:
    """Return whether any parameter of `networks` has at least `LARGE_LAYER_SIZE` elements."""
    sizes = (p.numel() for network in networks if network is not None for p in network.parameters())
    return any(size >= LARGE_LAYER_SIZE for size in sizes)


@cache
def _is_onednn_preferred() -> bool:
    cpu = torch.cpu.get_capabilities()
    if not (str(cpu.get("cpu_name")).startswith("AMD") and cpu.get("avx512_bf16")):
        return False
    # Check that oneDNN computes in float32: bfloat16 would round these values to 1.
    probe = torch.full((256, 256), 1 + 2**-12, device=CPU)
    with _use_onednn(), torch.autocast("cpu", enabled=False):
        return torch.equal(probe @ torch.eye(256, device=CPU), probe)
