"""The `td3` agent."""

from pydantic import Field

import modalbridge as mb

from ..config import DeterministicConfig


class TD3Config(DeterministicConfig):
    """DDPG with twin critics, smoothed targets and a delayed actor, for continuous actions."""

    target_noise: float = Field(default=0.2, ge=0, le=10, description="Target policy noise std.")
    noise_clip: float = Field(default=0.5, gt=0, le=10, description="Target noise clip range.")
    actor_every: int = Field(default=2, ge=1, description="Critic updates per actor update.")


@mb.hookimpl
def register_agents(register: mb.Register) -> None:
    """Register the `td3` agent."""
    register("td3", TD3Config, f"{__name__}.agent:TD3")
