"""Prediction of Bootstrapped Latents (Guo et al., ICML 2020)."""

from torch import Tensor

import modalbridge as mb

from ..prediction import compute_norm_penalty, compute_squared_error, l2_normalize
from ..projection import Projection
from . import PBLConfig


class PBL(Projection):
    """Prediction of bootstrapped latents, with n the L2 normalization and R the norm penalty.

    forward = mean_{t,k} ||n(g(B_{t,k})) - sg(n(Z_{t+k}))||^2 + R(g(B_{t,k}))
    reverse = mean_t ||g'(n(Z_t)) - sg(B_t)||^2 + R(Z_t)

    The metric `spread` is the variance of n(Z), summed over dimensions; 0 indicates collapse.
    """

    config: PBLConfig

    def __init__(self, config: PBLConfig, inputs: mb.Inputs, actions: mb.ActionSpec) -> None:
        super().__init__(config, inputs, actions)
        self.predict_state = self.build_predictor(config.latent_dim, config.size)

    def groups(self) -> list[mb.Group]:
        """Group the parameters that only `reverse` trains separately, for gradient clipping."""
        reverse_groups = [
            mb.Group(list(self.embed.parameters()), self.config.latent_rate),
            mb.Group(list(self.predict_state.parameters())),
        ]
        excluded = {p for group in reverse_groups for p in group.parameters}
        return [mb.Group([p for p in self.parameters() if p not in excluded]), *reverse_groups]

    def losses(self, history: mb.History, states: Tensor) -> dict[str, Tensor]:
        """Compute the forward and reverse losses from `history` and its recurrent `states`."""
        latents = self.embed(history.inputs.flatten(0, 1)).float()
        future_beliefs, indices = self.predict_beliefs(history, states)
        normalized, beliefs = self.config.normalise, self.get_belief(states).flatten(0, 1)
        predicted = self.predict_state(l2_normalize(latents) if normalized else latents).float()
        error = compute_squared_error(predicted, beliefs)
        reverse = error + (compute_norm_penalty(latents) if normalized else 0)
        return {
            "forward": self.compute_forward_loss(future_beliefs, latents[indices]),
            "reverse": self.config.weight * reverse.mean(),
            "spread": l2_normalize(latents.detach()).var(dim=0, correction=0).sum(),
        }
