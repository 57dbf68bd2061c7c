"""The Stable-Baselines3 DQN and DDPG baselines."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from stable_baselines3 import DDPG, DQN
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.dqn.policies import DQNPolicy
from stable_baselines3.td3.policies import TD3Policy
from torch import nn

import modalbridge as mb

from .shared import GreedyPolicy, Latents, LatentWorld, build_mlp


class VecEnvAdapter(VecEnv):
    """A Stable-Baselines3 `VecEnv` over a `LatentWorld`."""

    def __init__(self, world: LatentWorld) -> None:
        self.world = world
        super().__init__(world.count, world.observation_space, world.action_space)

    def reset(self) -> Latents:
        """Reset all envs and return their latents."""
        return self.world.reset(self.world.env_indices)

    def step_async(self, actions: NDArray[Any]) -> None:
        """Store `actions` for `step_wait`."""
        self._actions = actions

    def step_wait(self) -> Any:
        """Step all envs, reset those that ended, and return (latents, reward, done, infos)."""
        latents, reward, terminated, truncated = self.world.step(self._actions)
        done = terminated | truncated
        infos: list[dict[str, Any]] = [{}] * self.num_envs
        if len(ended := np.flatnonzero(done)):
            for index, last in zip(ended, latents[ended], strict=True):
                infos[index] = {
                    "terminal_observation": last,
                    "TimeLimit.truncated": truncated[index],
                }
            latents[ended] = self.world.reset(ended)
        return latents, reward, done, infos

    def close(self) -> None:
        """Close the underlying world."""
        self.world.close()

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        """Return None for each env. Stable-Baselines3 only requests `render_mode`."""
        return [None] * self.num_envs

    def _raise_unsupported(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("VecEnvAdapter does not expose individual envs.")

    set_attr = env_method = env_is_wrapped = _raise_unsupported


def _build_common_kwargs(config: Any, env: VecEnvAdapter, seed: int) -> dict[str, Any]:
    lr = config.learning_rate
    return {
        "env": env,
        "learning_rate": LinearSchedule(lr, 0, 1) if config.anneal else lr,
        "buffer_size": config.replay_capacity,
        "learning_starts": config.warm_up,
        "batch_size": config.batch_size,
        "gamma": config.discount,
        "n_steps": config.n_step,
        "train_freq": max(config.update_every // config.worlds, 1),
        "gradient_steps": max(config.worlds // config.update_every, 1),
        "policy_kwargs": {"optimizer_kwargs": {"fused": True}},
        "seed": seed,
        "device": "cpu",
    }


def _build_training_function(
    model: OffPolicyAlgorithm, steps: int, actor: nn.Module
) -> Callable[[], nn.Module]:
    model.set_logger(Logger(None, []))

    def run_training() -> nn.Module:
        model.learn(steps, log_interval=None)  # type: ignore[arg-type]
        return actor

    return run_training


def prepare_dqn(recipe: mb.Recipe, seed: int, files: Mapping[str, Path]) -> Callable[[], nn.Module]:
    """Return a function that trains Stable-Baselines3's DQN with the settings of `recipe`."""
    config: Any = recipe.agent.config
    world = LatentWorld(recipe, seed, files)

    class CustomMlpPolicy(DQNPolicy):
        def make_q_net(self) -> Any:
            network = super().make_q_net()
            network.q_net = build_mlp(config, world.size, world.action_size)
            return network

    model = DQN(
        CustomMlpPolicy,
        **_build_common_kwargs(config, VecEnvAdapter(world), seed),
        target_update_interval=config.target_every * config.update_every,
        exploration_fraction=config.epsilon_share,
        exploration_initial_eps=config.epsilon_start,
        exploration_final_eps=config.epsilon_end,
        max_grad_norm=math.inf,
    )
    return _build_training_function(model, config.steps, GreedyPolicy(model.q_net.q_net))


def prepare_ddpg(
    recipe: mb.Recipe, seed: int, files: Mapping[str, Path]
) -> Callable[[], nn.Module]:
    """Return a function that trains Stable-Baselines3's DDPG with the settings of `recipe`."""
    config: Any = recipe.agent.config
    world = LatentWorld(recipe, seed, files)

    class CustomMlpPolicy(TD3Policy):
        def make_actor(self, features_extractor: Any = None) -> Any:
            actor = super().make_actor(features_extractor)
            actor.mu = build_mlp(config, world.size, world.action_size).append(nn.Tanh())
            return actor

        def make_critic(self, features_extractor: Any = None) -> Any:
            critic = super().make_critic(features_extractor)
            critic.qf0 = critic.q_networks[0] = build_mlp(config, world.size + world.action_size, 1)
            return critic

    noise = NormalActionNoise(np.zeros(world.action_size), np.full(world.action_size, config.noise))
    model = DDPG(
        CustomMlpPolicy,
        **_build_common_kwargs(config, VecEnvAdapter(world), seed),
        tau=config.tau,
        action_noise=noise,
    )
    return _build_training_function(model, config.steps, model.actor.mu)
