"""Contract rules for agents."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import modalbridge as mb

from ..config.registry import ConfiguredPlugin
from ..inference.policy_files import copy_state_dict
from ..nn.state import StateEncoder, StateMismatchError, restore_state
from ..training.memory_trainer import MemoryTrainer
from .assertions import Violation, is_close, require, require_round_trip, require_tensor
from .rules import Case, Contract, Report, Skipped, filter_supported
from .samples import SAMPLE_ACTIONS
from .stubs import StubMemory, TrunkFactory

LATENT_DIM, BATCH_SIZE, MIN_UPDATES = 6, 128, 4
MAX_AGENT_STEPS, MAX_CALLS = 200_000, 2_000
LATENT_INPUTS = mb.Inputs(LATENT_DIM)


class ZeroLossMemory(StubMemory):
    """A memory whose loss has zero gradient, so only the agent's loss can update it."""

    def losses(self, history: mb.History, states: Tensor) -> dict[str, Tensor]:
        """Return a zero loss that is attached to the graph of `states`."""
        return {"zero": 0 * states.sum()}


@dataclass
class TrainingRun:
    """An agent after a short training run, with the actions and metrics that it returned."""

    agent: mb.Agent
    initial_weights: dict[str, Tensor]
    actions: list[Tensor] = field(default_factory=list)
    metrics: list[Mapping[str, float]] = field(default_factory=list)

    @property
    def weights(self) -> dict[str, Tensor]:
        """The current state dict of the actor."""
        return self.agent.actor.state_dict()

    @property
    def has_updated(self) -> bool:
        """Whether `weights` differ from `initial_weights`."""
        return not is_close(self.weights, self.initial_weights, 0)


@dataclass
class AgentCase(Case):
    """An agent with one action spec."""

    actions: mb.ActionSpec
    inputs: mb.Inputs = LATENT_INPUTS

    def get_arguments(self) -> tuple[Any, ...]:
        """Return the input spec and the action spec."""
        return self.inputs, self.actions

    def validate(self) -> None:
        """Check the config against the action spec."""
        self.configured.config.check(self.actions)

    def train_agent(self, memory: mb.Memory | None = None, resume: bool = False) -> TrainingRun:
        """Train a new agent on random latents and rewards for at least `MIN_UPDATES` updates.

        Training continues until the actor changes or the step limit is reached.

        Args:
            memory: A memory to train jointly with the agent.
            resume: Whether to restore a checkpoint into a new agent after half the updates.
        """
        agent, config = self.build_plugin(), self.configured.config
        run, env_count = TrainingRun(agent, copy_state_dict(agent.actor.train())), config.worlds
        if isinstance(agent, mb.Student):
            return self._train_student(agent, run)
        steps = min(config.steps, MAX_AGENT_STEPS, MAX_CALLS * env_count)
        capacity = min(config.replay_capacity, steps + env_count)
        buffer = mb.Replay(capacity, env_count, LATENT_DIM, self.actions)
        replay = MemoryTrainer(buffer, memory).replay if memory else buffer
        rng, env_rng = np.random.default_rng(0), np.random.default_rng(1)
        with mb.use_torch_seed(0):
            agent.begin(replay)
            latents = torch.randn(env_count, LATENT_DIM)
            while replay.added < steps and (len(run.metrics) < MIN_UPDATES or not run.has_updated):
                progress, next_latents = replay.added / config.steps, torch.randn_like(latents)
                with torch.no_grad():
                    run.actions.append(agent.explore(latents, progress, rng))
                reward, done = env_rng.normal(size=env_count), env_rng.random((2, env_count)) < 0.05
                for target in {replay, buffer}:
                    target.add(latents, run.actions[-1], reward, done[0], done[1], next_latents)
                if metrics := agent.learn(replay, progress, rng):
                    run.metrics.append(metrics)
                    if resume and len(run.metrics) == MIN_UPDATES // 2:
                        run.agent = agent = self._restore_agent(agent, replay)
                latents = next_latents
        agent.actor.eval()
        return run

    def _train_student(self, student: mb.Student, run: TrainingRun) -> TrainingRun:
        optimizer, rng = mb.Adam(student.actor.parameters(), 1e-3), np.random.default_rng(0)
        with mb.use_torch_seed(0):
            for _ in range(MIN_UPDATES):
                latents = torch.randn(BATCH_SIZE, LATENT_DIM)
                labels = mb.random_actions(self.actions, BATCH_SIZE, rng)
                losses = student.compute_losses(latents, labels)
                require_tensor(losses, "compute_losses()", (BATCH_SIZE,), torch.float32)
                optimizer.zero_grad()
                losses.mean().backward()
                optimizer.step()
                run.metrics.append({"loss": losses.mean().item()})
        student.actor.eval()
        return run

    def _restore_agent(self, agent: mb.Agent, replay: mb.Replay) -> mb.Agent:
        with mb.use_torch_seed(0):
            restored: mb.Agent = self.build_plugin()
            restored.actor.train()
            restored.begin(replay)
        # In a list, as in a checkpoint, so that an overridden `state_dict` is used.
        restore_state([restored], StateEncoder([agent]).state)
        return restored

    @cached_property
    def run(self) -> TrainingRun:
        """The cached result of `train_agent()`."""
        return self.train_agent()

    def require_actions(self, actions: Tensor, batch_size: int, source: str) -> None:
        """Raise Violation unless `actions` from `source` are `batch_size` valid actions."""
        name = f"the result of {source}"
        if isinstance(self.actions, mb.DiscreteActions):
            require_tensor(actions, name, (batch_size,), torch.int64)
            low, high = 0, self.actions.count - 1
        else:
            require_tensor(actions, name, (batch_size, len(self.actions.low)), torch.float32)
            low, high = -1, 1
        minimum, maximum = actions.min().item(), actions.max().item()
        message = f"{name} spans [{minimum:.3g}, {maximum:.3g}], outside [{low}, {high}]"
        require(low <= minimum and maximum <= high, message)


