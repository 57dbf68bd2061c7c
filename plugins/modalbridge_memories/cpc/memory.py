"""CPC (van den Oord et al., 2018), conditioned on actions as by Guo et al. (2018)."""

import torch
from torch import Tensor

import modalbridge as mb

from ..prediction import compute_nce_loss, reduce_mean, sample_negatives
from ..predictive import LatentPredictive
from . import CPCConfig


class CPC(LatentPredictive):
    """Action-conditional contrastive predictive coding.

    L = mean_{t,k} softplus(-D(B_{t,k}, Z_{t+k})) + mean_neg softplus(D(B_{t,k}, Z_neg))

    D is `self.judge`. Negatives are other samples of the batch. Z has no stop-gradient, so this
    loss also trains the embedding f.
    """

    config: CPCConfig

    def __init__(self, config: CPCConfig, inputs: mb.Inputs, actions: mb.ActionSpec) -> None:
        super().__init__(config, inputs, actions)
        self.judge = self.build_predictor(config.size + config.latent_dim, 1)

    def losses(self, history: mb.History, states: Tensor) -> dict[str, Tensor]:
        """Compute the contrastive loss from `history` and its recurrent `states`."""
        latents = self.embed(history.inputs.flatten(0, 1)).float()
        beliefs, indices = self.predict_beliefs(history, states)
        negatives = sample_negatives(indices, self.config.negatives, len(latents))
        candidates = latents[torch.cat([indices[:, None], negatives], dim=1)]
        beliefs = beliefs[:, None].expand(-1, candidates.shape[1], -1)
        scores = self.judge(torch.cat([beliefs, candidates], dim=-1)).float()[..., 0]
        loss = reduce_mean(compute_nce_loss(scores[:, 0], scores[:, 1:]))
        return {"contrast": self.config.weight * loss}
