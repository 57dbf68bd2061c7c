"""SAC (Haarnoja et al., 2018). At inference the action is the tanh of the Gaussian's mean."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

import modalbridge as mb

from ..actor_critic import Actor, ActorCritic
from . import SACConfig

LOG_STD_RANGE = -5, 2
DEFAULT_ALPHA = 0.2
# For a trained actor whose alpha was not saved. A high one would make it random again.
CONTINUED_ALPHA = 0.02


def compute_mean_and_std(actor: Actor, latents: Tensor) -> tuple[Tensor, Tensor]:
    """Return the pre-tanh Gaussian's mean and std for `latents`, each [batch, action_dim]."""
    mean, log_std = actor.compute_heads(latents)
    return mean, log_std.clamp(*LOG_STD_RANGE).exp()


class SAC(ActorCritic):
    """Soft actor-critic agent."""

    config: SACConfig
    head_count = 2

    def build_algorithm(self) -> Any:
        """Build Tianshou's SAC algorithm around this agent's actor."""
        from .. import tianshou_adapter as adapter  # noqa: PLC0415

        config = self.config
        default = CONTINUED_ALPHA if self.is_continued and config.tune_alpha else DEFAULT_ALPHA
        initial, factory = config.alpha or default, adapter.AdamFactory(config.learning_rate)
        with self.device:
            alpha = (
                adapter.AutoAlpha(-self.actor.action_dim, math.log(initial), factory)
                if config.tune_alpha
                else adapter.FixedAlpha(initial)
            )
        kwargs = self.build_algorithm_kwargs(adapter.SACPolicy, compute_mean_and_std)
        return adapter.SAC(**kwargs, critic2=self.build_critic(), alpha=alpha)

    def update(self, replay: mb.Replay, rng: np.random.Generator) -> Mapping[str, float]:
        """Convert a configured `alpha` to the current unit of `replay`'s rewards, and update."""
        if self.config.alpha is not None:
            self.learner.algorithm.alpha.reward_unit.fill_(replay.reward_unit)
        return super().update(replay, rng)

    def sample_actions(self, latents: Tensor, progress: float, rng: np.random.Generator) -> Tensor:
        """Sample actions for `latents` from the tanh-squashed Gaussian policy."""
        mean, std = compute_mean_and_std(self.actor, latents)
        noise = torch.from_numpy(rng.standard_normal(mean.shape, np.float32)).to(self.device)
        return (mean + std * noise).tanh()
