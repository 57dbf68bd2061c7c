"""TD3 (Fujimoto, van Hoof and Meger, 2018)."""

from typing import Any

from ..actor_critic import DeterministicActorCritic
from . import TD3Config


class TD3(DeterministicActorCritic):
    """Twin delayed DDPG agent."""

    config: TD3Config

    def build_algorithm(self) -> Any:
        """Build Tianshou's TD3 algorithm around this agent's actor."""
        from .. import tianshou_adapter as adapter  # noqa: PLC0415

        return adapter.TD3(
            **self.build_algorithm_kwargs(adapter.DeterministicPolicy),
            critic2=self.build_critic(),
            policy_noise=self.config.target_noise,
            noise_clip=self.config.noise_clip,
            update_actor_freq=self.config.actor_every,
        )
