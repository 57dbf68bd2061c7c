"""The base class of memory plugins: recurrent models between perception and an agent."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ..config.models import MemoryConfig
from ..config.specs import ActionSpec, DiscreteActions
from ..nn.optimizers import Group
from .inputs import Inputs


@dataclass(frozen=True)
class History:
    """Consecutive agent steps, which may span resets. Every tensor starts with [batch, time].

    Attributes:
        inputs: The memory's inputs, [batch, time, inputs.size].
        previous_actions: The action that led to each step. Undefined where `starts` is True.
        starts: True at the first step of an episode.
        frames: The frame stacks that `inputs` was computed from, by modality. Set only for
            `Memory.losses`, and only when there is no encoder.
    """

    inputs: Tensor
    previous_actions: Tensor
    starts: Tensor
    frames: Mapping[str, Tensor] = field(default_factory=dict)


class Memory(nn.Module, ABC):
    """A recurrent model whose state the caller holds. The full state is the agent's input."""

    size: int
    """The size of the hidden state. The subclass's `__init__` must set it."""

    def __init__(self, config: MemoryConfig, inputs: Inputs, actions: ActionSpec) -> None:
        super().__init__()
        config.check({name: x.sensor for name, x in inputs.modalities.items()}, actions)
        self.config = config
        self.inputs = inputs
        self.actions = actions

    @abstractmethod
    def forward(self, history: History, state: Tensor) -> Tensor:
        """Return the hidden state after each step of `history`: float32 [batch, time, size].

        `state`, [batch, size], precedes the first step. Where `history.starts` is True, the result
        must not depend on earlier steps, on `state` or on the previous action.
        """

    def losses(self, history: History, states: Tensor) -> dict[str, Tensor]:
        """Return weighted scalar losses by name, given the `states` that `forward` returned.

        A loss with no gradient is only logged. This may run under bfloat16 autocast: call
        `.float()` on network outputs.
        """
        return {}

    def groups(self) -> list[Group]:
        """Return the optimizer's parameter groups. Each parameter must be in exactly one."""
        return [Group(list(self.parameters()))]

    def step(
        self, inputs: Tensor, previous_actions: Tensor, starts: Tensor, state: Tensor
    ) -> Tensor:
        """Run `forward` for one agent step. The arguments and the result have no time axis."""
        history = History(inputs[:, None], previous_actions[:, None], starts[:, None])
        return self.forward(history, state)[:, 0]

    @property
    def action_size(self) -> int:
        """The number of discrete actions, or the dimension of a continuous action."""
        actions = self.actions
        return actions.count if isinstance(actions, DiscreteActions) else len(actions.low)

    def action_codes(self, history: History) -> Tensor:
        """Encode the previous actions as float [batch, time, action_size].

        Discrete actions are one-hot. The encoding is 0 where `history.starts` is True.
        """
        codes = history.previous_actions
        if isinstance(self.actions, DiscreteActions):
            indices = torch.arange(self.actions.count, device=codes.device)
            codes = (codes[..., None] == indices).float()
        return torch.where(history.starts[..., None], 0, codes)
