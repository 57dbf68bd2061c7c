"""DDPG (Lillicrap et al., 2016)."""

from typing import Any

from ..actor_critic import DeterministicActorCritic


class DDPG(DeterministicActorCritic):
    """Deep deterministic policy gradient agent."""

    def build_algorithm(self) -> Any:
        """Build Tianshou's DDPG algorithm around this agent's actor."""
        from .. import tianshou_adapter as adapter  # noqa: PLC0415

        return adapter.DDPG(**self.build_algorithm_kwargs(adapter.DeterministicPolicy))
