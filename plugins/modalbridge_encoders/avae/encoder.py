"""The associative VAE of Yin, Melo, Billard and Paiva (AAAI 2017), for N modalities."""

from itertools import combinations

from torch import Tensor

import modalbridge as mb

from ..gaussian import compute_symmetric_kl, multiply_experts
from ..variational import Variational
from . import AVAEConfig


class AVAE(Variational):
    """Associative VAE.

    L = sum_m V(q_m, {m}) + alpha sum_{m<n} SKL(q_m, q_n)
    """

    config: AVAEConfig

    def compute_terms(self, batch: mb.Batch) -> dict[str, Tensor]:
        """Compute the reconstruction, prior and pairwise association terms of `batch`."""
        present, q = batch.present, self.compute_posteriors(batch)
        terms = {}
        for m in batch.names:
            terms[f"reconstruction/{m}"] = self.compute_nll(m, q[m].sample(), present[m], batch)
            terms[f"prior/{m}"] = self.compute_kl_loss(q[m]) * present[m]
        for m, n in combinations(batch.names, 2):
            both = present[m] & present[n]
            divergence = compute_symmetric_kl(q[m], q[n])
            terms[f"association/{m}/{n}"] = self.config.alpha * divergence * both
        return terms

    def latent(self, batch: mb.Batch) -> Tensor:
        """Return the mean of the product of the posteriors present in `batch`."""
        return multiply_experts(self.compute_experts(batch), batch.mask).mean
