"""The method. It knows no sensor by name: each modality supplies its own networks."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

import modalbridge as mb

from . import ReleasedEncoderConfig


class ReleasedEncoderEncoder(mb.MultimodalEncoder):
    config: ReleasedEncoderConfig

    def __init__(
        self,
        config: ReleasedEncoderConfig,
        modalities: Mapping[str, mb.Modality],
    ) -> None:
        super().__init__(config, modalities)
        networks, decoders = {}, {}
        for name, modality in self.modalities.items():
            trunk, width = modality.trunk()
            networks[name] = nn.Sequential(trunk, nn.Linear(width, config.latent_dim))
            decoders[name] = modality.decoder(config.latent_dim)
        self.networks, self.decoders = mb.Named(networks), mb.Named(decoders)

    def codes(self, batch: mb.Batch) -> tuple[dict[str, Tensor], Tensor]:
        """Each modality's code, which is 0 where it is absent, and the mean of those present."""
        codes = {name: self.through(self.networks[name], name, batch) for name in batch.names}
        total = torch.stack(list(codes.values())).sum(dim=0)
        return codes, total / batch.mask.sum(dim=0)[..., None]

    def latent(self, batch: mb.Batch) -> Tensor:
        return self.codes(batch)[1]

    def decode(self, name: str, latent: Tensor) -> Tensor:
        return self.decoders[name](latent)

    def losses(self, batch: mb.Batch) -> dict[str, Tensor]:
        (codes, mean), terms = self.codes(batch), {}
        for name, code in codes.items():
            modality, present = self.modalities[name], batch.present[name]
            noisy = code + self.config.noise * torch.randn_like(code)
            prediction = self.on_present(self.decoders[name], present, noisy)
            error = self.on_present(modality.error, present, prediction, batch.readings[name])
            distance = mb.where_present(present, code - mean).square().sum(dim=-1)
            terms[f"reconstruction/{name}"] = modality.error_weight * error.mean()
            terms[f"pull/{name}"] = self.config.pull * distance.mean()
        return terms
