"""The MMVAE of Shi, Siddharth, Paige and Torr (NeurIPS 2019, arXiv:1911.03393)."""

import math

import torch
from torch import Tensor

import modalbridge as mb

from ..gaussian import Gaussian, compute_log_density, make_prior_like
from ..variational import Variational
from . import MMVAEConfig


class MMVAE(Variational):
    """Mixture-of-experts VAE, with K samples z_mk of each posterior q_m.

    L = -mean_m ln mean_k exp(w_mk)
    w_mk = -sum_n rec_n(z_mk) + beta (ln p(z_mk) - ln q_mix(z_mk)),  q_mix = mean_m q_m

    This is the authors' looser bound, with Gaussian posteriors and standard reparameterized
    gradients.
    """

    config: MMVAEConfig

    def compute_terms(self, batch: mb.Batch) -> dict[str, Tensor]:
        """Compute the negative importance-weighted bound of `batch`."""
        experts, mask, samples = self.compute_experts(batch), batch.mask, self.config.samples
        z = torch.stack([experts.sample() for _ in range(samples)])  # [K, N, batch, time, latent]
        log_prior = compute_log_density(make_prior_like(experts), z)
        log_ratio = log_prior - compute_mixture_log_density(experts, mask, z)
        errors = sum(self.compute_nll(n, z, mask, batch) for n in batch.names)
        log_weights = self.kl_scale * self.config.beta * log_ratio - errors
        bounds = log_weights.logsumexp(dim=0) - math.log(samples)
        return {"bound": -(bounds * mask).sum(dim=0) / mask.sum(dim=0)}

    def latent(self, batch: mb.Batch) -> Tensor:
        """Return the average of the posterior means present in `batch`."""
        means, mask = self.compute_experts(batch).mean, batch.mask[..., None]
        return (means * mask).sum(dim=0) / mask.sum(dim=0)


def compute_mixture_log_density(experts: Gaussian, mask: Tensor, z: Tensor) -> Tensor:
    """Compute ln q_mix(z), the log density of the uniform mixture of the present experts.

    `experts` is [N, batch, time, latent], the presence `mask` is [N, batch, time], and `z` is [...,
    batch, time, latent].
    """
    densities = compute_log_density(experts, z.unsqueeze(-4)).masked_fill(~mask, -math.inf)
    return densities.logsumexp(dim=-3) - mask.sum(dim=0).log()
