"""Pure functions for the predictive memories' losses."""

import torch
import torch.nn.functional as F
from torch import Tensor

NORM_PENALTY_WEIGHT = 0.02


def find_valid_pairs(starts: Tensor, times: Tensor, horizons: Tensor) -> Tensor:
    """Return whether step t + k is inside the sequence and in the same episode as step t.

    `starts`, [batch, time], marks episode starts. `times` lists t and `horizons` lists k. The
    result is [batch, times, horizons].
    """
    episode, targets = starts.cumsum(dim=1), times[:, None] + horizons
    last = starts.shape[1] - 1
    return (targets <= last) & (episode[:, targets.clamp(max=last)] == episode[:, times, None])


def reduce_mean(values: Tensor) -> Tensor:
    """Return the mean of `values`, or 0 if it is empty."""
    return values.sum() / max(values.numel(), 1)


def l2_normalize(v: Tensor) -> Tensor:
    """Compute n(v) = v / (||v|| + 1e-8) along the last axis."""
    scaled: Tensor = v / (v.norm(dim=-1, keepdim=True) + 1e-8)
    return scaled


def compute_norm_penalty(v: Tensor) -> Tensor:
    """Compute R(v) = 0.02 (||v|| - 1)^2 along the last axis."""
    penalty: Tensor = NORM_PENALTY_WEIGHT * (v.norm(dim=-1) - 1).square()
    return penalty


def compute_squared_error(prediction: Tensor, target: Tensor) -> Tensor:
    """Compute ||prediction - sg(target)||^2 along the last axis."""
    return (prediction - target.detach()).square().sum(dim=-1)


def compute_direction_error(prediction: Tensor, target: Tensor) -> Tensor:
    """Compute ||n(prediction) - sg(n(target))||^2 + R(prediction) along the last axis."""
    error = compute_squared_error(l2_normalize(prediction), l2_normalize(target))
    return error + compute_norm_penalty(prediction)


def sample_negatives(positives: Tensor, count: int, size: int) -> Tensor:
    """Sample `count` indices uniformly from range(size) for each of `positives`, excluding it."""
    offsets = torch.randint(1, max(size, 2), (len(positives), count), device=positives.device)
    return (positives[:, None] + offsets) % size


def compute_nce_loss(positive: Tensor, negatives: Tensor) -> Tensor:
    """Compute softplus(-positive) + mean softplus(negatives), the binary NCE loss.

    `positive` and `negatives` are logits, [pairs] and [pairs, negatives]. Returns [pairs].
    """
    return F.softplus(-positive) + F.softplus(negatives).mean(dim=-1)
