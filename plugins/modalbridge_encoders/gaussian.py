"""Diagonal Gaussians for the VAE encoders. The last axis is always the latent dimension."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

# KL divergences and expert products divide by the variance, so bound it to avoid overflow.
LOG_VARIANCE_LIMIT = 10.0
INITIAL_LOG_VARIANCE = -3.0


class Gaussian(NamedTuple):
    """A diagonal Gaussian. `mean` and `log_variance` are [..., latent]."""

    mean: Tensor
    log_variance: Tensor

    @classmethod
    def from_output(cls, output: Tensor) -> Gaussian:
        """Split a network's `output`, [..., 2 * latent], into mean and clamped log-variance."""
        mean, log_variance = output.float().chunk(2, dim=-1)
        return cls(mean, log_variance.clamp(-LOG_VARIANCE_LIMIT, LOG_VARIANCE_LIMIT))

    @classmethod
    def stack(cls, gaussians: Iterable[Gaussian]) -> Gaussian:
        """Stack `gaussians` along a new first axis."""
        return cls(*map(torch.stack, zip(*gaussians, strict=True)))

    def sample(self) -> Tensor:
        """Draw one reparameterized sample with the shape of `mean`."""
        return self.mean + (self.log_variance / 2).exp() * torch.randn_like(self.mean)


def build_gaussian_head(width: int, latent_dim: int) -> nn.Linear:
    """Build a linear layer from `width` features to a mean and log-variance of `latent_dim`.

    The initial variance is small, so that early samples pass the mean's signal to the decoder.
    """
    head = nn.Linear(width, 2 * latent_dim)
    with torch.no_grad():
        head.weight[latent_dim:] *= 0.1
        head.bias[latent_dim:] = INITIAL_LOG_VARIANCE
    return head


def make_prior_like(q: Gaussian) -> Gaussian:
    """Return N(0, I) as broadcastable scalars with the dtype and device of `q`."""
    zero = q.mean.new_zeros(())
    return Gaussian(zero, zero)


def compute_kl(q: Gaussian, p: Gaussian) -> Tensor:
    """Compute KL(q || p) in nats, summed over the latent axis.

    KL = 1/2 sum(ln(v_p / v_q) + (v_q + (mu_q - mu_p)^2) / v_p - 1)
    """
    ratio = (q.log_variance.exp() + (q.mean - p.mean).square()) / p.log_variance.exp()
    return (p.log_variance - q.log_variance + ratio - 1).sum(dim=-1) / 2


def compute_prior_kl(q: Gaussian) -> Tensor:
    """Compute KL(q || N(0, I)) in nats."""
    return compute_kl(q, make_prior_like(q))


def compute_symmetric_kl(a: Gaussian, b: Gaussian) -> Tensor:
    """Compute KL(a || b) + KL(b || a) in nats, without a factor of 1/2."""
    return compute_kl(a, b) + compute_kl(b, a)


def compute_log_density(q: Gaussian, z: Tensor) -> Tensor:
    """Compute ln q(z) = -1/2 sum(ln(2 pi v) + (z - mu)^2 / v) over the latent axis."""
    squared = (z - q.mean).square() / q.log_variance.exp()
    return -(math.log(2 * math.pi) + q.log_variance + squared).sum(dim=-1) / 2


def multiply_experts(experts: Gaussian, members: Tensor, prior: Tensor | float = 0) -> Gaussian:
    """Compute the product of Gaussian experts.

    T = prior + sum_m 1 / v_m,  v = 1 / T,  mu = v sum_m mu_m / v_m

    Args:
        experts: [N, ..., latent].
        members: Mask [N, ...] of the experts to include for each sample.
        prior: 1 to include N(0, I) as an additional expert, otherwise 0.
    """
    precisions = (-experts.log_variance).exp() * members[..., None]
    total = precisions.sum(dim=0) + (prior[..., None] if isinstance(prior, Tensor) else prior)
    return Gaussian((precisions / total * experts.mean).sum(dim=0), -total.log())
