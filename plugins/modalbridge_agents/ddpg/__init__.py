"""The `ddpg` agent."""

import modalbridge as mb

from ..config import DeterministicConfig


class DDPGConfig(DeterministicConfig):
    """Deep deterministic policy gradient, for continuous actions."""


@mb.hookimpl
def register_agents(register: mb.Register) -> None:
    """Register the `ddpg` agent."""
    register("ddpg", DDPGConfig, f"{__name__}.agent:DDPG")
