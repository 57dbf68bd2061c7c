"""Base classes of the predictive memories, which unroll a second RNN on actions only."""

import torch
from torch import Tensor, nn

import modalbridge as mb

from .config import LatentConfig, PredictiveConfig
from .prediction import find_valid_pairs
from .recurrent import Recurrent


class Predictive(Recurrent):
    """A memory that predicts future beliefs: B_{t,0} = B_t, B_{t,k} = h_p(B_{t,k-1}, A_{t+k-1})."""

    config: PredictiveConfig

    def __init__(self, config: PredictiveConfig, inputs: mb.Inputs, actions: mb.ActionSpec) -> None:
        super().__init__(config, inputs, actions)
        self.partial_history = nn.GRU(self.action_size, config.size, batch_first=True)

    def predict_beliefs(self, history: mb.History, states: Tensor) -> tuple[Tensor, Tensor]:
        """Sample start times t and horizons k, and predict B_{t,k} for each valid pair.

        Args:
            history: Supplies the actions and episode starts.
            states: The memory's output for `history`, [batch, time, size].

        Returns:
            The beliefs, [pairs, config.size], and the index of each step t + k in the flattened
                [batch * time] axis, [pairs].
        """
        config, length, device = self.config, history.starts.shape[1], states.device
        limit = max(length - 1, 1)
        times = torch.randperm(limit, device=device)[: config.sampled_times]
        max_horizon = min(config.horizon, limit)
        horizons = 1 + torch.randperm(max_horizon, device=device)[: config.sampled_horizons]
        valid = find_valid_pairs(history.starts, times, horizons)
        # Unroll only the start times that have a valid pair, up to the largest valid horizon.
        batch, time_index = valid.any(dim=2).nonzero(as_tuple=True)
        if not len(batch):
            return self.get_belief(states).flatten(0, 1)[:0], batch
        valid, time = valid[batch, time_index], times[time_index]
        sequence, horizon_index = valid.nonzero(as_tuple=True)
        k = horizons[horizon_index]
        steps = time[:, None] + 1 + torch.arange(int(k.max()), device=device)
        actions = self.action_codes(history)[batch[:, None], steps.clamp(max=length - 1)]
        with torch.autocast(device.type, enabled=False):
            beliefs, _ = self.partial_history(actions, self.get_belief(states)[batch, time][None])
        return beliefs[sequence, k - 1], (batch * length + time)[sequence] + k


class LatentPredictive(Predictive):
    """A predictive memory with an embedding Z_t = f(O_t), separate from the agent's trunk."""

    config: LatentConfig

    def __init__(self, config: LatentConfig, inputs: mb.Inputs, actions: mb.ActionSpec) -> None:
        super().__init__(config, inputs, actions)
        trunk, width = inputs.trunk()
        # A frozen encoder's latent has no trunk, so f needs hidden layers to be nonlinear.
        hidden = [] if inputs.modalities else config.hidden
        self.embed = nn.Sequential(trunk, self.build_predictor(width, config.latent_dim, hidden))

    def build_predictor(self, in_dim: int, out_dim: int, hidden: list[int] | None = None) -> mb.MLP:
        """Build a ReLU MLP from `in_dim` to `out_dim`. `hidden` defaults to `config.hidden`."""
        widths = self.config.hidden if hidden is None else hidden
        return mb.MLP(in_dim, widths, out_dim, norm="none", activation="relu")
