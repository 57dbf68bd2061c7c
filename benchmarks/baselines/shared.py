"""The vectorized latent environment and the networks that the DQN and DDPG baselines share."""

from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor, nn

import modalbridge as mb
from modalbridge.data.actions import to_world_actions
from modalbridge.utils.seeds import SeedPurpose, get_episode_seeds

Latents = NDArray[np.float32]
BoolArray = NDArray[np.bool_]


class LatentWorld:
    """A vectorized world observed through a frozen encoder, with modalbridge's episode seeds.

    A step is one agent step in every env and one encoder pass. Actions use the agent's range.
    """

    def __init__(self, recipe: mb.Recipe, seed: int, files: Mapping[str, Path]) -> None:
        self.count = recipe.agent.config.worlds
        self.env_indices = np.arange(self.count)
        self._world: mb.World = recipe.world.build(self.count)
        self._perception = mb.load_encoder(files["run"])
        self._modalities = recipe.protocol.config.train
        self._sensors = set(self._perception.get_sensor_names(self._modalities).values())
        self._state = self._perception.create_initial_state(self.count, self._modalities)
        self._seeds = iter(get_episode_seeds(seed, SeedPurpose.AGENT))
        self.size, actions = self._perception.inputs.size, self._world.spec.actions
        self.observation_space = spaces.Box(-np.inf, np.inf, (self.size,))
        self.action_space: spaces.Space[Any]
        if isinstance(actions, mb.DiscreteActions):
            self.action_space, self.action_size = spaces.Discrete(actions.count), actions.count
        else:
            self.action_size = len(actions.low)
            self.action_space = spaces.Box(-1, 1, (self.action_size,))

    @torch.no_grad()
    def reset(self, env_indices: mb.Rows) -> Latents:
        """Reset the envs in `env_indices` and return their first latents [envs, latent]."""
        self._world.reset(env_indices, np.fromiter(islice(self._seeds, len(env_indices)), np.int64))
        state = self._push_observations(
            env_indices, self._perception.create_initial_state(len(env_indices), self._modalities)
        )
        latents: Latents = self._perception(state).numpy()
        return latents

    @torch.no_grad()
    def step(
        self, agent_actions: NDArray[Any]
    ) -> tuple[Latents, NDArray[np.float64], BoolArray, BoolArray]:
        """Return (latents, reward, terminated, truncated). An ended env keeps its last latent."""
        world, env_indices, reward = self._world, self.env_indices, np.zeros(self.count)
        actions = to_world_actions(world.spec.actions, torch.from_numpy(agent_actions)).numpy()
        terminated, truncated = np.zeros((2, self.count), bool)
        for _ in range(world.config.action_repeat):
            outcome = world.step(env_indices, actions[env_indices])
            state = self._state
            if len(env_indices) < self.count:
                state = {
                    key: x.index_select(0, torch.from_numpy(env_indices))
                    for key, x in state.items()
                }
            self._push_observations(env_indices, state)
            reward[env_indices] += outcome.reward
            terminated[env_indices] = outcome.terminated
            truncated[env_indices] = outcome.truncated & ~outcome.terminated
            if not len(env_indices := env_indices[~(outcome.terminated | outcome.truncated)]):
                break
        return self._perception(self._state).numpy(), reward, terminated, truncated

    def _push_observations(
        self, env_indices: mb.Rows, state: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        observations = {
            name: torch.from_numpy(self._world.read(name, env_indices)) for name in self._sensors
        }
        present = dict.fromkeys(observations, torch.ones(len(env_indices), dtype=torch.bool))
        state = self._perception.observe(observations, present, state)
        if len(env_indices) == self.count:
            self._state = state
        else:
            for key, value in state.items():
                self._state[key].index_copy_(0, torch.from_numpy(env_indices), value)
        return state

    def close(self) -> None:
        """Close the underlying world."""
        self._world.close()


def build_mlp(config: Any, input_size: int, output_size: int) -> nn.Sequential:
    """Build an MLP with the hidden sizes, norm and activation of the agent `config`."""
    return mb.MLP(
        input_size, config.hidden, output_size, norm=config.norm, activation=config.activation
    )


class GreedyPolicy(nn.Module):
    """A policy that selects the argmax of `q_network`."""

    def __init__(self, q_network: nn.Module) -> None:
        super().__init__()
        self.q_network = q_network

    def forward(self, latents: Tensor) -> Tensor:
        """Return the greedy action index for each of `latents`."""
        q_values: Tensor = self.q_network(latents)
        return q_values.argmax(dim=1)
