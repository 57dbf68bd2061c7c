"""Config classes that several agents share."""

from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

import modalbridge as mb


class LearnerConfig(mb.AgentConfig):
    """Network and optimizer settings of all built-in agents."""

    hidden: mb.Layers = Field(default=[256, 256], description="Hidden layer sizes of each MLP.")
    norm: Literal["layer", "none"] = Field(default="layer", description="Hidden layer norm.")
    activation: mb.Activation = Field(default="silu", description="Hidden layer activation.")
    discount: float = Field(default=0.99, ge=0, le=1, description="Discount factor (gamma).")
    learning_rate: float = Field(default=1e-3, gt=0, le=1, description="Initial learning rate.")
    anneal: bool = Field(default=True, description="Decay the learning rates linearly to 0.")

    actor_keys = frozenset({"hidden", "norm", "activation", "normalize_rewards"})


class OffPolicyConfig(LearnerConfig):
    """Replay sampling and update schedule of the off-policy agents."""

    n_step: int = Field(default=5, ge=1, le=1000, description="Horizon of the n-step return.")
    batch_size: mb.BatchSize = Field(default=512, description="Transitions per minibatch.")
    update_every: int = Field(default=128, ge=1, description="Agent steps per gradient update.")
    warm_up: int = Field(
        default=10_000, ge=0, description="Agent steps with random actions before the first update."
    )

    action_kind: ClassVar[str]

    @model_validator(mode="after")
    def _check_update_schedule(self) -> Self:
        if self.steps < (minimum := self.warm_up + self.update_every):
            raise mb.SettingError(
                "steps",
                f"{self.steps:,} is less than warm_up + update_every = {minimum:,}, so no update "
                "would run. Increase steps, or reduce warm_up or update_every.",
            )
        if self.replay_size < (minimum := self.worlds * self.n_step):
            raise mb.SettingError(
                "replay_size",
                f"{self.replay_size:,} cannot hold n_step={self.n_step} transitions for each of "
                f"worlds={self.worlds:,} environments. Set it to at least {minimum:,}.",
            )
        return self

    @property
    def first_update_step(self) -> int:
        """The value of `warm_up`."""
        return self.warm_up

    def check(self, actions: mb.ActionSpec) -> None:
        """Raise `SettingError` unless `actions.kind` equals `action_kind`."""
        if actions.kind != self.action_kind:
            hints = {"discrete": "dqn or ppo", "continuous": "ddpg, td3, sac or dqn with `levels`"}
            raise mb.SettingError(
                "type",
                f"this agent needs {self.action_kind} actions, but the world's are {actions.kind}. "
                f"Set type to a compatible agent, such as {hints[actions.kind]}.",
            )


class ActorCriticConfig(OffPolicyConfig):
    """Settings of the off-policy actor-critic agents: DDPG, TD3 and SAC."""

    steps: mb.Steps = Field(default=150_000, description="Total agent steps over all envs.")
    worlds: mb.Worlds = Field(default=32, description="Number of parallel environments.")
    hidden: mb.Layers = Field(default=[128, 128], description="Hidden layer sizes of each MLP.")
    n_step: int = Field(default=3, ge=1, le=1000, description="Horizon of the n-step return.")
    activation: mb.Activation = Field(default="relu", description="Hidden layer activation.")
    batch_size: mb.BatchSize = Field(default=256, description="Transitions per minibatch.")
    update_every: int = Field(default=16, ge=1, description="Agent steps per gradient update.")
    warm_up: int = Field(
        default=2000, ge=0, description="Agent steps with random actions before the first update."
    )
    precision: mb.Precision = Field(
        default="float32", description="Compute dtype. At Q = -300, bfloat16's resolution is 2."
    )
    critic_learning_rate: float = Field(
        default=2e-3, gt=0, le=1, description="Initial learning rate of the critics."
    )
    tau: float = Field(default=0.03, gt=0, le=1, description="Polyak averaging coefficient.")

    action_kind: ClassVar[str] = "continuous"


class DeterministicConfig(ActorCriticConfig):
    """Settings of the deterministic-policy agents, DDPG and TD3, including exploration noise."""

    noise: float = Field(
        default=0.2, ge=0, le=10, description="Exploration noise std, for actions in [-1, 1]."
    )
    noise_theta: float = Field(
        default=1, gt=0, le=1, description="Ornstein-Uhlenbeck mean reversion. 1 is white noise."
    )
