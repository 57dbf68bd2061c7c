"""Tests that need a non-CPU device. `tests/nn/test_device.py` runs them in a separate process."""

from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_map_only

from tests.support.fake_device import use_fake_device

SAMPLING_FUNCTIONS = (
    "rand randn randint randperm rand_like randn_like normal multinomial _sample_dirichlet"
)


@pytest.fixture
def device():
    """A CUDA device with TF32 disabled if one is available, otherwise the fake device."""
    if torch.cuda.is_available():
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            yield torch.device("cuda", 0)
    else:
        with use_fake_device() as device:
            yield device


@pytest.fixture(autouse=True)
def cpu_rng():
    """Draw all random samples from the CPU generator, so results are comparable across devices."""

    def sample_on_cpu(function, *args, **options):
        if "generator" in options:
            return function(*args, **options)
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        device = options.pop("device", None) or (tensors[0].device if tensors else "cpu")
        return function(*tree_map_only(torch.Tensor, torch.Tensor.cpu, args), **options).to(device)

    def normal_(tensor, *args, **options):
        return tensor.copy_(original_normal(tensor.cpu(), *args, **options))

    original_normal = torch.Tensor.normal_
    with pytest.MonkeyPatch.context() as patches:
        for name in SAMPLING_FUNCTIONS.split():
            patches.setattr(torch, name, partial(sample_on_cpu, getattr(torch, name)))
        patches.setattr(torch.Tensor, "normal_", normal_)
        yield patches


@pytest.fixture
def device_rng(cpu_rng):
    cpu_rng.undo()
