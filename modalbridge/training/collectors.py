"""Collectors that select exploration actions and store latents, frames or hidden states."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from ..config.models import Dropout
from ..data.actions import create_zero_actions, to_world_actions
from ..data.batch import drop_modalities
from ..data.replay import Replay
from ..inference.env_states import EnvStates, create_full_masks
from ..inference.observation_pipeline import ObservationPipeline, RawSenses, State
from ..inference.perception import Perception
from ..interfaces.agent import Agent
from ..interfaces.memory import Memory
from ..interfaces.world import Rows, World
from ..nn.layers import autocast
from ..nn.state import Stateful
from ..nn.tape import can_tape, taped
from ..rollout.loop import Observations, Step
from .augmentation import LatentAugmentation
from .frame_storage import FrameStorage
from .memory_trainer import MemoryTrainer

# Kernels are recompiled for each batch size, so batches are padded to limit the distinct sizes.
BATCH_SIZE_MULTIPLE = 16

type Collector = ExperienceCollector | RecurrentCollector


@dataclass(eq=False)
class ExperienceCollector(Stateful, ABC):
    """Runs `agent` on `modalities` in every environment of `world`, and fills a replay buffer."""

    state_attributes: ClassVar[tuple[str, ...]] = ("progress", "rng", "_states")
    memory_trainer: ClassVar[None] = None

    agent: Agent
    pipeline: ObservationPipeline
    modalities: Collection[str]
    world: World
    rng: np.random.Generator

    def __post_init__(self) -> None:
        initial_state = self.pipeline.create_initial_state(self.world.count, self.modalities)
        self.progress, self._states = 0.0, EnvStates(initial_state, self.agent.device)

    @cached_property
    def replay(self) -> Replay:
        """The latent replay buffer. Allocated lazily, because a frozen memory never uses it."""
        agent, env_count, width = self.agent, self.world.count, self.pipeline.inputs.size
        return Replay(agent.config.replay_capacity, env_count, width, agent.actions, agent.device)

    def with_memory(self, memory: Memory, jointly: bool) -> RecurrentCollector:
        """Wrap this collector to act on hidden states of `memory`, which trains if `jointly`."""
        return RecurrentCollector(self, memory, jointly)

    @torch.no_grad()
    def observe(self, env_indices: Rows, observations: Observations, first: bool) -> None:
        """Push `observations` onto the frame stacks of `env_indices`, which restart if `first`."""
        observations = {name: x.to(self.agent.device) for name, x in observations.items()}
        state = self._update_stacks(env_indices, observations, first)
        self._states.set(env_indices, state)
        self._record_state(env_indices, state, first)

    def _update_stacks(self, env_indices: Rows, observations: Observations, first: bool) -> State:
        state = self._states.get(env_indices, first)
        return self.pipeline.observe(observations, create_full_masks(observations), state)

    @torch.no_grad()
    def act(self, env_indices: Rows) -> Tensor:
        """Return exploration actions. In training, `env_indices` covers every environment."""
        self._replay_inputs = self.get_replay_inputs()
        inputs = self.get_network_inputs(env_indices)
        self._action = self.agent.explore(inputs, self.progress, self.rng).cpu()
        return to_world_actions(self.agent.actions, self._action)

    @torch.no_grad()
    def encode_step(self, step: Step, reset_envs: Callable[[], None]) -> None:
        """Encode the observations of `step`, and optionally call `reset_envs`.

        Accesses neither the replay buffer nor the agent, so it can overlap a background update.
        """
        self.get_replay_inputs()

    @torch.no_grad()
    def store_transitions(self, step: Step) -> None:
        """Add one transition per environment, with the outcome in `step`, to the replay buffer."""
        outcome = step.reward, step.terminated, step.truncated
        next_inputs = self._get_next_replay_inputs()
        self.replay.add(self._replay_inputs, self._action, *outcome, next_inputs, step.sources)

    def _get_next_replay_inputs(self) -> Tensor:
        return self.get_replay_inputs()

    @abstractmethod
    def _record_state(self, env_indices: Rows, state: State, first: bool) -> None: ...

    @abstractmethod
    def get_replay_inputs(self) -> Tensor:
        """Return the current observations in the replay buffer's format, [env_count, width]."""

    @abstractmethod
    def get_network_inputs(self, env_indices: Rows) -> Tensor:
        """Return the inputs of the agent or memory for `env_indices`, [batch, input_size]."""


