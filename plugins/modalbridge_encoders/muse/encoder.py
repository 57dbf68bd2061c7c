"""MUSE, of Vasco, Yin, Melo and Paiva (AAMAS 2022, arXiv:2110.03608)."""

from collections.abc import Mapping

from torch import Tensor

import modalbridge as mb

from ..gaussian import Gaussian, compute_prior_kl, compute_symmetric_kl, multiply_experts
from ..subsets import build_subset_masks, multiply_subsets
from ..variational import Variational, build_joint_head
from . import MUSEConfig


class MUSE(Variational):
    """Hierarchical multimodal VAE.

    L = sum_m [V(q_m, {m}) + gamma_m |d_m(z) - sg(c_m)|^2] + beta_top KL(r_P || p)
        + alpha mean_{S proper in P} SKL(r_P, r_S)

    c_m is a sample of q_m, r_S is the product of the prior and the top-level experts given sg(c_m),
    and z is a sample of r_P. `latent` uses the codes' means instead of samples.
    """

    config: MUSEConfig

    def __init__(self, config: MUSEConfig, modalities: Mapping[str, mb.Modality]) -> None:
        super().__init__(config, modalities)
        latent_dim, hidden = config.latent_dim, config.top_hidden
        dims = {m: self.get_code_dim(m) for m in self.modalities}
        self.top_heads = mb.Named({m: build_joint_head(dims[m], hidden, latent_dim) for m in dims})
        self.top_decoders = mb.Named({m: mb.MLP(latent_dim, hidden, dims[m]) for m in dims})

    def get_code_dim(self, name: str) -> int:
        """Return the size of the code of modality `name`."""
        return self.config.code_dims.get(name, self.config.code_dim)

    def compute_terms(self, batch: mb.Batch) -> dict[str, Tensor]:
        """Compute the top-level and per-modality terms of `batch`."""
        config, present, q = self.config, batch.present, self.compute_posteriors(batch)
        codes = {m: q[m].sample() for m in q}
        experts = self._compute_top_experts({m: code.detach() for m, code in codes.items()})
        joint = multiply_experts(experts, batch.mask, prior=1)
        z = joint.sample()

        members, valid = build_subset_masks(batch.mask)
        proper = valid & (members.sum(dim=1)[:, None, None] < batch.mask.sum(dim=0))
        kls = compute_symmetric_kl(joint, multiply_subsets(experts, members, prior=1)) * proper
        terms = {
            "top/prior": self.kl_scale * config.beta_top * compute_prior_kl(joint),
            "top/association": config.alpha * kls.sum(dim=0) / proper.sum(dim=0).clamp(min=1),
        }
        for m in batch.names:
            error = (self.top_decoders[m](z).float() - codes[m].detach()).square().sum(dim=-1)
            terms[f"top/code/{m}"] = config.gammas.get(m, config.gamma) * error * present[m]
            terms[f"reconstruction/{m}"] = self.compute_nll(m, codes[m], present[m], batch)
            terms[f"prior/{m}"] = config.beta * compute_prior_kl(q[m]) * present[m]
        return terms

    def latent(self, batch: mb.Batch) -> Tensor:
        """Return the mean of the top-level product of the prior and the experts in `batch`."""
        codes = {m: q.mean for m, q in self.compute_posteriors(batch).items()}
        return multiply_experts(self._compute_top_experts(codes), batch.mask, prior=1).mean

    def decode(self, name: str, latent: Tensor) -> Tensor:
        """Decode `latent` to the code of modality `name`, and that code to its prediction."""
        return super().decode(name, self.top_decoders[name](latent))

    def _compute_top_experts(self, codes: Mapping[str, Tensor]) -> Gaussian:
        return Gaussian.stack(Gaussian.from_output(self.top_heads[m](codes[m])) for m in codes)
