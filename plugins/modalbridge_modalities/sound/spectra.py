"""DFT and mel filterbank matrices."""

import math

import torch
from torch import Tensor


def build_fourier_matrix(samples: int, bins: int) -> Tensor:
    """Build a Hann-windowed DFT matrix, [samples, 2 * bins]: real parts, then imaginary.

    A sine of amplitude 1 has magnitude 1. For few bins, a matmul is faster than an FFT, whose speed
    also depends on the window length.
    """
    window = torch.hann_window(samples, dtype=torch.float64)
    angles = torch.outer(torch.arange(samples), torch.arange(bins)).double()
    angles *= -2 * math.pi / samples
    return torch.cat([angles.cos(), angles.sin()], dim=1) * (2 / window.sum() * window[:, None])


def build_mel_filterbank(bins: int, max_frequency: float, bands: int) -> Tensor:
    """Build triangular mel filters, [bins, bands], from 0 to `max_frequency` hertz.

    The filters are evenly spaced in ln(1 + f / 700) and at least one bin wide. Each column sums to
    1, so a band is a weighted mean of its bins' power.
    """
    edges = 700 * torch.linspace(0, math.log1p(max_frequency / 700), bands + 2).expm1()
    edges *= (bins - 1) / max_frequency
    offsets = torch.arange(bins)[:, None] - edges[1:-1]
    widths = edges.diff().clamp(min=1)
    triangles = (1 - offsets.abs() / torch.where(offsets < 0, widths[:-1], widths[1:])).clamp(min=0)
    return triangles / triangles.sum(dim=0)
