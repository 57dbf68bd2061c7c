"""Training of a memory jointly with its agent."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..data.replay import Indices, Replay, Transitions
from ..interfaces.memory import History, Memory
from ..monitoring.metrics import MetricAverager
from ..nn.layers import autocast
from ..nn.optimizers import Adam
from ..nn.state import Stateful
from ..utils.errors import PluginError


class MemoryTrainer(Stateful):
    """The `JointTrainer` of `memory`, whose inputs are in the replay buffer `observed`.

    Its own `replay` stores the hidden states from collection. The agent receives recomputed ones
    as leaf tensors, whose gradient updates `memory` in one step with the memory's own losses.
    """

    state_attributes = ("progress", "metrics", "_observed", "_optimizer")

    def __init__(self, observed: Replay, memory: Memory) -> None:
        size, env_count, config = observed.size, observed.worlds, memory.config
        self.replay = Replay(size, env_count, memory.size, memory.actions, observed.device)
        self.replay.joint_trainer = self
        self.progress, self.metrics = 0.0, MetricAverager()
        self._observed, self._memory = observed, memory
        options = {"beta2": config.adam_beta2, "weight_decay": config.weight_decay}
        self._optimizer = Adam(memory.groups(), 0, max_gradient=config.max_gradient, **options)

    @contextmanager
    def unroll_windows(self, indices: Indices) -> Iterator[Tensor]:
        """Yield hidden states unrolled over buffer `indices`, [windows, length], then update.

        Raises:
            PluginError: If the block leaves no gradient on the states.
        """
        memory, config, replay = self._memory, self._memory.config, self.replay
        previous = (indices - replay.worlds) % replay.size
        inputs, frames = self._observed.storage.read_inputs(indices)
        actions, starts = map(replay.to_tensor, (replay.actions[previous], replay.ended[previous]))
        history = History(inputs, actions, starts, frames)
        with autocast(config.precision):
            states = memory(history, replay.storage.read_inputs(previous[:, 0])[0])
            losses = memory.losses(history, states)
        leaf_states = states.detach().requires_grad_()
        yield leaf_states
        if leaf_states.grad is None:
            raise PluginError(
                "The agent sets trains_jointly, but its update left no gradient on the sampled "
                "latents. Call backward() inside the `with` block, and do not detach them."
            )
        lr_scale = 1 - self.progress if config.schedule == "decay" else 1
        self._optimizer.rate = config.learning_rate * lr_scale
        self._optimizer.zero_grad()
        total = sum(losses.values(), (states * leaf_states.grad).sum())
        if total.requires_grad:  # False if the whole memory is frozen.
            total.backward()
        self._optimizer.step()
        self.metrics.add({f"memory/{name}": loss.item() for name, loss in losses.items()})

    @contextmanager
    def sample_transitions(
        self, count: int, n_step: int, discount: float, rng: np.random.Generator
    ) -> Iterator[Transitions]:
        """Yield about `count` transitions, as complete windows of `memory.length` agent steps.

        Each `n_step` return is truncated at the end of its window.
        """
        replay = self.replay
        step_count = replay.added // replay.worlds
        oldest = step_count - len(self._observed) // replay.worlds
        # In a full buffer, the oldest slot's predecessor and its initial state are overwritten.
        if (oldest > 0 or replay.added >= replay.size) and step_count - oldest > 1:
            oldest += 1
        length = min(self._memory.config.length, step_count - oldest)
        window_count = max(count // length, 1)
        first_steps = rng.integers(oldest, step_count - length + 1, window_count)
        env_indices = rng.integers(replay.worlds, size=window_count)
        indices = replay.get_window_indices(first_steps, env_indices, length)
        limit = np.tile(np.arange(length)[::-1], window_count)
        batch, offsets = replay.compute_n_step_transitions(indices.ravel(), n_step, discount, limit)
        with self.unroll_windows(indices) as states:
            next_states = self._compute_next_states(indices, states.detach()).flatten(0, 1)
            ends = np.arange(indices.size) + offsets
            yield replace(batch, latent=states.flatten(0, 1), next_latent=next_states[ends])

    @torch.no_grad()
    def _compute_next_states(self, indices: Indices, states: Tensor) -> Tensor:
        """Return the successors of `states`, stepping the memory at episode and window ends."""
        last = self.replay.ended[indices]
        last[:, -1] = True
        inputs, _ = self._observed.storage.read_inputs(indices[last], after=True)
        actions = self.replay.to_tensor(self.replay.actions[indices[last]])
        next_states = states.roll(-1, dims=1)
        with autocast(self._memory.config.precision):
            starts = inputs.new_zeros(len(inputs), dtype=torch.bool)
            next_states[last] = self._memory.step(inputs, actions, starts, states[last])
        return next_states
