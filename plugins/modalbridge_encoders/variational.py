"""Base class of the VAE encoders: a trunk, a Gaussian head and a decoder per modality."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence

from torch import Tensor, nn

import modalbridge as mb

from .config import VariationalConfig
from .gaussian import Gaussian, build_gaussian_head, compute_prior_kl


class Variational(mb.MultimodalEncoder):
    """Base class of the VAE encoders.

    In subclass formulas, rec_m(z) is modality m's weighted reconstruction loss given z, P is the
    set of modalities present in a sample, and, for one draw z of q,

        V(q, S) = sum_{m in S} rec_m(z) + beta KL(q || p)

    Terms are summed over features and latent dimensions, then averaged over samples.
    """

    config: VariationalConfig

    def __init__(self, config: VariationalConfig, modalities: Mapping[str, mb.Modality]) -> None:
        super().__init__(config, modalities)
        trunks, heads, decoders = {}, {}, {}
        self.widths = {}
        for name, modality in self.modalities.items():
            trunks[name], self.widths[name] = modality.trunk()
            heads[name] = build_gaussian_head(self.widths[name], self.get_code_dim(name))
            decoders[name] = modality.decoder(self.get_code_dim(name))
        self.trunks, self.heads = mb.Named(trunks), mb.Named(heads)
        self.decoders = mb.Named(decoders)

    @abstractmethod
    def compute_terms(self, batch: mb.Batch) -> dict[str, Tensor]:
        """Compute the weighted loss terms of `batch` by name, each [batch, time]."""

    def losses(self, batch: mb.Batch) -> dict[str, Tensor]:
        """Average each term of `compute_terms` over `batch`."""
        return {name: term.mean() for name, term in self.compute_terms(batch).items()}

    def decode(self, name: str, latent: Tensor) -> Tensor:
        """Decode `latent`, [batch, latent_dim], with the decoder of modality `name`."""
        prediction: Tensor = self.decoders[name](latent)
        return prediction

    def get_code_dim(self, name: str) -> int:
        """Return the dimension of the posterior of modality `name`."""
        return self.config.latent_dim

    @property
    def kl_scale(self) -> float:
        """The KL annealing factor, which rises from 0 to 1 over `config.ramp`."""
        return min(self.progress / self.config.ramp, 1) if self.config.ramp else 1

    @property
    def steady(self) -> bool:
        """Whether KL annealing has finished."""
        return self.kl_scale == 1

    def compute_kl_loss(self, q: Gaussian) -> Tensor:
        """Compute beta KL(q || N(0, I)), scaled by `kl_scale`."""
        return self.kl_scale * self.config.beta * compute_prior_kl(q)

    def compute_posteriors(self, batch: mb.Batch) -> dict[str, Gaussian]:
        """Compute the posterior of each modality in `batch`, [batch, time, code_dim].

        Values are finite but meaningless where the modality is absent.
        """
        return {
            m: Gaussian.from_output(self.heads[m](self.through(self.trunks[m], m, batch)))
            for m in batch.names
        }

    def compute_experts(self, batch: mb.Batch) -> Gaussian:
        """Stack the posteriors of `batch` into [N, batch, time, code_dim]."""
        return Gaussian.stack(self.compute_posteriors(batch).values())

    def compute_nll(self, name: str, z: Tensor, mask: Tensor, batch: mb.Batch) -> Tensor:
        """Compute rec_name(z), the weighted negative log-likelihood of modality `name`.

        `z` is [..., batch, time, latent]. The result is [..., batch, time], and is 0 where `mask`
        is false or the modality is absent from `batch`.
        """
        modality, frames = self.modalities[name], batch.readings[name]

        def compute_error(codes: Tensor, targets: Tensor) -> Tensor:
            return modality.error(self.decoders[name](codes), targets)

        mask = (mask & batch.present[name]).expand(z.shape[:-1])
        frames = frames.expand(*z.shape[:-3], *frames.shape)
        errors = self.on_present(compute_error, mask, z, frames)
        return self.config.weights.get(name, modality.error_weight) * errors


def build_joint_head(width: int, hidden: Sequence[int], latent_dim: int) -> nn.Module:
    """Build an MLP with `hidden` widths from `width` features to a Gaussian of `latent_dim`.

    It normalizes per sample, so samples that are masked later do not affect the others.
    """
    layers = mb.MLP(width, hidden)
    return nn.Sequential(layers, build_gaussian_head(layers.width, latent_dim))