CONTRACT = Contract[AgentCase]()


def run_contract(configured: ConfiguredPlugin[mb.AgentConfig]) -> Report:
    """Run the agent rules on `configured`, with each sample action spec that it accepts."""
    hint = "Accept either 3 discrete actions or 2-dimensional continuous actions."
    cases = [AgentCase(label, configured, spec) for label, spec in SAMPLE_ACTIONS.items()]
    return CONTRACT.run_rules(filter_supported(cases, hint))


def _sample_latents(batch_size: int = BATCH_SIZE) -> Tensor:
    """Sample latents with scales from 0.1 to 100, to expose unbounded actor outputs."""
    return torch.randn(batch_size, LATENT_DIM) * torch.logspace(-1, 2, batch_size)[:, None]


@CONTRACT.add_blocking_rule(
    "actions-are-in-range",
    "Return int64 indices from 0, [batch], or float32 in [-1, 1], [batch, size]: the core "
    "rescales them. Reject unsupported action specs in the config's check().",
)
def _check_action_range(case: AgentCase) -> None:
    agent, env_count = case.build_plugin(), case.configured.config.worlds
    rng = np.random.default_rng(0)
    require(isinstance(agent.actor, nn.Module), "`actor` is not an nn.Module")
    with torch.no_grad():
        for progress in (0.0, 0.5, 1.0):
            actions = agent.explore(_sample_latents(env_count), progress, rng)
            case.require_actions(actions, env_count, "explore()")
        for batch_size in (BATCH_SIZE, 1):
            actions = agent.actor.eval()(_sample_latents(batch_size))
            case.require_actions(actions, batch_size, "the actor")


@CONTRACT.add_blocking_rule(
    "metrics-are-finite", "Return {} or finite Python floats by name from learn()."
)
def _check_metrics(case: AgentCase) -> None:
    for metrics in case.run.metrics:
        require(isinstance(metrics, Mapping), f"learn() returned a {type(metrics).__name__}")
        for name, value in metrics.items():
            is_number = isinstance(name, str) and isinstance(value, int | float)
            require(is_number and math.isfinite(value), f"the metric {name!r} is {value!r}")


