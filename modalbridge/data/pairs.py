"""The reward-free pretraining dataset: per-step modality features, optionally memory-mapped."""

import json
import mmap
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..nn.device_array import DeviceArray
from ..nn.devices import CPU
from ..utils.errors import InputError
from ..utils.files import preallocate_file
from .batch import Batch

MAX_HELD_OUT = 5_000
CHUNK_SIZE = 1_000
_COUNT_FILE = "count.txt"

type Indices = NDArray[np.int64]


class Pairs:
    """Consecutive env steps, episode after episode. The end is held out for validation.

    Attributes:
        features: Arrays [steps, *feature], by modality.
        present: Presence masks [steps], by modality.
        previous_actions: The agent action that led to each step, or 0 where `starts` is True.
        starts: True at the first step of each episode.
        state: Optional probe targets [steps, state_size]. They are never in a batch: only the
            latent check reads them, where they are finite.
    """

    def __init__(
        self,
        features: Mapping[str, NDArray[Any]],
        present: Mapping[str, NDArray[np.bool_]],
        previous_actions: NDArray[Any],
        starts: NDArray[np.bool_],
        state: NDArray[np.float32] | None = None,
    ) -> None:
        arrays = [*features.values(), *present.values(), previous_actions, state]
        if any(len(array) != len(starts) for array in arrays if array is not None):
            raise InputError("The arrays of Pairs differ in length. Each must match `starts`.")
        self.features, self.present = dict(features), dict(present)
        self.previous_actions, self.starts, self.state = previous_actions, starts, state
        self.device = CPU
        self._device_features: dict[str, DeviceArray] = {}

    @cached_property
    def training(self) -> range:
        """The training indices. The last 5% of the steps, up to `MAX_HELD_OUT`, are held out.

        The split moves to the next episode start, unless that would more than halve the held-out
        set.
        """
        held_out_count = min(len(self) // 20, MAX_HELD_OUT)
        split = len(self) - held_out_count
        later_starts = np.flatnonzero(self.starts[split : split + held_out_count // 2 + 1])
        return range(split + (later_starts[0] if len(later_starts) else 0))

    @property
    def held_out(self) -> range:
        """The validation indices, which follow `training`."""
        return range(len(self.training), len(self))

    def __len__(self) -> int:
        return len(self.starts)

    def batch(self, rows: Indices, stacks: Mapping[str, int]) -> Batch:
        """Gather the steps at the indices `rows` [batch, time], with the stack sizes `stacks`."""
        frames = {name: self.gather_frames(rows, name, stack) for name, stack in stacks.items()}

        def gather_steps(array: NDArray[Any]) -> Tensor:
            return torch.from_numpy(array[rows]).to(self.device)

        return Batch(
            frames,
            {name: gather_steps(self.present[name]) for name in stacks},
            previous_actions=gather_steps(self.previous_actions),
            starts=gather_steps(self.starts),
            task=torch.zeros(rows.shape, dtype=torch.int64, device=self.device),
        )

    def gather_frames(self, indices: Indices, name: str, stack: int) -> Tensor:
        """Return the frames of modality `name` at `indices`, [*indices.shape, stack, *feature]."""
        return self._get_device_features(name)[self._compute_stack_indices(indices, name, stack)]

    def to(self, device: torch.device) -> Pairs:
        """Return a view of this dataset whose batches are on `device`."""
        if device == self.device:
            return self
        moved = copy(self)
        moved.device, moved._device_features = device, {}
        return moved

    def _get_device_features(self, name: str) -> DeviceArray:
        if name not in self._device_features:
            self._device_features[name] = DeviceArray(self.features[name], self.device)
        return self._device_features[name]

    def skip_partial_stacks(self, indices: Indices, stack: int) -> Indices:
        """Advance each of the training `indices` until its episode fills a stack of `stack`."""
        for _ in range(stack - 1):
            earlier = (indices[:, None] - np.arange(stack - 1)).clip(min=0)
            indices = np.minimum(indices + self.starts[earlier].any(axis=1), len(self.training) - 1)
        return indices

    def iter_batches(self, indices: Indices, stacks: Mapping[str, int]) -> Iterator[Batch]:
        """Yield the steps at `indices`, in batches of at most [CHUNK_SIZE, 1]."""
        for start in range(0, len(indices), CHUNK_SIZE):
            yield self.batch(indices[start : start + CHUNK_SIZE, None], stacks)

    def has_all(self, rows: Indices | slice, names: Iterable[str]) -> NDArray[np.bool_]:
        """Return a mask of the indices `rows` at which all the modalities `names` are present."""
        return np.asarray(np.all([self.present[name][rows] for name in names], axis=0))

    def sample_complete_indices(
        self, part: range, names: Collection[str], limit: int, rng: np.random.Generator
    ) -> Indices:
        """Sample up to `limit` distinct indices in `part` at which all of `names` are present."""
        indices = part.start + np.flatnonzero(self.has_all(slice(part.start, part.stop), names))
        return rng.choice(indices, min(limit, len(indices)), replace=False)

    def _compute_stack_indices(self, indices: Indices, name: str, size: int) -> Indices:
        """Return [*indices.shape, size]. The first frame after a reset or a gap pads the stack."""
        frames = [indices]
        for _ in range(size - 1):
            oldest = frames[0]
            contiguous = (oldest > 0) & ~self.starts[oldest] & self.present[name][oldest - 1]
            frames.insert(0, oldest - contiguous)
        return np.stack(frames, axis=-1)

    @classmethod
    def allocate(
        cls,
        count: int,
        blanks: Mapping[str, Tensor],
        action: Tensor,
        state_size: int,
        folder: Path | None,
        resumes: bool = False,
    ) -> Pairs:
        """Allocate a zeroed dataset of `count` steps.

        Args:
            count: The number of env steps.
            blanks: A shape and dtype template of one step's features, by modality.
            action: A shape and dtype template of one action.
            state_size: The size of a probe target, or 0 for none.
            folder: The directory of the memory-mapped files, or None to allocate in memory.
            resumes: Whether to keep the contents of existing files.
        """

        def create_array(file: str, template: NDArray[Any]) -> NDArray[Any]:
            shape = (count, *template.shape)
            if folder is None:
                return np.zeros(shape, template.dtype)
            mode: Literal["r+", "w+"] = "r+" if resumes else "w+"
            mapped = np.lib.format.open_memmap(folder / file, mode, template.dtype, shape)
            preallocate_file(folder / file)
            return np.asarray(mapped)

        names, mask = sorted(blanks), np.zeros((), bool)
        if folder is not None:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "modalities.json").write_text(json.dumps(names))
            (folder / _COUNT_FILE).write_text(str(count))
        return cls(
            {x: create_array(f"features-{i}.npy", blanks[x].numpy()) for i, x in enumerate(names)},
            {name: create_array(f"present-{i}.npy", mask) for i, name in enumerate(names)},
            create_array("previous_actions.npy", action.numpy()),
            create_array("starts.npy", mask),
            create_array("state.npy", np.zeros(state_size, np.float32)) if state_size else None,
        )

    def release_pages(self) -> None:
        """Unmap the pages of memory-mapped arrays from this process. The files keep their data."""
        for array in [*self.features.values(), self.previous_actions, self.state]:
            owner: Any = array
            while isinstance(owner, np.ndarray):
                owner = owner.base
            if isinstance(owner, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
                owner.madvise(mmap.MADV_DONTNEED)

    def truncate(self, count: int, folder: Path | None = None) -> Pairs:
        """Return the first `count` steps. With `folder`, also save that length for `open`."""
        if folder is not None:
            (folder / _COUNT_FILE).write_text(str(count))
        return Pairs(
            {name: array[:count] for name, array in self.features.items()},
            {name: array[:count] for name, array in self.present.items()},
            self.previous_actions[:count],
            self.starts[:count],
            None if self.state is None else self.state[:count],
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Pairs]) -> Pairs:
        """Copy `parts`, which have the same modalities, into one dataset without probe targets."""
        names = parts[0].features
        return cls(
            {name: np.concatenate([x.features[name] for x in parts]) for name in names},
            {name: np.concatenate([x.present[name] for x in parts]) for name in names},
            np.concatenate([x.previous_actions for x in parts]),
            np.concatenate([x.starts for x in parts]),
        )

    @classmethod
    def open(cls, folder: str | Path) -> Pairs:
        """Memory-map the dataset in the directory `folder`, read-only."""
        count = int(Path(folder, _COUNT_FILE).read_text())

        def load_array(file: str) -> NDArray[Any]:
            return np.asarray(np.load(Path(folder, file), mmap_mode="r"))[:count]

        names = json.loads(Path(folder, "modalities.json").read_text())
        return cls(
            {name: load_array(f"features-{i}.npy") for i, name in enumerate(names)},
            {name: load_array(f"present-{i}.npy") for i, name in enumerate(names)},
            load_array("previous_actions.npy"),
            load_array("starts.npy"),
            load_array("state.npy") if Path(folder, "state.npy").exists() else None,
        )