class LatentCollector(ExperienceCollector):
    """Stores latents. Each observation is encoded lazily, and at most once."""

    state_attributes = (*ExperienceCollector.state_attributes, "_latents", "_stale", "_masks")

    pipeline: Perception

    def __post_init__(self) -> None:
        super().__post_init__()
        agent, pipeline, env_count = self.agent, self.pipeline, self.world.count
        self._augmentation = LatentAugmentation(
            pipeline, self.modalities, agent.config.latent_noise
        )
        self._masks = np.ones((env_count, len(pipeline.private)), bool)
        self._latents = torch.zeros(env_count, pipeline.inputs.size, device=agent.device)
        self._stale = np.ones(env_count, bool)
        self._next_latents: Tensor | None = None
        encode_dense = taped(self._encode_dense, watch=[pipeline])
        self._encode_fn = encode_dense if can_tape(pipeline) else self._encode_state

    def _record_state(self, env_indices: Rows, state: State, first: bool) -> None:
        self._stale[env_indices] = True
        if first and self._masks_private_features():
            masks = self._augmentation.sample_masks(len(env_indices), self.progress, self.rng)
            self._masks[env_indices] = masks

    def _masks_private_features(self) -> bool:
        return bool(self.pipeline.private)

    def get_replay_inputs(self) -> Tensor:
        """Encode any new observations, and return all latents, [env_count, latent_dim]."""
        env_indices = np.flatnonzero(self._stale)
        if len(env_indices):
            latents = self._encode_state(self._states.get(env_indices))
            latents = self._augmentation.apply(latents, self._masks[env_indices], self.rng)
            self._latents = _replace_latents(self._latents, env_indices, latents)
            self._stale[:] = False
        return self._latents

    @torch.no_grad()
    def encode_step(self, step: Step, reset_envs: Callable[[], None]) -> None:
        """Call `reset_envs`, then encode final and current observations in one forward pass."""
        ended = np.array(step.env_indices, np.int64)
        padded_size = len(ended) + -len(ended) % BATCH_SIZE_MULTIPLE
        padded = np.resize(ended, padded_size)
        final_state, final_masks = self._states.get(padded), self._masks[padded]
        reset_envs()
        state = self._states.get(np.arange(self.world.count))
        combined = {key: torch.cat([state[key], final_state[key]]) for key in state}
        masks = np.concatenate([self._masks, final_masks])
        latents = self._augmentation.apply(self._encode_fn(combined), masks, self.rng)
        self._latents, self._stale[:] = latents[: self.world.count], False
        final_latents = latents[self.world.count :][: len(ended)]
        self._next_latents = _replace_latents(self._latents, ended, final_latents)

    def _get_next_replay_inputs(self) -> Tensor:
        latents, self._next_latents = self._next_latents, None
        return self.get_replay_inputs() if latents is None else latents

    def _encode_state(self, state: State) -> Tensor:
        with autocast(self.agent.config.precision):
            latents: Tensor = self.pipeline(state)
        return latents

    def _encode_dense(self, state: State) -> Tensor:
        """Encode `state` with all-true masks, built here as constants that a tape can branch on."""
        masks = [f"present/{name}" for name in self.pipeline.list_active_modalities(state)]
        return self._encode_state(state | {key: torch.ones_like(state[key]) for key in masks})

    def get_network_inputs(self, env_indices: Rows) -> Tensor:
        """Return the latents of `env_indices`, [batch, latent_dim]."""
        return self.get_replay_inputs()[torch.from_numpy(env_indices)]


def _replace_latents(latents: Tensor, env_indices: Rows, new_latents: Tensor) -> Tensor:
    if not len(env_indices):
        return latents
    return latents.index_copy(0, torch.from_numpy(env_indices).to(latents.device), new_latents)


class FrameCollector(ExperienceCollector):
    """Stores raw frames, for an agent that trains its own feature extractors."""

    state_attributes = (*ExperienceCollector.state_attributes, "storage")

    pipeline: RawSenses

    def __post_init__(self) -> None:
        super().__post_init__()
        agent, world, size = self.agent, self.world, self.agent.config.replay_capacity
        repeat = world.config.action_repeat
        self.storage = FrameStorage(size, world.count, self.pipeline, repeat, agent.device)
        self.replay = Replay(size, world.count, self.storage, agent.actions, agent.device)

    def _record_state(self, env_indices: Rows, state: State, first: bool) -> None:
        self.storage.add_frames(env_indices, state, first)

    def get_replay_inputs(self) -> Tensor:
        """Return the frame ids of each environment's stack, [env_count, stack]."""
        return torch.tensor(self.storage.stack_ids)

    def get_network_inputs(self, env_indices: Rows) -> Tensor:
        """Return the concatenated frame stacks of `env_indices`, [batch, input_size]."""
        inputs: Tensor = self.pipeline(self._states.get(env_indices))
        return inputs


