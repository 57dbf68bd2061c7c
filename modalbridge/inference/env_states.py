"""Per-env state that a rollout actor carries between env steps."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..interfaces.world import Rows
from ..nn.devices import CPU
from ..nn.state import Stateful
from .observation_pipeline import State


class EnvStates(Stateful):
    """The state of every env of a world. `initial` holds tensors [env_count, ...]."""

    state_attributes = ("_state",)

    def __init__(self, initial: State, device: torch.device = CPU) -> None:
        self._initial = {key: value.to(device) for key, value in initial.items()}
        self._state = {key: value.clone() for key, value in self._initial.items()}
        self._device = device

    def get(self, env_indices: Rows, first: bool = False) -> State:
        """Return a copy of the state of `env_indices`, or of their initial state if `first`."""
        state = self._initial if first else self._state
        index = torch.from_numpy(env_indices).to(self._device)
        return {key: value.index_select(0, index) for key, value in state.items()}

    def set(self, env_indices: Rows, state: State) -> None:
        """Overwrite the state of `env_indices`, which must be in ascending order."""
        index = torch.from_numpy(env_indices).to(self._device)
        for key, value in state.items():
            if len(env_indices) == len(stored := self._state[key]):
                stored.copy_(value)
            else:
                stored.index_copy_(0, index, value)


def create_full_masks(observations: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return an all-True presence mask [batch] for each sensor in `observations`."""
    return {name: x.new_ones(len(x), dtype=torch.bool) for name, x in observations.items()}
