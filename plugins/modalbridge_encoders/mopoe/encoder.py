"""The MoPoE-VAE of Sutter, Daunhawer and Vogt (ICLR 2021, arXiv:2105.02470)."""

import torch
from torch import Tensor

import modalbridge as mb

from ..gaussian import Gaussian, multiply_experts
from ..subsets import build_subset_masks, multiply_subsets
from ..variational import Variational


class MoPoE(Variational):
    """Mixture-of-products-of-experts VAE.

    L = mean_{S in subsets of P} [sum_{n in P} rec_n(z_S) + beta KL(q_S || p)]

    q_S is the product of the experts in S, and includes the prior only if S contains every
    modality. Each KL is exact; the reconstruction is estimated from one random subset per sample.
    """

    def compute_terms(self, batch: mb.Batch) -> dict[str, Tensor]:
        """Compute the prior and reconstruction terms of `batch`."""
        experts = self.compute_experts(batch)
        members, valid = build_subset_masks(batch.mask)
        q = multiply_subsets(experts, members, members.sum(dim=1) == len(self.modalities.names))
        terms = {"prior": (self.compute_kl_loss(q) * valid).sum(dim=0) / valid.sum(dim=0)}
        indices = (torch.rand(valid.shape, device=valid.device) + 2 * valid).argmax(dim=0)
        z = self._fuse_experts(experts, members[indices].movedim(-1, 0)).sample()
        for n in batch.names:
            terms[f"reconstruction/{n}"] = self.compute_nll(n, z, batch.present[n], batch)
        return terms

    def latent(self, batch: mb.Batch) -> Tensor:
        """Return the mean of the product of the experts present in `batch`."""
        return self._fuse_experts(self.compute_experts(batch), batch.mask).mean

    def _fuse_experts(self, experts: Gaussian, mask: Tensor) -> Gaussian:
        return multiply_experts(experts, mask, mask.sum(dim=0) == len(self.modalities.names))
