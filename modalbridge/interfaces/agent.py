"""The base class of agent plugins."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from ..config.models import AgentConfig
from ..config.specs import ActionSpec
from ..data.replay import Replay
from ..nn.devices import CPU
from ..nn.state import Stateful
from .inputs import Inputs


class Agent(Stateful, ABC):
    """A reinforcement learning algorithm that acts on latents.

    Actions are int64 indices from 0, or float32 vectors in [-1, 1]; the core maps them to the
    world's action space. Loading a policy constructs the agent only for its `actor`, so import
    heavy libraries in `begin`. Draw random numbers only from the `rng` argument. Checkpoints
    save `state_dict()`, whose default covers the attribute types that `Stateful` lists.
    """

    actor: nn.Module
    """A pure torch module that maps latents [batch, inputs.size] to deterministic actions."""

    is_continued = False
    """Whether training starts from a trained actor, so that exploration should not be random."""

    actor_start = 0.0
    """The `progress` before which the core keeps a continued actor fixed."""

    def __init__(self, config: AgentConfig, inputs: Inputs, actions: ActionSpec) -> None:
        config.check(actions)
        self.config = config
        self.inputs = inputs
        self.actions = actions
        self.device = CPU

    def to(self, device: torch.device) -> None:
        """Move each `nn.Module` attribute to `device`, where latents and samples then arrive."""
        self.device = device
        for attribute in vars(self).values():
            if isinstance(attribute, nn.Module):
                attribute.to(device)

    def begin(self, replay: Replay) -> None:
        """Build training-only objects on `self.device`. Called before the first agent step."""

    def load_actor(self, source: Agent) -> None:
        """Copy the actor of `source`, an agent of this type or one in `config.source_agents`."""
        self.actor.load_state_dict(source.actor.state_dict())

    def get_training_tensors(self) -> dict[str, Tensor]:
        """Return the live tensors outside the actor that `agent.from` restores, after `begin`.

        The default is the parameters and buffers of `list_training_modules`.
        """
        skipped, tensors = set(map(id, [*self.actor.parameters(), *self.actor.buffers()])), {}
        for prefix, module in self.list_training_modules().items():
            for name, tensor in [*module.named_parameters(prefix), *module.named_buffers(prefix)]:
                if id(tensor) not in skipped:
                    skipped.add(id(tensor))
                    tensors[name] = tensor
        return tensors

    def list_training_modules(self) -> dict[str, nn.Module]:
        """Return the critics and target networks by name. Default: each `nn.Module` attribute."""
        return {name: x for name, x in vars(self).items() if isinstance(x, nn.Module)}

    @abstractmethod
    def explore(self, latents: Tensor, progress: float, rng: np.random.Generator) -> Tensor:
        """Return the exploration actions for `latents` [batch, inputs.size].

        The result is int64 [batch] or float32 [batch, action_dim]. `progress` is the completed
        fraction of training, from 0 to 1.
        """

    @abstractmethod
    def learn(
        self, replay: Replay, progress: float, rng: np.random.Generator
    ) -> Mapping[str, float]:
        """Update from `replay`, and return metrics by name (none if no update was due).

        Called once per agent step of the vectorized world. `progress` is as in `explore`.
        """

    def action_values(self, latents: Tensor) -> Tensor | None:
        """Return Q-values [batch, action_count] of `latents` for the viewer, or None."""
        return None

    def action_probabilities(self, latents: Tensor) -> Tensor | None:
        """Return probabilities [batch, action_count], shown if `action_values` returns None."""
        return None
