"""DQN's Q-network and epsilon-greedy exploration."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import modalbridge as mb

from ..networks import build_mlp
from ..off_policy import OffPolicyAgent
from . import DQNConfig


class QActor(nn.Module):
    """A Q-network with a greedy policy."""

    action_table: Tensor
    """The action for each Q-value: its index, or a point on the grid defined by `levels`."""

    def __init__(self, config: DQNConfig, inputs: mb.Inputs, actions: mb.ActionSpec) -> None:
        super().__init__()
        if isinstance(actions, mb.DiscreteActions):
            action_table = torch.arange(actions.count)
        else:
            axes = [torch.linspace(-1, 1, config.levels or 2)] * len(actions.low)
            action_table = torch.cartesian_prod(*axes).reshape(-1, len(axes))
        self.register_buffer("action_table", action_table, persistent=False)
        self.dueling = config.dueling
        self.trunk, width = inputs.trunk()
        self.network = build_mlp(config, width, len(action_table) + config.dueling)

    def compute_q_values(self, latents: Tensor) -> Tensor:
        """Return Q-values [batch, actions]. Dueling: Q = V + A - mean(A) (Wang et al., 2016)."""
        output: Tensor = self.network(self.trunk(latents)).float()
        if not self.dueling:
            return output
        value, advantages = output[:, :1], output[:, 1:]
        return value + advantages - advantages.mean(dim=1, keepdim=True)

    def forward(self, latents: Tensor) -> Tensor:
        """Return the greedy action for each of `latents`."""
        return self.action_table[self.compute_q_values(latents).argmax(dim=1)]


class DQN(OffPolicyAgent):
    """Deep Q-network agent."""

    config: DQNConfig
    actor: QActor

    def __init__(self, config: DQNConfig, inputs: mb.Inputs, actions: mb.ActionSpec) -> None:
        super().__init__(config, inputs, actions)
        self.actor = QActor(config, inputs, actions)

    def build_algorithm(self) -> Any:
        """Build Tianshou's DQN algorithm around this agent's actor."""
        from gymnasium.spaces import Discrete  # noqa: PLC0415

        from .. import tianshou_adapter as adapter  # noqa: PLC0415

        config, space = self.config, Discrete(len(self.actor.action_table))
        model = adapter.ActorAdapter(
            self.actor, type(self.actor).compute_q_values, config.precision
        )
        return adapter.DQN(
            policy=adapter.QPolicy(model=model, action_space=space),
            optim=adapter.AdamFactory(config.learning_rate),
            gamma=config.discount,
            n_step_return_horizon=config.n_step,
            target_update_freq=config.target_every,
            is_double=config.double,
            huber_loss_delta=config.huber_delta,
        )

    def list_training_modules(self) -> dict[str, nn.Module]:
        """Return none: the actor is the critic, and its target starts as a copy."""
        return {}

    def action_values(self, latents: Tensor) -> Tensor | None:
        """Return Q-values [batch, actions] for `latents`, or None if actions are continuous."""
        return (
            self.actor.compute_q_values(latents)
            if isinstance(self.actions, mb.DiscreteActions)
            else None
        )

    def compute_epsilon(self, progress: float) -> float:
        """Return the linearly decayed exploration rate at training `progress` in [0, 1]."""
        config = self.config
        fraction = 1 if self.is_continued else min(progress / config.epsilon_share, 1)
        return config.epsilon_start + fraction * (config.epsilon_end - config.epsilon_start)

    def sample_actions(self, latents: Tensor, progress: float, rng: np.random.Generator) -> Tensor:
        """Select epsilon-greedy actions for `latents`."""
        is_random = torch.from_numpy(rng.random(len(latents)) < self.compute_epsilon(progress))
        actions = self.sample_random_actions(len(latents), rng)
        return mb.where_present(is_random.to(self.device), actions, self.actor(latents))

    def sample_random_actions(self, count: int, rng: np.random.Generator) -> Tensor:
        """Sample `count` actions uniformly from the actor's `action_table`."""
        return self.actor.action_table[rng.integers(len(self.actor.action_table), size=count)]

    def preprocess_transitions(self, transitions: mb.Transitions) -> mb.Transitions:
        """Convert discretized actions to their Q-value indices, which Tianshou's DQN expects."""
        if self.config.levels is None:
            return transitions
        indices = torch.cdist(transitions.action, self.actor.action_table).argmin(dim=1)
        return replace(transitions, action=indices)
