"""The M²VAE of Korthals (2019, arXiv:1903.07303)."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

import modalbridge as mb

from ..gaussian import Gaussian, compute_kl
from ..subsets import list_subsets
from ..variational import Variational, build_joint_head
from . import M2VAEConfig


def compute_subset_weight(size: int, count: int) -> float:
    """Return the loss weight of a subset of `size` modalities when `count` are present.

    This is the closed form of the recursion M(S) = (J(S) + sum_{m in S} M(S - m)) / |S|.
    """
    return 1 / (size * math.comb(count, size))


class M2VAE(Variational):
    """M²VAE, with a separate head q_S per subset S on top of the shared trunks.

    L = sum_S w(|S|) J(S),  J(S) = V(q_S, S) + alpha sum_{m in S, |S| > 1} KL(q_S || q_{S - m})
    """

    config: M2VAEConfig

    def __init__(self, config: M2VAEConfig, modalities: Mapping[str, mb.Modality]) -> None:
        super().__init__(config, modalities)
        joint_subsets = [s for s in list_subsets(self.modalities.names) if len(s) > 1]
        self._head_index = {subset: index for index, subset in enumerate(joint_subsets)}
        self.joint_heads = nn.ModuleList(
            build_joint_head(sum(self.widths[m] for m in s), config.joint_hidden, config.latent_dim)
            for s in joint_subsets
        )

    def compute_terms(self, batch: mb.Batch) -> dict[str, Tensor]:
        """Compute the prior, reconstruction and leave-one-out KL terms of `batch`."""
        q = self.compute_subset_posteriors(batch)
        weight = {subset: self._compute_weight(subset, batch) for subset in q}
        z = {subset: posterior.sample() for subset, posterior in q.items()}
        terms = {"prior": torch.stack([weight[s] * self.compute_kl_loss(q[s]) for s in q]).sum(0)}
        for m in batch.names:
            containing = [subset for subset in q if m in subset]
            weights = torch.stack([weight[subset] for subset in containing])
            samples = torch.stack([z[subset] for subset in containing])
            errors = self.compute_nll(m, samples, weights > 0, batch)
            terms[f"reconstruction/{m}"] = (weights * errors).sum(dim=0)
            divergences = [
                weight[subset] * compute_kl(q[subset], q[tuple(n for n in subset if n != m)])
                for subset in containing
                if len(subset) > 1
            ]
            if divergences:
                terms[f"without/{m}"] = self.config.alpha * torch.stack(divergences).sum(dim=0)
        return terms

    def latent(self, batch: mb.Batch) -> Tensor:
        """Return the posterior mean of the largest subset present in each sample of `batch`."""
        q = self.compute_subset_posteriors(batch)
        latent = q[batch.names[0],].mean
        for subset, posterior in q.items():  # Later, larger subsets overwrite smaller ones.
            latent = mb.where_present(batch.has_all(subset), posterior.mean, latent)
        return latent

    def compute_subset_posteriors(self, batch: mb.Batch) -> dict[tuple[str, ...], Gaussian]:
        """Compute the posterior of every non-empty subset of the modalities in `batch`."""
        features = {m: self.through(self.trunks[m], m, batch) for m in batch.names}
        posteriors = {}
        for subset in list_subsets(batch.names):
            index = self._head_index.get(subset)
            head = self.heads[subset[0]] if index is None else self.joint_heads[index]
            inputs = torch.cat([features[m] for m in subset], dim=-1)
            posteriors[subset] = Gaussian.from_output(head(inputs))
        return posteriors

    def _compute_weight(self, subset: tuple[str, ...], batch: mb.Batch) -> Tensor:
        """Compute the loss weight of `subset`, [batch, time]; 0 where a member is absent."""
        available = batch.has_all(subset).float()
        if self.config.subset_weights == "equal":
            return available
        size, counts = len(subset), batch.mask.sum(dim=0)
        valid_counts = range(size, len(batch.names) + 1)
        return available * sum((counts == n) * compute_subset_weight(size, n) for n in valid_counts)
