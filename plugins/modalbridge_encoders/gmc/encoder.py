"""GMC, of Poklukar, Vasco, Yin, Melo, Paiva and Kragic (ICML 2022, arXiv:2202.03390)."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import modalbridge as mb

from ..contrast import compute_nt_xent
from . import GMCConfig


class GMC(mb.MultimodalEncoder):
    """Geometric multimodal contrastive encoder.

    L = sum_m NT-Xent(z_J, z_m), over the samples in which every modality is present.

    One shared head maps the output of each base encoder, and of the joint one, to unit norm.
    """

    config: GMCConfig
    steady = True

    def __init__(self, config: GMCConfig, modalities: Mapping[str, mb.Modality]) -> None:
        super().__init__(config, modalities)
        bases, joint_trunks, joint_width = {}, {}, 0
        for name, modality in self.modalities.items():
            trunk, width = modality.trunk()
            bases[name] = nn.Sequential(trunk, nn.Linear(width, config.common_dim))
            joint_trunks[name] = modality.trunk()[0]
            joint_width += width
        self.bases, self.joint_trunks = mb.Named(bases), mb.Named(joint_trunks)
        self.joint_base = nn.Linear(joint_width, config.common_dim)
        self.head = mb.MLP(config.common_dim, config.head_hidden, config.latent_dim, norm="none")

    def losses(self, batch: mb.Batch) -> dict[str, Tensor]:
        """Compute each modality's NT-Xent loss against the joint latent of `batch`."""
        if batch.names != self.modalities.names:
            return {}
        complete = batch.has_all(batch.names).nonzero(as_tuple=True)
        joint, temperature = self.encode_joint(batch)[complete], self.config.temperature
        latents = ((m, self.encode_modality(m, batch)[complete]) for m in batch.names)
        return {f"contrast/{m}": compute_nt_xent(joint, z, temperature) for m, z in latents}

    def latent(self, batch: mb.Batch) -> Tensor:
        """Return the joint latent, or for incomplete samples the mean latent, not renormalized."""
        latents, mask = [self.encode_modality(m, batch) for m in batch.names], batch.mask[..., None]
        mean = (torch.stack(latents) * mask).sum(dim=0) / mask.sum(dim=0)
        if batch.names != self.modalities.names:
            return mean
        return mb.where_present(batch.has_all(batch.names), self.encode_joint(batch), mean)

    def encode_modality(self, name: str, batch: mb.Batch) -> Tensor:
        """Encode modality `name` of `batch` to a unit-norm latent, [batch, time, latent_dim]."""
        return self._project_features(self.through(self.bases[name], name, batch))

    def encode_joint(self, batch: mb.Batch) -> Tensor:
        """Encode all modalities of `batch` to a unit-norm latent, [batch, time, latent_dim]."""
        features = [self.through(trunk, m, batch) for m, trunk in self.joint_trunks.items()]
        return self._project_features(self.joint_base(torch.cat(features, dim=-1)))

    def _project_features(self, features: Tensor) -> Tensor:
        return F.normalize(self.head(features).float(), dim=-1)
