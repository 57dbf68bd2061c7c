"""MultiVae models built from modalbridge's modality networks and likelihoods."""

# mypy: disable-error-code="import-not-found"

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from multivae import models
from multivae.models.nn.base_architectures import BaseJointEncoder
from pythae.models.base.base_utils import ModelOutput
from pythae.models.nn import BaseDecoder, BaseEncoder
from torch import Tensor, nn

import modalbridge as mb


def _to_posterior(output: Tensor) -> Any:
    mean, log_variance = output.chunk(2, dim=-1)
    return ModelOutput(embedding=mean, log_covariance=log_variance)


class _Trunk(nn.Module):
    def __init__(self, modality: mb.Modality) -> None:
        super().__init__()
        self.modality = modality
        self.network, self.width = modality.trunk()

    def forward(self, frames: Tensor) -> Any:
        return self.network(self.modality.scale(frames))


class _Encoder(BaseEncoder):  # type: ignore[misc]
    def __init__(self, modality: mb.Modality, latent_dim: int) -> None:
        super().__init__()
        self.trunk = _Trunk(modality)
        self.head = nn.Linear(self.trunk.width, 2 * latent_dim)

    def forward(self, frames: Tensor) -> Any:
        return _to_posterior(self.head(self.trunk(frames)))


class _JointEncoder(BaseJointEncoder):  # type: ignore[misc]
    def __init__(self, modalities: Mapping[str, mb.Modality], config: Any) -> None:
        super().__init__()
        self.trunks = mb.Named({name: _Trunk(modality) for name, modality in modalities.items()})
        width = sum(trunk.width for _, trunk in self.trunks.items())
        self.head = mb.MLP(width, config.joint_hidden, 2 * config.latent_dim)

    def forward(self, frames: Mapping[str, Tensor]) -> Any:
        features = [trunk(frames[name]) for name, trunk in self.trunks.items()]
        return _to_posterior(self.head(torch.cat(features, dim=1)))


class _Decoder(BaseDecoder):  # type: ignore[misc]
    def __init__(self, modality: mb.Modality, latent_dim: int) -> None:
        super().__init__()
        self.network = modality.decoder(latent_dim)

    def forward(self, latents: Tensor) -> Any:
        return ModelOutput(reconstruction=self.network(latents).flatten(1))


def _compute_log_likelihood(modality: mb.Modality, prediction: Tensor, frames: Tensor) -> Tensor:
    """Return log p(`frames`). An MMVAE `prediction` has a leading sample axis of size 1."""
    errors = modality.error(prediction.reshape(len(frames), -1), frames)
    return -modality.error_weight * errors


def build_model(method: str, config: Any, modalities: Mapping[str, mb.Modality]) -> Any:
    """Build the MultiVae model for `method`: "mvae", "mmvae", "mopoe" or "jmvae"."""
    size = config.latent_dim
    shared = {"n_modalities": len(modalities), "latent_dim": size, "beta": config.beta}
    networks = (
        {name: _Encoder(modality, size) for name, modality in modalities.items()},
        {name: _Decoder(modality, size) for name, modality in modalities.items()},
    )
    if method == "mvae":
        model = models.MVAE(models.MVAEConfig(**shared, warmup=0), *networks)
    elif method == "mmvae":
        bound = {"K": config.samples, "loss": "iwae_looser"}
        prior = {"prior_and_posterior_dist": "normal", "learn_prior": False}
        model = models.MMVAE(models.MMVAEConfig(**shared, **bound, **prior), *networks)
    elif method == "mopoe":
        model = models.MoPoE(models.MoPoEConfig(**shared), *networks)
    else:
        settings = models.JMVAEConfig(**shared, alpha=config.alpha, warmup=0)
        model = models.JMVAE(settings, *networks, _JointEncoder(modalities, config))
    model.recon_log_probs = {
        m: partial(_compute_log_likelihood, modality) for m, modality in modalities.items()
    }
    return model
