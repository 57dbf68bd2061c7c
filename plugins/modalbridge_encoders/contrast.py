"""Contrastive losses between two views `a` and `b`, each [batch, latent] and aligned by index.

Each loss is a mean over the batch, in nats, and is 0 for fewer than two samples.
"""

import math

import torch
from torch import Tensor


def compute_info_nce(a: Tensor, b: Tensor, temperature: float) -> Tensor:
    """Compute the symmetric InfoNCE loss of `a` and `b` (van den Oord et al., 2018).

    s = a b^T / temperature
    loss[i] = (logsumexp(s[i, :]) + logsumexp(s[:, i])) / 2 - s[i, i]
    """
    s = _compute_similarity(a, b, temperature)
    return _reduce_mean((s.logsumexp(dim=1) + s.logsumexp(dim=0)) / 2 - s.diagonal())


def compute_nt_xent(a: Tensor, b: Tensor, temperature: float) -> Tensor:
    """Compute the NT-Xent loss of `a` and `b`, with negatives from both views.

    With u = cat(a, b), s = u u^T / temperature, and i' the other view of sample i:
    loss[i] = logsumexp_{k != i}(s[i, k]) - s[i, i']
    """
    u = torch.cat([a, b])
    s = _compute_similarity(u, u, temperature)
    diagonal = torch.eye(len(u), dtype=torch.bool, device=u.device)
    positives = s.diagonal(len(a)).repeat(2)
    return _reduce_mean(s.masked_fill(diagonal, -math.inf).logsumexp(dim=1) - positives)


def _compute_similarity(a: Tensor, b: Tensor, temperature: float) -> Tensor:
    """Compute a b^T / temperature in float32, since `temperature` amplifies rounding error."""
    with torch.autocast(a.device.type, enabled=False):
        return a @ b.T / temperature


def _reduce_mean(losses: Tensor) -> Tensor:
    return losses.sum() / max(len(losses), 1)
