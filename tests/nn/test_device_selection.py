"""Tests of choosing a GPU, with torch's CUDA queries mocked."""

from contextlib import nullcontext

import pytest
import torch

import modalbridge as mb
from modalbridge.nn.devices import resolve_device, use_training_device


def mock_gpu(monkeypatch, capability, architectures):
    values = {"is_available": True, "device_count": 1, "current_device": 0, "device": nullcontext()}
    values |= {"get_device_capability": capability, "get_arch_list": architectures.split()}
    for name, value in values.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)


@pytest.mark.parametrize(
    ("capability", "architectures", "expected"),
    [
        ((8, 9), "sm_75 sm_86 sm_90", "cuda"),
        ((6, 1), "sm_75 sm_86 compute_120", "cpu"),
        ((12, 0), "sm_86 sm_90a", "cpu"),
        ((12, 0), "sm_90 compute_90", "cuda"),
        ((9, 4), "gfx90a gfx942", "cuda"),
    ],
)
def test_auto_selects_only_a_gpu_with_kernels(capability, architectures, expected, monkeypatch):
    mock_gpu(monkeypatch, capability, architectures)
    assert resolve_device("auto").type == expected


def test_explicit_gpu_without_kernels_is_an_error(monkeypatch):
    mock_gpu(monkeypatch, (6, 1), "sm_75")
    with pytest.raises(mb.SettingError, match=r"capability 6\.1, .* only for sm_75"):
        resolve_device("cuda")


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_tf32_is_disabled_only_during_training(precision, monkeypatch, request):
    request.addfinalizer(lambda: setattr(torch.backends.cudnn, "allow_tf32", True))
    torch.backends.cudnn.conv.fp32_precision = precision
    mock_gpu(monkeypatch, (9, 0), "sm_90")
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    monkeypatch.setattr(torch, "use_deterministic_algorithms", lambda *_, **__: None)
    with use_training_device("cuda"):
        assert torch.backends.cudnn.conv.fp32_precision != "tf32"
        assert torch.backends.cudnn.rnn.fp32_precision != "tf32"
    assert torch.backends.cudnn.conv.fp32_precision == precision
    assert torch.backends.cudnn.rnn.fp32_precision == "tf32"
