"""Replay storage of raw frames, for an agent that trains its own feature extractors."""

from collections import deque
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ..data.pairs import CHUNK_SIZE
from ..data.replay import Indices, StoredInputs, round_capacity
from ..inference.observation_pipeline import RawSenses, State
from ..nn.device_array import DeviceArray
from ..nn.state import Stateful


class FrameStorage(Stateful):
    """A `ReplayStorage` that stores each frame once, and each stack as frame ids.

    It holds `size` transitions of `repeat` env steps from `env_count` environments.
    `stack_ids` has the ids of the current stacks, [env_count, stack].
    """

    state_attributes = ("stack_ids", "_ids", "_frames", "_frame_count", "_oldest_ids")

    def __init__(
        self, size: int, env_count: int, pipeline: RawSenses, repeat: int, device: torch.device
    ) -> None:
        stack_size = max(modality.config.stack for _, modality in pipeline.modalities.items())
        size = round_capacity(size, env_count)
        self._capacity = size * repeat + env_count * (stack_size + 2) * (repeat + 1)
        self._pipeline, self._frame_count, self._frames = pipeline, 0, {}
        for name, modality in pipeline.modalities.items():
            zeros = modality.blank_feature().numpy()
            buffer = np.zeros((self._capacity, *zeros.shape), zeros.dtype)
            self._frames[name] = DeviceArray(buffer, device)
        self.stack_ids = np.zeros((env_count, stack_size), np.int64)
        self._ids = np.zeros((2, size, stack_size), np.int64)
        self._oldest_ids: deque[int] = deque(maxlen=size // env_count)
        self.nbytes = self._ids.nbytes + sum(buffer.nbytes for buffer in self._frames.values())

    @property
    def retained_count(self) -> int:
        """The number of latest transitions whose frames are not yet overwritten."""
        return len(self._oldest_ids) * len(self.stack_ids)

    def add_frames(self, env_indices: Indices, state: State, first: bool) -> None:
        """Store the newest frames in `state` for `env_indices`, whose stacks restart if `first`."""
        frame_ids = self._frame_count + np.arange(len(env_indices))
        self._frame_count += len(env_indices)
        for name, buffer in self._frames.items():
            buffer[frame_ids % self._capacity] = state[f"frames/{name}"][:, -1]
        history = frame_ids[:, None] if first else self.stack_ids[env_indices, 1:]
        self.stack_ids[env_indices, :-1], self.stack_ids[env_indices, -1] = history, frame_ids

    def iter_frames(self, name: str) -> Iterator[Tensor]:
        """Yield the retained frames of modality `name` in unordered chunks."""
        count = min(self._frame_count, self._capacity)
        for start in range(0, count, CHUNK_SIZE):
            yield self._frames[name][np.arange(start, min(start + CHUNK_SIZE, count))]

    def write_inputs(self, slot: slice, inputs: Tensor, next_inputs: Tensor) -> None:
        """Store the frame ids `inputs` and `next_inputs`, [env_count, stack], at `slot`."""
        self._ids[:, slot] = inputs.numpy(), next_inputs.numpy()
        # Each reset stores an extra frame, so frames can be overwritten before their transition.
        self._oldest_ids.append(int(inputs.min()))
        while self._oldest_ids[0] < self._frame_count - self._capacity:
            self._oldest_ids.popleft()

    def read_inputs(self, indices: Indices, after: bool = False) -> StoredInputs:
        """Return the concatenated inputs and the frame stacks by modality at buffer `indices`."""
        positions = self._ids[int(after), indices.ravel()] % self._capacity
        frames = {
            name: self._frames[name][positions[:, -modality.config.stack :]]
            for name, modality in self._pipeline.modalities.items()
        }
        inputs = self._pipeline.join(frames).unflatten(0, indices.shape)
        return inputs, {name: stack.unflatten(0, indices.shape) for name, stack in frames.items()}
