"""Pairwise InfoNCE, for N modalities."""

from collections.abc import Mapping
from itertools import combinations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import modalbridge as mb

from ..contrast import compute_info_nce
from . import ContrastiveConfig


class Contrastive(mb.MultimodalEncoder):
    """Pairwise contrastive encoder.

    L = sum_{m<n} InfoNCE(z_m, z_n), each over the samples in which both m and n are present.
    """

    config: ContrastiveConfig
    steady = True

    def __init__(self, config: ContrastiveConfig, modalities: Mapping[str, mb.Modality]) -> None:
        super().__init__(config, modalities)
        networks = {}
        for name, modality in self.modalities.items():
            trunk, width = modality.trunk()
            networks[name] = nn.Sequential(trunk, nn.Linear(width, config.latent_dim))
        self.networks = mb.Named(networks)

    def losses(self, batch: mb.Batch) -> dict[str, Tensor]:
        """Compute the InfoNCE loss of each pair of modalities in `batch`."""
        z, temperature, terms = self.encode_modalities(batch), self.config.temperature, {}
        for m, n in combinations(batch.names, 2):
            both = batch.has_all([m, n]).nonzero(as_tuple=True)
            terms[f"contrast/{m}/{n}"] = compute_info_nce(z[m][both], z[n][both], temperature)
        return terms

    def latent(self, batch: mb.Batch) -> Tensor:
        """Return the L2-normalized mean of the latents present in `batch`."""
        latents = torch.stack(list(self.encode_modalities(batch).values()))
        return F.normalize(latents.sum(dim=0), dim=-1)

    def encode_modalities(self, batch: mb.Batch) -> dict[str, Tensor]:
        """Encode each modality of `batch` to an L2-normalized latent, or 0 where it is absent."""
        outputs = {m: self.through(self.networks[m], m, batch) for m in batch.names}
        return {m: F.normalize(output, dim=-1) for m, output in outputs.items()}
