"""The Tianshou DQN and DDPG baselines, with Tianshou's collector, buffer and trainer."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tianshou.algorithm.modelfree.ddpg import DDPG, ContinuousDeterministicPolicy
from tianshou.algorithm.modelfree.dqn import DQN, DiscreteQLearningPolicy
from tianshou.algorithm.optim import LRSchedulerFactoryLinear, TorchOptimizerFactory
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.exploration import GaussianNoise
from tianshou.trainer import OffPolicyTrainer, OffPolicyTrainerParams
from torch import Tensor, nn

import modalbridge as mb

from .catalog import TIANSHOU_COLLECTION
from .shared import GreedyPolicy, LatentWorld, build_mlp


class VecEnvAdapter:
    """The vector env interface of Tianshou's collector, which here always steps every env."""

    is_async = False

    def __init__(self, world: LatentWorld) -> None:
        self.world, self.action_space = world, world.action_space

    def __len__(self) -> int:
        return self.world.count

    def reset(self, env_id: mb.Rows | None = None) -> tuple[Any, ...]:
        """Reset the envs in `env_id`, or all if None, and return (latents, infos)."""
        env_indices = self.world.env_indices if env_id is None else env_id
        return self.world.reset(env_indices), np.full(len(env_indices), {})

    def step(self, actions: NDArray[Any], env_indices: mb.Rows) -> tuple[Any, ...]:
        """Step every env and return (latents, reward, terminated, truncated, infos)."""
        if actions.dtype == np.float64:  # Tianshou's exploration noise upcasts them.
            actions = actions.astype(np.float32)
        return *self.world.step(actions), np.full(len(env_indices), {})


class _DuelingHead(nn.Module):
    def forward(self, output: Tensor) -> Tensor:
        value, advantages = output[:, :1], output[:, 1:]
        return value + advantages - advantages.mean(dim=1, keepdim=True)


class _Model(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, obs: Any, state: None = None, info: Any = None) -> tuple[Tensor, None]:
        return self.network(torch.as_tensor(obs)), None


class _Critic(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, obs: Any, act: Any) -> Any:
        parts = [torch.as_tensor(x, dtype=torch.float32) for x in (obs, act)]
        return self.network(torch.cat(parts, dim=1))


def _build_adam_factory(config: Any, learning_rate: float) -> TorchOptimizerFactory:
    factory = TorchOptimizerFactory(torch.optim.Adam, lr=learning_rate, fused=True)
    if config.anneal:  # Tianshou's schedulers step once per update.
        schedule = LRSchedulerFactoryLinear(1, config.steps - config.warm_up, config.update_every)
        factory.with_lr_scheduler_factory(schedule)
    return factory


def _build_training_function(
    algorithm: Any,
    config: Any,
    world: LatentWorld,
    seed: int,
    actor: nn.Module,
    training_fn: Callable[[int, int], None] | None = None,
) -> Callable[[], nn.Module]:
    np.random.seed(seed)  # Tianshou's exploration uses the global RNG.
    world.action_space.seed(seed)
    env: Any = VecEnvAdapter(world)
    buffer = VectorReplayBuffer(config.replay_capacity, world.count, random_seed=seed)
    collector: Any = Collector(
        algorithm, env, buffer, exploration_noise=True, raise_on_nan_in_buffer=False
    )
    collection = math.lcm(config.worlds, config.update_every, TIANSHOU_COLLECTION)
    settings = OffPolicyTrainerParams(
        training_collector=collector,
        max_epochs=1,
        epoch_num_steps=config.steps - config.warm_up,
        collection_step_num_env_steps=collection,
        batch_size=config.batch_size,
        update_step_num_gradient_steps_per_sample=1 / config.update_every,
        training_fn=training_fn,
        verbose=False,
        show_progress=False,
    )

    def run_training() -> nn.Module:
        collector.collect(n_step=config.warm_up, random=True, reset_before_collect=True)
        OffPolicyTrainer(algorithm, settings).run(reset_collectors=False)
        return actor

    return run_training


def prepare_dqn(recipe: mb.Recipe, seed: int, files: Mapping[str, Path]) -> Callable[[], nn.Module]:
    """Return a function that trains Tianshou's DQN with the settings of `recipe`."""
    config: Any = recipe.agent.config
    world = LatentWorld(recipe, seed, files)
    q_network = build_mlp(config, world.size, world.action_size + config.dueling)
    if config.dueling:
        q_network.append(_DuelingHead())
    policy = DiscreteQLearningPolicy(model=_Model(q_network), action_space=world.action_space)
    algorithm: Any = DQN(
        policy=policy,
        optim=_build_adam_factory(config, config.learning_rate),
        gamma=config.discount,
        n_step_return_horizon=config.n_step,
        target_update_freq=config.target_every,
        is_double=config.double,
        huber_loss_delta=config.huber_delta,
    )

    def set_epsilon(epoch: int, step: int) -> None:
        schedule = (
            [0, config.epsilon_share * config.steps],
            [config.epsilon_start, config.epsilon_end],
        )
        policy.set_eps_training(float(np.interp(config.warm_up + step, *schedule)))

    return _build_training_function(
        algorithm, config, world, seed, GreedyPolicy(q_network), set_epsilon
    )


def prepare_ddpg(
    recipe: mb.Recipe, seed: int, files: Mapping[str, Path]
) -> Callable[[], nn.Module]:
    """Return a function that trains Tianshou's DDPG with the settings of `recipe`."""
    config: Any = recipe.agent.config
    world = LatentWorld(recipe, seed, files)
    actor = build_mlp(config, world.size, world.action_size).append(nn.Tanh())
    model: Any = _Model(actor)
    algorithm = DDPG(
        policy=ContinuousDeterministicPolicy(
            actor=model,
            action_space=world.action_space,
            action_scaling=False,
            exploration_noise=GaussianNoise(sigma=config.noise),
        ),
        policy_optim=_build_adam_factory(config, config.learning_rate),
        critic=_Critic(build_mlp(config, world.size + world.action_size, 1)),
        critic_optim=_build_adam_factory(config, config.critic_learning_rate),
        tau=config.tau,
        gamma=config.discount,
        n_step_return_horizon=config.n_step,
    )
    return _build_training_function(algorithm, config, world, seed, actor)
