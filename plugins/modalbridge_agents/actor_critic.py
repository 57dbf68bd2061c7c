"""Networks and exploration noise for the continuous-action agents."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import modalbridge as mb

from .config import ActorCriticConfig, DeterministicConfig
from .networks import build_mlp
from .off_policy import OffPolicyAgent

RANDOM_FRACTION = 0.5


class Actor(nn.Module):
    """A policy network with `head_count` output heads of size `action_dim`."""

    def __init__(
        self, config: ActorCriticConfig, inputs: mb.Inputs, action_dim: int, head_count: int
    ) -> None:
        super().__init__()
        self.action_dim = action_dim
        self.trunk, width = inputs.trunk()
        self.network = build_mlp(config, width, action_dim * head_count)

    def compute_heads(self, latents: Tensor) -> tuple[Tensor, ...]:
        """Return the raw output of each head for `latents`, as float32 [batch, action_dim]."""
        output: Tensor = self.network(self.trunk(latents))
        count = output.shape[1] // self.action_dim
        return output.float().chunk(count, dim=1) if count > 1 else (output.float(),)

    def forward(self, latents: Tensor) -> Tensor:
        """Return actions [batch, action_dim] in [-1, 1]: the tanh of the first head."""
        return self.compute_heads(latents)[0].tanh()


class Critic(nn.Module):
    """A Q-network for continuous actions of size `action_dim`."""

    def __init__(self, config: ActorCriticConfig, inputs: mb.Inputs, action_dim: int) -> None:
        super().__init__()
        self.precision = config.precision
        self.trunk, width = inputs.trunk()
        self.network = build_mlp(config, width + action_dim, 1)

    def forward(self, latents: Tensor, actions: Tensor) -> Tensor:
        """Return Q-values [batch, 1] for `latents` and `actions` [batch, action_dim]."""
        with mb.autocast(self.precision):
            features = self.trunk(torch.as_tensor(latents))
            value: Tensor = self.network(torch.cat([features, torch.as_tensor(actions)], dim=1))
        return value.float()


class ActorCritic(OffPolicyAgent):
    """Base class of the off-policy actor-critic agents."""

    config: ActorCriticConfig
    actions: mb.ContinuousActions
    actor: Actor
    head_count = 1

    def __init__(
        self, config: ActorCriticConfig, inputs: mb.Inputs, actions: mb.ActionSpec
    ) -> None:
        super().__init__(config, inputs, actions)
        self.actor = Actor(config, inputs, len(self.actions.low), self.head_count)

    def explore(self, latents: Tensor, progress: float, rng: np.random.Generator) -> Tensor:
        """Also mix in random actions while a continued actor is fixed.

        A trained actor's own actions are too alike for a critic to learn their effect.
        """
        actions = super().explore(latents, progress, rng)
        if progress >= self.actor_start:
            return actions
        is_random = torch.from_numpy(rng.random(len(latents)) < RANDOM_FRACTION).to(self.device)
        return mb.where_present(is_random, self.sample_random_actions(len(latents), rng), actions)

    def build_critic(self) -> Critic:
        """Build a newly initialized critic on the agent's device."""
        return Critic(self.config, self.inputs, self.actor.action_dim).to(self.device)

    def build_algorithm_kwargs(
        self, policy_type: type, forward_fn: Callable[..., Any] | None = None
    ) -> dict[str, Any]:
        """Return Tianshou's shared arguments. The policy calls `forward_fn(actor, latents)`."""
        from gymnasium.spaces import Box  # noqa: PLC0415

        from .tianshou_adapter import ActorAdapter, AdamFactory  # noqa: PLC0415

        config, space = self.config, Box(-1, 1, (self.actor.action_dim,))
        model = ActorAdapter(self.actor, forward_fn or type(self.actor).forward, config.precision)
        return {
            "policy": policy_type(actor=model, action_space=space, action_scaling=False),
            "policy_optim": AdamFactory(config.learning_rate),
            "critic": self.build_critic(),
            "critic_optim": AdamFactory(config.critic_learning_rate),
            "tau": config.tau,
            "gamma": config.discount,
            "n_step_return_horizon": config.n_step,
        }


class DeterministicActorCritic(ActorCritic):
    """Base class of DDPG and TD3, which explore with Ornstein-Uhlenbeck noise."""

    config: DeterministicConfig
    _noise: Tensor | float = 0.0

    def sample_actions(self, latents: Tensor, progress: float, rng: np.random.Generator) -> Tensor:
        """Add noise x <- (1 - theta) x + sigma N(0, 1), whose state persists across episodes."""
        actions: Tensor = self.actor(latents)
        noise = torch.from_numpy(rng.standard_normal(actions.shape, np.float32)).to(self.device)
        self._noise = (1 - self.config.noise_theta) * self._noise + self.config.noise * noise
        return (actions + self._noise).clamp(-1, 1)
