"""VICReg (Bardes, Ponce and LeCun, 2022), with sensors in place of augmented views."""

from collections.abc import Mapping
from itertools import combinations

import torch
from torch import Tensor, nn

import modalbridge as mb

from . import VICRegConfig


def compute_regularizers(z: Tensor) -> tuple[Tensor, Tensor]:
    """Return the variance and covariance losses of `z`, [batch, d], with covariance matrix C.

    They are mean_i relu(1 - sqrt(C_ii)) and sum_{i!=j} C_ij^2 / d.
    """
    covariance = torch.atleast_2d(z.T.cov()).float()
    variances = covariance.diagonal()
    variance_loss = (1 - (variances + 1e-4).sqrt()).relu().mean()
    return variance_loss, (covariance - variances.diag()).square().sum() / len(variances)


class VICReg(mb.MultimodalEncoder):
    """One network per modality. The shared latent is the mean of their outputs."""

    config: VICRegConfig

    def __init__(self, config: VICRegConfig, modalities: Mapping[str, mb.Modality]) -> None:
        super().__init__(config, modalities)
        networks = {}
        for name, modality in self.modalities.items():
            trunk, width = modality.trunk()
            networks[name] = nn.Sequential(trunk, nn.Linear(width, config.latent_dim))
        self.networks = mb.Named(networks)

    def encode_modalities(self, batch: mb.Batch) -> dict[str, Tensor]:
        """Return each modality's latent, [batch, time, latent_dim], with zeros where absent."""
        return {name: self.through(self.networks[name], name, batch) for name in batch.names}

    def latent(self, batch: mb.Batch) -> Tensor:
        """Average the latents of the modalities present in `batch`."""
        total = torch.stack(list(self.encode_modalities(batch).values())).sum(dim=0)
        return total / batch.mask.sum(dim=0)[..., None]

    def losses(self, batch: mb.Batch) -> dict[str, Tensor]:
        """Return the weighted VICReg losses, omitting those with too few samples in `batch`."""
        config, z, losses = self.config, self.encode_modalities(batch), {}
        for name in batch.names:
            if len(samples := z[name][batch.present[name]]) > 1:
                variance_loss, covariance_loss = compute_regularizers(samples)
                losses[f"variance/{name}"] = config.variance * variance_loss
                losses[f"covariance/{name}"] = config.covariance * covariance_loss
        for a, b in combinations(batch.names, 2):
            if (both := batch.has_all([a, b])).any():
                distance = (z[a] - z[b])[both].square().mean()
                losses[f"invariance/{a}/{b}"] = config.invariance * distance
        return losses
