"""PPO (Schulman et al., 2017), with sequence minibatches: Tianshou's would shuffle time steps."""

from collections.abc import Mapping
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import modalbridge as mb

from . import PPOConfig
from .networks import StochasticActor, TaskCritic

if TYPE_CHECKING:
    from ..tianshou_adapter import Learner

# For a forward pass with fewer multiplications, casting to bfloat16 costs more than it saves.
MIN_AUTOCAST_OPS = 2**21


class PPO(mb.Agent):
    """Proximal policy optimization agent that trains on minibatches of sequences."""

    config: PPOConfig
    actor: StochasticActor
    critic: TaskCritic
    learner: Learner

    def __init__(self, config: PPOConfig, inputs: mb.Inputs, actions: mb.ActionSpec) -> None:
        super().__init__(config, inputs, actions)
        self.actor = StochasticActor(config, inputs, actions)
        self._parameter_count = sum(p.numel() for p in self.actor.parameters())

    def begin(self, replay: mb.Replay) -> None:
        """Create the learner and a critic with one output per task in `replay`."""
        from gymnasium.spaces import Discrete  # noqa: PLC0415

        from .. import tianshou_adapter as adapter  # noqa: PLC0415 (not needed for inference)

        config, task_count = self.config, int(replay.tasks.max()) + 1
        self.critic = TaskCritic(config, self.inputs, task_count).to(self.device)
        model = adapter.ActorAdapter(self.actor, type(self.actor).compute_params, config.precision)
        policy = adapter.StochasticPolicy(
            actor=model,  # type: ignore[arg-type]
            dist_fn=self.actor.build_distribution,
            action_space=Discrete(1),  # Unused: Tianshou never selects actions here.
            action_scaling=False,
        )
        algorithm = adapter.PPO(
            policy=policy,
            critic=adapter.CriticAdapter(self.critic),
            optim=adapter.AdamFactory(config.learning_rate),
            eps_clip=config.clip,
            vf_coef=config.value_weight,
            ent_coef=config.entropy,
            max_grad_norm=config.max_gradient,
        )
        self.learner = adapter.Learner(self, algorithm)

    def load_actor(self, source: mb.Agent) -> None:
        """Copy the actor of `source`, a PPO or behavior cloning agent."""
        weights = source.actor.state_dict()
        if isinstance(source, mb.Student):
            weights = self.actor.convert_cloned_weights(weights, source.config.chunk)
        self.actor.load_state_dict(weights)

    def explore(self, latents: Tensor, progress: float, rng: np.random.Generator) -> Tensor:
        """Sample actions for `latents` from the policy distribution."""
        precision = self.config.precision
        small = precision == "auto" and len(latents) * self._parameter_count < MIN_AUTOCAST_OPS
        with mb.autocast("float32" if small else precision):
            return self.actor.sample_actions(latents, rng)

    def action_probabilities(self, latents: Tensor) -> Tensor | None:
        """Return probabilities [batch, actions] for `latents`, or None for continuous actions."""
        return self.actor.compute_params(latents).softmax(dim=1) if self.actor.discrete else None

    def learn(
        self, replay: mb.Replay, progress: float, rng: np.random.Generator
    ) -> Mapping[str, float]:
        """Train on the latest rollout every `horizon` steps and return the mean losses."""
        config = self.config
        if replay.added // replay.worlds % config.horizon:
            return {}
        self.learner.scale_learning_rates(1 - progress if config.anneal else 1)
        indices, updates = replay.latest(config.horizon), []
        count = min(max(indices.size // config.batch_size, 1), len(indices))
        targets = self.compute_targets(replay, np.array_split(indices, count))
        for _ in range(config.epochs):
            for envs in np.array_split(rng.permutation(len(indices)), count):
                with replay.learning_from(indices[envs]) as latents:
                    batch = {name: target[envs].flatten(0, 1) for name, target in targets.items()}
                    updates.append(self.learner.update_on_policy(latents.flatten(0, 1), **batch))
        return {name: fmean(losses[name] for losses in updates) for name in updates[0]}

    @torch.no_grad()
    def compute_targets(
        self, replay: mb.Replay, chunks: list[NDArray[np.int64]]
    ) -> dict[str, Tensor]:
        """Update PopArt's statistics and return `compute_advantages` in normalized units.

        `chunks` holds the rollout's buffer indices, as arrays of shape [envs, horizon].
        """
        batches = [self.compute_advantages(replay.sequences(indices)) for indices in chunks]
        targets = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
        head, task = self.critic.head, targets["task"]
        head.update_statistics(targets["returns"], task)
        targets["returns"] = head.normalize(targets["returns"], task)
        targets["advantages"] = (targets["advantages"] / head.scale[task]).float()
        return targets

    def compute_advantages(self, sequences: mb.Sequences) -> dict[str, Tensor]:
        """Return the tasks, actions, log-likelihoods, GAE advantages and returns of `sequences`.

        Each tensor has leading shape [envs, horizon]. Advantages and returns are in reward units.
        """
        config, shape, task = self.config, sequences.reward.shape, sequences.task.flatten()
        value, next_value = (
            self.critic.head.denormalize(self.critic(z.flatten(0, 1), task), task).reshape(shape)
            for z in (sequences.latent, sequences.next_latent)
        )
        td_errors = sequences.reward + config.discount * next_value * ~sequences.terminated - value
        advantages = mb.compute_gae(td_errors, sequences.ended, config.discount * config.gae_lambda)
        with mb.autocast(config.precision):
            parameters = self.actor.compute_params(sequences.latent.flatten(0, 1))
        actions = self.actor.to_support(sequences.action)
        log_probs = self.actor.build_distribution(parameters).log_prob(actions.flatten(0, 1))
        return {
            "task": sequences.task,
            "actions": actions,
            "log_likelihoods": log_probs.reshape(shape),
            "advantages": advantages,
            "returns": advantages + value,
        }
