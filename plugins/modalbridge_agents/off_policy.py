"""The exploration and update schedule of off-policy agents. Tianshou computes the updates."""

from abc import abstractmethod
from collections.abc import Mapping
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor, nn

import modalbridge as mb

from .config import OffPolicyConfig

if TYPE_CHECKING:
    from .tianshou_adapter import Learner


class OffPolicyAgent(mb.Agent):
    """Base class of agents that learn from n-step transitions sampled from a replay buffer."""

    config: OffPolicyConfig
    learner: Learner

    @abstractmethod
    def build_algorithm(self) -> Any:
        """Build Tianshou's algorithm. Import the adapter here: inference does not need it."""

    @abstractmethod
    def sample_actions(self, latents: Tensor, progress: float, rng: np.random.Generator) -> Tensor:
        """Return the actor's actions for `latents` with exploration noise drawn from `rng`."""

    def build_learner(self) -> Learner:
        """Build the learner that runs the updates of `build_algorithm()`."""
        from .tianshou_adapter import Learner  # noqa: PLC0415

        return Learner(self, self.build_algorithm())

    def begin(self, replay: mb.Replay) -> None:
        """Create the learner before training starts."""
        self.learner = self.build_learner()

    def list_training_modules(self) -> dict[str, nn.Module]:
        """Return Tianshou's algorithm, which holds the critics, their targets and SAC's alpha."""
        return {"algorithm": self.learner.algorithm}

    def sample_random_actions(self, count: int, rng: np.random.Generator) -> Tensor:
        """Sample `count` uniformly random actions on the agent's device."""
        return mb.random_actions(self.actions, count, rng).to(self.device)

    def preprocess_transitions(self, transitions: mb.Transitions) -> mb.Transitions:
        """Convert `transitions` to the learner's format. The default is the identity."""
        return transitions

    def update(self, replay: mb.Replay, rng: np.random.Generator) -> Mapping[str, float]:
        """Take one gradient step on a minibatch from `replay` and return the losses by name."""
        config = self.config
        with replay.sampling(config.batch_size, config.n_step, config.discount, rng) as transitions:
            return self.learner.update(self.preprocess_transitions(transitions))

    def explore(self, latents: Tensor, progress: float, rng: np.random.Generator) -> Tensor:
        """Return random actions during a new agent's `warm_up`, and otherwise noisy actions."""
        if not self.is_continued and progress < self.config.warm_up / self.config.steps:
            return self.sample_random_actions(len(latents), rng)
        with mb.autocast(self.config.precision):
            return self.sample_actions(latents, progress, rng)

    def learn(
        self, replay: mb.Replay, progress: float, rng: np.random.Generator
    ) -> Mapping[str, float]:
        """Run the updates due since the previous agent step and return their mean losses."""
        config = self.config
        completed, due = (
            max(added - config.warm_up, 0) // config.update_every
            for added in (replay.added - replay.worlds, replay.added)
        )
        if completed == due:
            return {}
        self.learner.scale_learning_rates(1 - progress if config.anneal else 1)
        updates = [self.update(replay, rng) for _ in range(due - completed)]
        names = dict.fromkeys(name for losses in updates for name in losses)
        return {key: fmean(losses[key] for losses in updates if key in losses) for key in names}
