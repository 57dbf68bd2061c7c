# mine.py
import torch
from pydantic import Field
from torch import nn

import modalbridge as mb


class MineConfig(mb.EncoderConfig):
    spread: float = Field(default=1, ge=0, description="Weight of the term against collapse.")


class Mine(mb.MultimodalEncoder):
    """Pulls each modality's code towards the mean of those present."""

    config: MineConfig

    def __init__(self, config, modalities):
        super().__init__(config, modalities)
        networks = {}
        for name, modality in self.modalities.items():
            trunk, width = modality.trunk()
            networks[name] = nn.Sequential(trunk, nn.Linear(width, config.latent_dim))
        self.networks = mb.Named(networks)

    def encode(self, batch):
        codes = torch.stack([self.through(self.networks[n], n, batch) for n in batch.names])
        return codes, codes.sum(dim=0) / batch.mask.sum(dim=0)[..., None]

    def latent(self, batch):
        return self.encode(batch)[1]

    def losses(self, batch):
        codes, mean = self.encode(batch)
        deviation = (mean.var(dim=(0, 1), correction=0) + 1e-4).sqrt()
        return {
            "match": mb.where_present(batch.mask, codes - mean).square().mean(),
            "spread": self.config.spread * (1 - deviation).relu().mean(),
        }
