"""The `sac` agent."""

from pydantic import Field

import modalbridge as mb

from ..config import ActorCriticConfig


class SACConfig(ActorCriticConfig):
    """Soft actor-critic, for continuous actions."""

    alpha: float | None = Field(
        default=None,
        gt=0,
        le=1e12,
        description="Entropy coefficient in env reward units. Default: 0.2 in normalized units.",
    )
    tune_alpha: bool = Field(
        default=True, description="Learn alpha, with target entropy -1 nat per action dimension."
    )


@mb.hookimpl
def register_agents(register: mb.Register) -> None:
    """Register the `sac` agent."""
    register("sac", SACConfig, f"{__name__}.agent:SAC")
