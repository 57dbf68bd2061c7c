"""The GRU that every built-in memory is based on."""

import torch
from torch import Tensor, nn

import modalbridge as mb

from .config import RecurrentConfig
from .unrolling import unroll_gru


class Recurrent(mb.Memory):
    """A GRU memory, B_t = h_f(B_{t-1}, O_t, A_{t-1}), reset to 0 at each episode start."""

    config: RecurrentConfig

    def __init__(self, config: RecurrentConfig, inputs: mb.Inputs, actions: mb.ActionSpec) -> None:
        super().__init__(config, inputs, actions)
        self.trunk, width = inputs.trunk()
        self.full_history = nn.GRUCell(width + self.action_size, config.size)
        self.size = config.size + width * config.skip

    def forward(self, history: mb.History, state: Tensor) -> Tensor:
        """Unroll over `history` from `state`, [batch, size], and return [batch, time, size]."""
        features = self.trunk(history.inputs.flatten(0, 1)).float()
        features = features.reshape(*history.starts.shape, features.shape[-1])
        inputs = torch.cat([features, self.action_codes(history)], dim=-1)
        # Steps are too small to gain from bfloat16, and rounding error would accumulate.
        with torch.autocast(state.device.type, enabled=False):
            beliefs = unroll_gru(self.full_history, inputs, history.starts, self.get_belief(state))
        return torch.cat([beliefs, features], dim=-1) if self.config.skip else beliefs

    def get_belief(self, states: Tensor) -> Tensor:
        """Return the belief B from `states`, without the features that `config.skip` appends."""
        return states[..., : self.config.size]
