"""The config of a student's RL fine-tuning."""

from math import ceil
from typing import Self

from pydantic import Field, model_validator

from ..utils.errors import SettingError
from .models import BatchSize, Config, Layers, Steps, Worlds


class FinetuneConfig(Config):
    """PPO fine-tuning of a student, with a critic that also observes the teacher's modalities."""

    steps: Steps = Field(default=100_000, description="Agent steps, over all environments.")
    worlds: Worlds = Field(default=16, description="Number of parallel environments.")
    horizon: int = Field(
        default=32, ge=2, le=10_000, description="Rollout length in agent steps per environment."
    )
    epochs: int = Field(default=3, ge=1, le=100, description="Training epochs per rollout.")
    batch_size: BatchSize = Field(
        default=256, description="Agent steps per minibatch, in whole rollouts with a memory."
    )
    learning_rate: float = Field(
        default=2e-4, gt=0, le=1, description="The student's initial learning rate. It decays to 0."
    )
    discount: float = Field(default=0.99, ge=0, le=1, description="Discount factor (gamma).")
    gae_lambda: float = Field(default=0.9, ge=0, le=1, description="GAE trace decay (lambda).")
    clip: float = Field(
        default=0.2, gt=0, le=10, description="Clip the probability ratio to [1 - clip, 1 + clip]."
    )
    entropy: float = Field(default=0, ge=0, le=100, description="Entropy bonus coefficient.")
    noise: float = Field(
        default=0.2, gt=0, le=10, description="Exploration noise std, for actions in [-1, 1]."
    )
    imitation_weight: float = Field(
        default=0.5, ge=0, le=1e6, description="Initial weight of the imitation loss."
    )
    imitation_fraction: float = Field(
        default=0.5, gt=0, le=1, description="Fraction of `steps` over which it decays to 0."
    )
    critic_hidden: Layers = Field(default=[256, 256], description="The critic's layer sizes.")
    critic_learning_rate: float = Field(
        default=1e-3, gt=0, le=1, description="The critic's learning rate."
    )
    critic_warm_up: int = Field(
        default=10_000,
        ge=0,
        description="First agent steps, at most half of `steps`, in which only the critic learns.",
    )

    @model_validator(mode="after")
    def _check_rollout_size(self) -> Self:
        if self.steps < (minimum := 2 * self.rollout_size):
            problem = f"{self.steps:,} is less than two rollouts of worlds * horizon, {minimum:,}."
            raise SettingError("steps", f"{problem} Increase it, or reduce worlds or horizon.")
        return self

    @property
    def rollout_size(self) -> int:
        """The agent steps per rollout."""
        return self.worlds * self.horizon

    @property
    def rollout_count(self) -> int:
        """The number of whole rollouts in `steps`."""
        return self.steps // self.rollout_size

    @property
    def warm_up_count(self) -> int:
        """The number of rollouts on which only the critic learns."""
        return min(ceil(self.critic_warm_up / self.rollout_size), self.rollout_count // 2)

    @property
    def labeled_rollout_count(self) -> int:
        """The number of rollouts, from the first, that the teacher labels."""
        count = ceil(self.imitation_fraction * (self.rollout_count - self.warm_up_count))
        return self.warm_up_count + count if self.imitation_weight else 0
