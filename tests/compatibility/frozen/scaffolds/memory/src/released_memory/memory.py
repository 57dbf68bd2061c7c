"""The recurrence and its loss. The core keeps the state, and passes it in."""

import torch
from torch import Tensor, nn

import modalbridge as mb

from . import ReleasedMemoryConfig


class ReleasedMemoryMemory(mb.Memory):
    config: ReleasedMemoryConfig

    def __init__(
        self,
        config: ReleasedMemoryConfig,
        inputs: mb.Inputs,
        actions: mb.ActionSpec,
    ) -> None:
        super().__init__(config, inputs, actions)
        self.size = config.size
        self.trunk, width = inputs.trunk()
        self.cell = nn.GRUCell(width + self.action_size, self.size)
        self.predict = mb.MLP(self.size + self.action_size, [self.size], inputs.size)

    def forward(self, history: mb.History, state: Tensor) -> Tensor:
        features = self.trunk(history.inputs.flatten(0, 1)).unflatten(0, history.starts.shape)
        given, states = torch.cat([features.float(), self.action_codes(history)], dim=-1), []
        for t in range(given.shape[1]):
            state = self.cell(given[:, t], state.masked_fill(history.starts[:, t, None], 0)).float()
            states.append(state)
        return torch.stack(states, dim=1)

    def losses(self, history: mb.History, states: Tensor) -> dict[str, Tensor]:
        # The action taken in a state is the next decision's previous one.
        given = torch.cat([states[:, :-1], self.action_codes(history)[:, 1:]], dim=-1)
        goes_on = ~history.starts[:, 1:]
        errors = self.predict(given[goes_on]).float() - history.inputs[:, 1:][goes_on]
        return {"prediction": self.config.weight * errors.square().sum() / max(errors.numel(), 1)}
