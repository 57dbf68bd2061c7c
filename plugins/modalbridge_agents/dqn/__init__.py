"""The `dqn` agent."""

from typing import ClassVar

from pydantic import Field

import modalbridge as mb

from ..config import OffPolicyConfig

MAX_ACTION_COUNT = 4096


class DQNConfig(OffPolicyConfig):
    """Double, dueling, n-step deep Q-learning, for discrete or discretized actions."""

    double: bool = Field(default=True, description="Use double Q-learning targets.")
    dueling: bool = Field(default=True, description="Use separate value and advantage outputs.")
    target_every: int = Field(default=24, ge=1, description="Updates per target network copy.")
    huber_delta: float = Field(default=1, gt=0, description="Threshold of the Huber loss.")
    epsilon_start: float = Field(default=1, ge=0, le=1, description="Initial exploration rate.")
    epsilon_end: float = Field(default=0.02, ge=0, le=1, description="Final exploration rate.")
    epsilon_share: float = Field(
        default=0.1, gt=0, le=1, description="Fraction of training over which epsilon decays."
    )

    levels: int | None = Field(
        default=None,
        ge=2,
        le=MAX_ACTION_COUNT,
        description="Discretize continuous actions into this many evenly spaced values per axis.",
    )
    async_updates: bool = Field(
        default=True,
        description="Run each agent step's updates during the next one, on another thread if "
        "possible, so the policy that acts is one agent step stale. If false, they run before the "
        "next action is chosen. Applies only on a frozen latent without a jointly trained memory.",
    )

    actor_keys = OffPolicyConfig.actor_keys | {"dueling", "levels"}
    action_kind: ClassVar[str] = "discrete"
    trains_jointly: ClassVar[bool] = True

    @property
    def learns_meanwhile(self) -> bool:  # type: ignore[override]
        """The value of `async_updates`."""
        return self.async_updates

    def check(self, actions: mb.ActionSpec) -> None:
        """Raise `SettingError` unless `actions` are discrete or `levels` can discretize them."""
        if self.levels is None:
            super().check(actions)
        elif isinstance(actions, mb.DiscreteActions):
            raise mb.SettingError("levels", "the world's actions are discrete. Remove this key.")
        elif (count := self.levels ** len(actions.low)) > MAX_ACTION_COUNT:
            raise mb.SettingError(
                "levels",
                f"{self.levels} levels per axis yield {count:,} actions, above the maximum of "
                f"{MAX_ACTION_COUNT:,}. Reduce levels, or use ddpg, td3 or sac.",
            )


@mb.hookimpl
def register_agents(register: mb.Register) -> None:
    """Register the `dqn` agent."""
    register("dqn", DQNConfig, f"{__name__}.agent:DQN")
