"""JMVAE-kl of Suzuki, Nakayama and Matsuo (2016, arXiv:1611.01891), for N modalities."""

from collections.abc import Mapping

import torch
from torch import Tensor

import modalbridge as mb

from ..gaussian import Gaussian, compute_kl, multiply_experts
from ..variational import Variational, build_joint_head
from . import JMVAEConfig


class JMVAE(Variational):
    """Joint multimodal VAE.

    L = V(q_J, all) + alpha sum_m KL(q_J || q_m)

    The joint encoder q_J has separate trunks. A sample that lacks a modality contributes sum_{m in
    P} V(q_m, {m}) instead.
    """

    config: JMVAEConfig

    def __init__(self, config: JMVAEConfig, modalities: Mapping[str, mb.Modality]) -> None:
        super().__init__(config, modalities)
        self.joint_trunks = mb.Named({m: self.modalities[m].trunk()[0] for m in self.modalities})
        width = sum(self.widths.values())
        self.joint_head = build_joint_head(width, config.joint_hidden, config.latent_dim)

    def compute_terms(self, batch: mb.Batch) -> dict[str, Tensor]:
        """Compute the reconstruction, prior and joint-to-unimodal KL terms of `batch`."""
        complete, q = batch.has_all(self.modalities.names), self.compute_posteriors(batch)
        terms = {}
        if batch.names == self.modalities.names:
            joint = self.encode_joint(batch)
            z = joint.sample()
            terms["prior/joint"] = self.compute_kl_loss(joint) * complete
            for m in batch.names:
                terms[f"imitation/{m}"] = self.config.alpha * compute_kl(joint, q[m]) * complete
        else:
            z = torch.zeros_like(q[batch.names[0]].mean)
        for m in batch.names:
            code = mb.where_present(complete, z, q[m].sample())
            terms[f"reconstruction/{m}"] = self.compute_nll(m, code, batch.present[m], batch)
            terms[f"prior/{m}"] = self.compute_kl_loss(q[m]) * (batch.present[m] & ~complete)
        return terms

    def latent(self, batch: mb.Batch) -> Tensor:
        """Return the joint posterior's mean, or for incomplete samples the product of experts'."""
        fused = multiply_experts(self.compute_experts(batch), batch.mask).mean
        if batch.names != self.modalities.names:
            return fused
        return mb.where_present(batch.has_all(batch.names), self.encode_joint(batch).mean, fused)

    def encode_joint(self, batch: mb.Batch) -> Gaussian:
        """Compute the joint posterior of all modalities in `batch`, [batch, time, latent_dim]."""
        features = [self.through(trunk, m, batch) for m, trunk in self.joint_trunks.items()]
        return Gaussian.from_output(self.joint_head(torch.cat(features, dim=-1)))
