"""The replay buffer: the latest transitions of every environment, as latents."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..config.specs import ActionSpec
from ..nn.device_array import DeviceArray
from ..nn.devices import CPU
from ..nn.state import Stateful
from .actions import create_zero_actions
from .rewards import RewardNormalizer

type Indices = NDArray[np.int64]
type StoredInputs = tuple[Tensor, Mapping[str, Tensor]]


@dataclass(frozen=True)
class Transitions:
    """A batch of n-step transitions. The TD target is `reward + bootstrap * value(next_latent)`."""

    latent: Tensor
    action: Tensor
    reward: Tensor
    bootstrap: Tensor
    next_latent: Tensor


@dataclass(frozen=True)
class Sequences:
    """Consecutive agent steps, [windows, length, ...]. A new episode follows each `ended` step."""

    latent: Tensor
    action: Tensor
    reward: Tensor
    terminated: Tensor
    ended: Tensor
    next_latent: Tensor
    task: Tensor


class ReplayStorage(Protocol):
    """Stores the inputs of a replay buffer's transitions, by buffer index."""

    @property
    def nbytes(self) -> int:
        """The allocated size in bytes."""

    @property
    def retained_count(self) -> int:
        """An upper bound on the number of latest transitions whose inputs can still be read."""

    def write_inputs(self, slot: slice, inputs: Tensor, next_inputs: Tensor) -> None:
        """Store the `inputs` and `next_inputs`, [env_count, ...], at the buffer indices `slot`."""

    def read_inputs(self, indices: Indices, after: bool = False) -> StoredInputs:
        """Return the inputs at buffer `indices`, or the next if `after`, and any raw frames."""


class LatentStorage(Stateful):
    """A `ReplayStorage` of `size` float32 latents of length `width`, and their successors."""

    state_attributes = ("_arrays",)

    def __init__(self, size: int, width: int, device: torch.device) -> None:
        self._arrays = [DeviceArray(np.zeros((size, width), np.float32), device) for _ in range(2)]
        self.nbytes, self.retained_count = sum(array.nbytes for array in self._arrays), size

    def write_inputs(self, slot: slice, inputs: Tensor, next_inputs: Tensor) -> None:
        """Store the latents `inputs` and `next_inputs`, [env_count, width], at `slot`."""
        self._arrays[0][slot], self._arrays[1][slot] = inputs, next_inputs

    def read_inputs(self, indices: Indices, after: bool = False) -> StoredInputs:
        """Return the latents at `indices`, or their successors if `after`, and no frames."""
        return self._arrays[after][indices], {}


class JointTrainer(Protocol):
    """Serves a replay buffer's training batches while a memory trains jointly with the agent."""

    def sample_transitions(
        self, count: int, n_step: int, discount: float, rng: np.random.Generator
    ) -> AbstractContextManager[Transitions]:
        """Implement `Replay.sampling`."""

    def unroll_windows(self, indices: Indices) -> AbstractContextManager[Tensor]:
        """Implement `Replay.learning_from`."""