@CONTRACT.add_rule(
    "learning-changes-the-actor",
    "Only `actor` is saved, so update it. If learning starts later, check with a shorter warm-up.",
)
def _check_actor_updates(case: AgentCase) -> None:
    step_count = len(case.run.actions) * case.configured.config.worlds
    require(case.run.has_updated, f"the actor is unchanged after {step_count:,} agent steps")
    is_finite = all(weight.isfinite().all() for weight in case.run.agent.actor.parameters())
    require(is_finite, "the actor has NaN or infinite weights after training")


@CONTRACT.add_blocking_rule(
    "actor-is-deterministic",
    "Make the actor greedy, with no batch statistics. Add exploration noise in explore().",
)
def _check_actor_determinism(case: AgentCase) -> None:
    actor, latents = case.run.agent.actor, _sample_latents()
    actions = actor(latents)
    require(is_close(actor(latents), actions, 0), "the actor is not deterministic in eval mode")
    single_actions = torch.cat([actor(latent) for latent in latents.split(1)])
    require(is_close(single_actions, actions), "actions depend on the batch")


@CONTRACT.add_rule(
    "actor-survives-saving", "Only state_dict() is saved: use submodules, parameters and buffers."
)
def _check_state_dict_round_trip(case: AgentCase) -> None:
    latents, target = _sample_latents(), case.build_plugin(1).actor
    require_round_trip(case.run.agent.actor, target, lambda actor: actor(latents), "actions differ")


@CONTRACT.add_rule(
    "seed-decides-the-training",
    "Sample only from `rng` or torch, not from np.random, `random` or an unseeded generator.",
)
def _check_reproducibility(case: AgentCase) -> None:
    first, second = case.run, case.train_agent()
    require(is_close(first.actions, second.actions, 0), "explore() is not reproducible from a seed")
    require(is_close(first.weights, second.weights, 0), "learn() is not reproducible from a seed")


@CONTRACT.add_rule(
    "resumes-from-a-checkpoint",
    "Build networks and optimizers in __init__() or begin(). state_dict() saves the attributes in "
    "`state_attributes`, by default all, but no closures or globals. For other state, override "
    "state_dict() and load_state_dict().",
)
def _check_checkpoint_resume(case: AgentCase) -> None:
    try:
        StateEncoder([case.run.agent])  # A run that returns no metrics is never checkpointed.
        resumed = case.train_agent(resume=True)
    except mb.PluginError as error:
        raise Violation(f"the state is unsupported. {str(error).rstrip('.')}") from None
    except StateMismatchError as error:
        raise Violation(f"`{error}` is created or replaced during training, not at setup") from None
    if not is_close(resumed.weights, case.run.weights, 0):
        if not is_close(case.train_agent().weights, case.run.weights, 0):
            raise Skipped("training is not reproducible")
        raise Violation("the weights differ after resuming from a checkpoint")


@CONTRACT.add_rule(
    "trains-its-trunk", "Start each network with a trained inputs.trunk(), to support raw sensors."
)
def _check_trunk_updates(case: AgentCase) -> None:
    factory = TrunkFactory(LATENT_DIM)
    actor = replace(case, inputs=mb.Inputs(LATENT_DIM, factory)).train_agent().agent.actor
    trunks = [trunk for trunk in factory.initial_weights if trunk in actor.modules()]
    require(trunks, "the actor contains no trunk from inputs.trunk()")
    changed = any(not torch.equal(trunk.weight, factory.initial_weights[trunk]) for trunk in trunks)
    require(changed, "training does not update the actor's trunk")


@CONTRACT.add_rule(
    "reaches-a-memory",
    "Call backward() inside `with replay.sampling(...)` or `with replay.learning_from(...)`, on "
    "a loss of the yielded latents, or unset `trains_jointly`.",
)
def _check_memory_gradient(case: AgentCase) -> None:
    if not case.configured.config.trains_jointly:
        raise Skipped("the config does not set `trains_jointly`")
    memory = ZeroLossMemory(mb.MemoryConfig(weight_decay=0, length=4), case.inputs, case.actions)
    initial = copy_state_dict(memory)
    case.train_agent(memory)
    require(not is_close(copy_state_dict(memory), initial, 0), "training does not update a memory")
