"""The `ppo` agent."""

from typing import ClassVar, Self

from pydantic import Field, model_validator

import modalbridge as mb

from ..config import LearnerConfig


class PPOConfig(LearnerConfig):
    """Proximal policy optimization on sequences, with per-task PopArt value normalization."""

    worlds: mb.Worlds = Field(default=64, description="Number of parallel environments.")
    hidden: mb.Layers = Field(default=[128], description="Hidden layer sizes of each MLP.")
    replay_size: ClassVar[int] = 0  # type: ignore[misc]
    horizon: int = Field(
        default=32, ge=1, le=10_000, description="Rollout length in agent steps per environment."
    )
    epochs: int = Field(default=3, ge=1, le=100, description="Training epochs per rollout.")
    batch_size: mb.BatchSize = Field(
        default=512, description="Transitions per minibatch, rounded to complete sequences."
    )
    gae_lambda: float = Field(default=0.95, ge=0, le=1, description="GAE trace decay (lambda).")
    clip: float = Field(
        default=0.2, gt=0, le=10, description="Clip the probability ratio to [1 - clip, 1 + clip]."
    )
    entropy: float = Field(default=0.01, ge=0, le=100, description="Entropy bonus coefficient.")
    value_weight: float = Field(default=0.5, gt=0, le=100, description="Value loss coefficient.")
    max_gradient: float = Field(default=0.5, gt=0, description="Maximum gradient L2 norm.")
    popart_rate: float = Field(
        default=0.03, ge=0, le=1, description="Step size of PopArt's statistics. 0 disables PopArt."
    )

    source_agents = frozenset({"bc"})
    trains_jointly: ClassVar[bool] = True

    @model_validator(mode="after")
    def _check_update_schedule(self) -> Self:
        if self.steps < (rollout_size := self.worlds * self.horizon):
            raise mb.SettingError(
                "steps",
                f"{self.steps:,} is less than worlds * horizon = {rollout_size:,}, so no update "
                "would run. Increase steps, or reduce worlds or horizon.",
            )
        if min(rollout_size, self.batch_size) < 2:
            raise mb.SettingError(
                "batch_size", "advantage normalization needs batch_size and worlds * horizon >= 2."
            )
        return self

    @property
    def window(self) -> int:
        """The length of a training sequence, in agent steps."""
        return self.horizon

    @property
    def replay_capacity(self) -> int:
        """Two rollouts, because a frame replay holds fewer transitions when episodes are short."""
        return 2 * (self.horizon + 1) * self.worlds


@mb.hookimpl
def register_agents(register: mb.Register) -> None:
    """Register the `ppo` agent."""
    register("ppo", PPOConfig, f"{__name__}.agent:PPO")
