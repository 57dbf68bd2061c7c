"""The MVAE of Wu and Goodman (NeurIPS 2018, arXiv:1802.05335)."""

import torch
from torch import Tensor

import modalbridge as mb

from ..gaussian import Gaussian, multiply_experts
from ..variational import Variational
from . import MVAEConfig


class MVAE(Variational):
    """Product-of-experts VAE.

    L = V(q_P, P) + sum_{m in P} V(q_{m}, {m}) + sum_i V(q_{S_i}, S_i)

    q_S is the product of the prior and the experts in S. If only one modality is present, its term
    is counted once.
    """

    config: MVAEConfig

    def compute_terms(self, batch: mb.Batch) -> dict[str, Tensor]:
        """Compute the joint, unimodal and random-subset terms of `batch`."""
        q, mask = self.compute_posteriors(batch), batch.mask
        experts = Gaussian.stack(q.values())
        sampled = [sample_subset(mask) for _ in range(self.config.random_subsets)]
        members = torch.stack([mask & (mask.sum(dim=0) > 1), *sampled])  # [sets, N, batch, time]
        joint = Gaussian.stack(multiply_experts(experts, subset, prior=1) for subset in members)
        z = joint.sample()
        terms = {"prior/together": (self.compute_kl_loss(joint) * members.any(dim=1)).sum(dim=0)}
        for index, m in enumerate(batch.names):
            present = batch.present[m][None]
            unimodal = multiply_experts(Gaussian.stack([q[m]]), present, prior=1)
            samples = torch.cat([unimodal.sample()[None], z])
            errors = self.compute_nll(m, samples, torch.cat([present, members[:, index]]), batch)
            terms[f"reconstruction/{m}"] = errors.sum(dim=0)
            terms[f"prior/{m}"] = self.compute_kl_loss(unimodal) * batch.present[m]
        return terms

    def latent(self, batch: mb.Batch) -> Tensor:
        """Return the mean of the product of the prior and the experts present in `batch`."""
        return multiply_experts(self.compute_experts(batch), batch.mask, prior=1).mean


def sample_subset(mask: Tensor) -> Tensor:
    """Sample a subset of 2 to n - 1 of the n modalities present in `mask`, [N, ...].

    Returns a mask of the same shape, which is all false where n < 3.
    """
    count = mask.sum(dim=0)
    size = 2 + (torch.rand(count.shape, device=mask.device) * (count - 2)).long()
    rank = (torch.rand(mask.shape, device=mask.device) + ~mask).argsort(dim=0).argsort(dim=0)
    return (rank < size) & (count > 2)
