"""The base class of agent plugins that learn from action labels."""

from abc import abstractmethod
from collections.abc import Mapping

import numpy as np
from torch import Tensor

from ..config.models import StudentConfig
from ..data.replay import Replay
from ..utils.errors import InputError
from .agent import Agent


class Student(Agent):
    """An agent that supplies an actor and an imitation loss. The core owns the training loop."""

    config: StudentConfig

    @abstractmethod
    def predict(self, latents: Tensor) -> Tensor:
        """Return the differentiable float32 output for `latents` [batch, inputs.size].

        It is logits [batch, action_count], or actions [batch, action_dim] before any clamping to
        [-1, 1]. RL fine-tuning samples around it.
        """

    @abstractmethod
    def compute_losses(self, latents: Tensor, labels: Tensor) -> Tensor:
        """Return the float32 imitation loss of each of `latents`, [batch].

        `labels` are agent actions or, for discrete actions, probabilities [batch, action_count].
        If `config.chunk` exceeds 1, they are agent actions [batch, chunk, ...].
        This may run under bfloat16 autocast.
        """

    def predict_chunk(self, latents: Tensor) -> Tensor:
        """Return the agent actions of the next `config.chunk` agent steps, [batch, chunk, ...]."""
        actions: Tensor = self.actor(latents)
        return actions[:, None]

    def explore(self, latents: Tensor, progress: float, rng: np.random.Generator) -> Tensor:
        """Return the actor's deterministic actions for `latents`."""
        actions: Tensor = self.actor(latents)
        return actions

    def learn(
        self, replay: Replay, progress: float, rng: np.random.Generator
    ) -> Mapping[str, float]:
        """Raise `InputError`, because `replay` has no action labels."""
        raise InputError(f"{type(self).__name__} learns from labels. Use mb.train_student.")
