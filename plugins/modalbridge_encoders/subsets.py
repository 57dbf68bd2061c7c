"""The non-empty subsets of the modalities: their names, masks and products of experts."""

from collections.abc import Sequence
from itertools import combinations

import torch
from torch import Tensor

from .gaussian import Gaussian


def list_subsets(names: Sequence[str]) -> list[tuple[str, ...]]:
    """List the non-empty subsets of `names` by increasing size, each in the order of `names`."""
    return [subset for size in range(len(names)) for subset in combinations(names, size + 1)]


def build_subset_masks(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Build masks of all non-empty subsets from the presence `mask`, [N, batch, time].

    Returns:
        The members of each subset, [subsets, N], and whether all of them are present in each
            sample, [subsets, batch, time].
    """
    bits = 2 ** torch.arange(len(mask), device=mask.device)
    codes = torch.arange(1, 2 ** len(mask), device=mask.device)[:, None]
    present_bits = (mask * bits[:, None, None]).sum(dim=0)
    return (codes & bits) > 0, (codes[..., None] & ~present_bits) == 0


def multiply_subsets(experts: Gaussian, members: Tensor, prior: Tensor | float = 0) -> Gaussian:
    """Compute `multiply_experts` for many subsets with two matmuls.

    Args:
        experts: [N, batch, time, latent].
        members: Mask [subsets, N] of the experts in each subset.
        prior: As in `multiply_experts`; a scalar, or [subsets].
    """
    precisions, weights = (-experts.log_variance).exp(), members.float()
    with torch.autocast(weights.device.type, enabled=False):
        total = torch.tensordot(weights, precisions, dims=1)
        weighted = torch.tensordot(weights, precisions * experts.mean, dims=1)
    total = total + (prior[:, None, None, None] if isinstance(prior, Tensor) else prior)
    return Gaussian(weighted / total, -total.log())
