"""VICReg (Bardes, Ponce and LeCun, 2022), with sensors in place of augmented views."""

from collections.abc import Mapping
from itertools import combinations

import torch
from torch import Tensor, nn

import modalbridge as mb

from . import VICRegConfig


def spread_terms(z: Tensor) -> tuple[Tensor, Tensor]:
    """For z [rows, d] with covariance C: mean_i relu(1 - sqrt(C_ii)), sum_{i!=j} C_ij^2 / d."""
    covariance = torch.atleast_2d(z.T.cov()).float()
    variances = covariance.diagonal()
    shortfall = (1 - (variances + 1e-4).sqrt()).relu().mean()
    return shortfall, (covariance - variances.diag()).square().sum() / len(variances)


class VICReg(mb.MultimodalEncoder):
    config: VICRegConfig

    def __init__(self, config: VICRegConfig, modalities: Mapping[str, mb.Modality]) -> None:
        super().__init__(config, modalities)
        networks = {}
        for name, modality in self.modalities.items():
            trunk, width = modality.trunk()
            networks[name] = nn.Sequential(trunk, nn.Linear(width, config.latent_dim))
        self.networks = mb.Named(networks)

    def singles(self, batch: mb.Batch) -> dict[str, Tensor]:
        return {name: self.through(self.networks[name], name, batch) for name in batch.names}

    def latent(self, batch: mb.Batch) -> Tensor:
        total = torch.stack(list(self.singles(batch).values())).sum(dim=0)
        return total / batch.mask.sum(dim=0)[..., None]

    def losses(self, batch: mb.Batch) -> dict[str, Tensor]:
        config, z, terms = self.config, self.singles(batch), {}
        for name in batch.names:
            if len(rows := z[name][batch.present[name]]) > 1:
                shortfall, redundancy = spread_terms(rows)
                terms[f"variance/{name}"] = config.variance * shortfall
                terms[f"covariance/{name}"] = config.covariance * redundancy
        for a, b in combinations(batch.names, 2):
            if (both := batch.has_all([a, b])).any():
                gap = (z[a] - z[b])[both].square().mean()
                terms[f"invariance/{a}/{b}"] = config.invariance * gap
        return terms
