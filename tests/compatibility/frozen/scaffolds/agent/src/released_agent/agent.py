"""The learner. The core plays the worlds and fills the replay, and saves only `actor`."""

from collections.abc import Mapping
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor, nn

import modalbridge as mb

from . import ReleasedAgentConfig


class Greedy(nn.Module):
    def __init__(self, values: nn.Module) -> None:
        super().__init__()
        self.values = values

    def forward(self, latents: Tensor) -> Tensor:
        return self.values(latents).argmax(dim=1)


class ReleasedAgentAgent(mb.Agent):
    config: ReleasedAgentConfig

    def __init__(
        self,
        config: ReleasedAgentConfig,
        inputs: mb.Inputs,
        actions: mb.DiscreteActions,
    ) -> None:
        super().__init__(config, inputs, actions)
        trunk, width = inputs.trunk()
        self.values = nn.Sequential(trunk, mb.MLP(width, config.hidden, actions.count))
        self.target = deepcopy(self.values).requires_grad_(False)
        self.actor = Greedy(self.values)

    def begin(self, replay: mb.Replay) -> None:
        self.optimiser = torch.optim.Adam(self.values.parameters(), self.config.learning_rate)

    def explore(self, latents: Tensor, progress: float, rng: np.random.Generator) -> Tensor:
        chance = max(1 - 5 * progress, self.config.epsilon)
        wanders = torch.from_numpy(rng.random(len(latents)) < chance)
        random = mb.random_actions(self.actions, len(latents), rng)
        return torch.where(wanders, random, self.actor(latents).cpu())

    def learn(
        self, replay: mb.Replay, progress: float, rng: np.random.Generator
    ) -> Mapping[str, float]:
        config = self.config
        sample = replay.sample(config.batch_size, config.n_step, config.discount, rng)
        goal = sample.reward + sample.bootstrap * self.target(sample.next_latent).amax(dim=1)
        value = self.values(sample.latent).gather(1, sample.action[:, None])[:, 0]
        loss = nn.functional.smooth_l1_loss(value, goal)
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()
        for slow, fast in zip(self.target.parameters(), self.values.parameters(), strict=True):
            slow.lerp_(fast.detach(), config.tau)
        return {"loss": loss.item()}
