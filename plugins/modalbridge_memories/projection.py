"""Forward prediction of observation embeddings, shared by PBL and its baseline."""

import torch
from torch import Tensor

import modalbridge as mb

from .config import ProjectionConfig
from .prediction import compute_direction_error, compute_squared_error, reduce_mean
from .predictive import LatentPredictive


class Projection(LatentPredictive):
    """A memory that regresses its predicted beliefs onto future observation embeddings.

    No loss trains the embedding, so it stays a random projection. `PBL` adds a loss that does.
    """

    config: ProjectionConfig

    def __init__(self, config: ProjectionConfig, inputs: mb.Inputs, actions: mb.ActionSpec) -> None:
        super().__init__(config, inputs, actions)
        self.predict_latent = self.build_predictor(config.size, config.latent_dim)

    def losses(self, history: mb.History, states: Tensor) -> dict[str, Tensor]:
        """Compute the forward prediction loss from `history` and its recurrent `states`."""
        beliefs, indices = self.predict_beliefs(history, states)
        with torch.no_grad():
            latents = self.embed(history.inputs.flatten(0, 1)[indices]).float()
        return {"forward": self.compute_forward_loss(beliefs, latents)}

    def compute_forward_loss(self, beliefs: Tensor, latents: Tensor) -> Tensor:
        """Compute the weighted loss of predicting `latents` from `beliefs`, both [pairs, ...]."""
        compute_error = compute_direction_error if self.config.normalise else compute_squared_error
        predicted = self.predict_latent(beliefs).float()
        return self.config.weight * reduce_mean(compute_error(predicted, latents))