@dataclass(eq=False)
class DropoutCollector(LatentCollector):
    """Simulates sensor failure by masking modalities for `dropout.frames` env steps on average."""

    state_attributes = (*LatentCollector.state_attributes, "_present")

    dropout: Dropout

    def __post_init__(self) -> None:
        super().__post_init__()
        self._encode_fn = self._encode_state
        self._droppable = sorted(set(self.modalities) - set(self.pipeline.context))
        self._present = torch.ones(len(self._droppable), self.world.count, dtype=torch.bool)

    def _masks_private_features(self) -> bool:
        # Dropout already hides them, except from a modality that it does not train on.
        return bool(self.pipeline.private) and self._droppable != self.pipeline.shared_modalities

    def _update_stacks(self, env_indices: Rows, observations: Observations, first: bool) -> State:
        expired = self.rng.random(len(env_indices)) * self.dropout.frames < 1
        resampled = env_indices[first | expired]
        draws = torch.from_numpy(self.rng.random((len(self._droppable), len(resampled))))
        self._present[:, resampled] = drop_modalities(draws >= 0, draws, self.dropout.chance)
        masks = self._present[:, env_indices].to(self.agent.device)
        present = dict.fromkeys(self.pipeline.context, torch.ones_like(masks[0]))
        present |= zip(self._droppable, masks, strict=True)
        state = self._states.get(env_indices, first)
        parts = self.pipeline.slice_observations(observations, state)
        return self.pipeline.push(parts, present, state)


class RecurrentCollector(Stateful):
    """Wraps the collector `inner`, so that the agent acts on and replays hidden states."""

    state_attributes = ("progress", "memory_trainer", "_inner", "_state", "_action", "_starts")

    def __init__(self, inner: ExperienceCollector, memory: Memory, jointly: bool) -> None:
        agent, env_count = inner.agent, inner.world.count
        self.agent, self.world, self.progress = agent, inner.world, 0.0
        self._inner, self._memory = inner, memory
        args = agent.config.replay_capacity, env_count, memory.size, agent.actions, agent.device
        self.memory_trainer = MemoryTrainer(inner.replay, memory) if jointly else None
        self.replay = self.memory_trainer.replay if self.memory_trainer else Replay(*args)
        self._state = torch.zeros(env_count, memory.size, device=agent.device)
        self._action = create_zero_actions(agent.actions, env_count)
        self._starts = np.zeros(env_count, bool)

    def observe(self, env_indices: Rows, observations: Observations, first: bool) -> None:
        """Pass `observations` to the wrapped collector. `first` marks episode starts."""
        self._inner.progress = self.progress
        self._inner.observe(env_indices, observations, first)
        self._starts[env_indices] = first

    @torch.no_grad()
    def act(self, env_indices: Rows) -> Tensor:
        """Return exploration actions from the hidden states of all environments."""
        if len(start_indices := np.flatnonzero(self._starts)):
            self._state[start_indices] = self._step_memory(start_indices, starts=True)
        self._replay_inputs = self._inner.get_replay_inputs()
        self._action = self.agent.explore(self._state, self.progress, self._inner.rng).cpu()
        return to_world_actions(self.agent.actions, self._action)

    @torch.no_grad()
    def encode_step(self, step: Step, reset_envs: Callable[[], None]) -> None:
        """Encode the observations of `step`, without calling `reset_envs`."""
        self._inner.get_replay_inputs()

    @torch.no_grad()
    def store_transitions(self, step: Step) -> None:
        """Advance the memory, and add the transitions of `step` to the replay buffer.

        Runs before any reset, so an episode's last hidden state includes its final observation.
        """
        outcome = step.reward, step.terminated, step.truncated
        next_state = self._step_memory(np.arange(len(self._state)), starts=False)
        self.replay.add(self._state, self._action, *outcome, next_state, step.sources)
        if self.memory_trainer:
            next_inputs = self._inner.get_replay_inputs()
            self._inner.replay.add(
                self._replay_inputs, self._action, *outcome, next_inputs, step.sources
            )
        self._state = next_state

    def _step_memory(self, env_indices: Rows, starts: bool) -> Tensor:
        inputs, device = self._inner.get_network_inputs(env_indices), self.agent.device
        actions = self._action[env_indices].to(device)
        start_mask = torch.full((len(env_indices),), starts, device=device)
        with autocast(self._memory.config.precision):
            return self._memory.step(inputs, actions, start_mask, self._state[env_indices])