def round_capacity(size: int, env_count: int) -> int:
    """Return `size` rounded down to a multiple of `env_count`, and at least `env_count`."""
    return max(size // env_count, 1) * env_count


class Replay(Stateful):
    """A ring buffer of transitions, at buffer index `slot * worlds + env_index`.

    Each transition stores its own next input, so none spans a reset. Rewards are stored in the
    env's units, and any `normalizer` applies its current scale when they are read.

    Args:
        size: Capacity in transitions, rounded by `round_capacity`.
        worlds: Number of parallel environments.
        storage: The storage of the inputs, or the latent size of a new `LatentStorage`.
        actions: The action space.
        device: Device of the returned tensors.
    """

    state_attributes = (
        "added",
        "storage",
        "actions",
        "rewards",
        "terminated",
        "ended",
        "normalizer",
    )
    joint_trainer: JointTrainer | None = None
    normalizer: RewardNormalizer | None = None

    def __init__(
        self,
        size: int,
        worlds: int,
        storage: ReplayStorage | int,
        actions: ActionSpec,
        device: torch.device = CPU,
    ) -> None:
        self.size = size = round_capacity(size, worlds)
        self.worlds, self.device, self.added = worlds, device, 0
        self.tasks = np.zeros(worlds, np.int64)
        self.storage = LatentStorage(size, storage, device) if isinstance(storage, int) else storage
        self.actions = create_zero_actions(actions, size).numpy()
        self.rewards, self.terminated = np.zeros(size), np.zeros(size, bool)
        self.ended = np.ones(size, bool)  # Marks the first steps as episode starts.

    @property
    def nbytes(self) -> int:
        """The allocated size in bytes, storage included."""
        arrays = self.storage, self.actions, self.rewards, self.terminated, self.ended
        return sum(array.nbytes for array in arrays)

    def to_tensor(self, array: NDArray[Any]) -> Tensor:
        """Return `array` as a tensor on the buffer's device."""
        return torch.from_numpy(array).to(self.device)

    def __len__(self) -> int:
        return min(self.added, self.storage.retained_count)

    def add(
        self,
        inputs: Tensor,
        action: Tensor,
        reward: NDArray[np.float64],
        terminated: NDArray[np.bool_],
        truncated: NDArray[np.bool_],
        next_inputs: Tensor,
        sources: Indices | None = None,
    ) -> None:
        """Add one transition per environment. Every argument is [worlds, ...].

        An environment whose entry of `sources` is another's index was idle. It gets a copy of that
        one's transition, as an episode of one step, so that every stored transition is real.
        """
        if sources is not None:
            inputs, action, next_inputs = inputs[sources], action[sources], next_inputs[sources]
            reward, terminated = reward[sources], terminated[sources]
            truncated = truncated | (sources != np.arange(self.worlds))
        start = self.added % self.size
        slot = slice(start, start + self.worlds)
        self.storage.write_inputs(slot, inputs, next_inputs)
        self.actions[slot], self.rewards[slot] = action.numpy(), reward
        self.terminated[slot], self.ended[slot] = terminated, terminated | truncated
        self.added += self.worlds
        if self.normalizer:
            self.normalizer.update_statistics(self.rewards[slot])

    @property
    def reward_unit(self) -> float:
        """The env reward that is currently sampled as 1. With several tasks, their mean."""
        return float(self.normalizer.units.mean()) if self.normalizer else 1.0

    def _read_rewards(self, indices: Indices) -> NDArray[np.float32]:
        rewards = self.rewards[indices]
        if self.normalizer:
            rewards = self.normalizer.normalize_rewards(rewards, indices % self.worlds)
        return rewards.astype(np.float32)

    def truncate_episodes(self) -> None:
        """Mark the latest transition of every environment as ended, as a time limit would."""
        self.ended[self.latest(1)] = True

    def sample(
        self, count: int, n_step: int, discount: float, rng: np.random.Generator
    ) -> Transitions:
        """Sample `count` transitions uniformly with `rng`, with discounted `n_step` returns."""
        oldest = 0 if len(self) == self.size else self.added - len(self)
        indices = (oldest + rng.integers(len(self), size=count)) % self.size
        return self.get_transitions(indices, n_step, discount)

    def sampling(
        self, count: int, n_step: int, discount: float, rng: np.random.Generator
    ) -> AbstractContextManager[Transitions]:
        """Open a block with what `sample` returns. Its gradients train a jointly trained memory."""
        if self.joint_trainer:
            return self.joint_trainer.sample_transitions(count, n_step, discount, rng)
        return nullcontext(self.sample(count, n_step, discount, rng))

    def latest(self, length: int) -> Indices:
        """Return buffer indices of each environment's last `length` steps, [worlds, length]."""
        first = np.full(self.worlds, self.added // self.worlds - length)
        return self.get_window_indices(first, np.arange(self.worlds), length)

    def get_window_indices(self, first: Indices, worlds: Indices, length: int) -> Indices:
        """Return buffer indices, [windows, length], from agent steps `first` of envs `worlds`."""
        return ((first[:, None] + np.arange(length)) * self.worlds + worlds[:, None]) % self.size

    def sequences(self, rows: Indices) -> Sequences:
        """Return the stored steps at buffer indices `rows`, [windows, length], without gradient."""
        arrays = self.actions, self.terminated, self.ended
        action, terminated, ended = (self.to_tensor(array[rows]) for array in arrays)
        reward = self.to_tensor(self._read_rewards(rows))
        latent, next_latent = (self.storage.read_inputs(rows, after)[0] for after in (False, True))
        task = self.to_tensor(self.tasks[rows % self.worlds])
        return Sequences(latent, action, reward, terminated, ended, next_latent, task)

    def learning_from(self, rows: Indices) -> AbstractContextManager[Tensor]:
        """Open a block with the latents at buffer indices `rows`, to update as in `sampling`."""
        if self.joint_trainer:
            return self.joint_trainer.unroll_windows(rows)
        return nullcontext(self.storage.read_inputs(rows)[0])

    def get_transitions(self, indices: Indices, n_step: int, discount: float) -> Transitions:
        """Return the `n_step` transitions that start at the buffer `indices`, [batch]."""
        return self.compute_n_step_transitions(indices, n_step, discount, n_step - 1)[0]

    def compute_n_step_transitions(
        self, indices: Indices, n_step: int, discount: float, limit: NDArray[Any] | int
    ) -> tuple[Transitions, Indices]:
        """Return the `n_step` transitions from buffer `indices`, and each one's last step offset.

        A return stops early at an episode's end, at the newest slot, or at offset `limit`. Only
        termination, not truncation, sets the bootstrap to 0.
        """
        window = (indices + self.worlds * np.arange(n_step)[:, None]) % self.size  # [n_step, batch]
        newest = (self.added - self.worlds) % self.size // self.worlds
        stops = self.ended[window] | (window // self.worlds == newest)
        stops[-1] = True
        offsets = np.minimum(stops.argmax(axis=0), limit)
        weights = discount ** np.arange(n_step + 1, dtype=np.float32)
        included = np.arange(n_step)[:, None] <= offsets
        last = window[offsets, np.arange(len(indices))]
        returns = (self._read_rewards(window) * included * weights[:-1, None]).sum(axis=0)
        factors = weights[offsets + 1] * ~self.terminated[last]
        action, reward, bootstrap = map(self.to_tensor, (self.actions[indices], returns, factors))
        latent, _ = self.storage.read_inputs(indices)
        next_latent, _ = self.storage.read_inputs(last, after=True)
        return Transitions(latent, action, reward, bootstrap, next_latent), offsets
