"""The actions, episodes and raw observations that belong to each pair of a logged dataset."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise, starmap
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..config.action_converter import ActionConverter
from ..config.action_spaces import ArraySpace
from ..config.slices import parse_index
from ..config.specs import (
    ActionSpec,
    ContinuousActions,
    DiscreteActions,
    WorldSpec,
    check_action_count,
    flatten_action_space,
)
from ..data.actions import create_zero_actions, to_agent_actions, to_world_actions
from ..data.logs.arrays import LoggedRecording
from ..data.logs.dataset import LogDataset
from ..data.logs.names import ACTIONS
from ..data.logs.timeline import Timeline
from ..data.pairs import Indices
from ..utils.errors import InputError
from .log_reading import SensorReader, read_agent_actions

type Mask = NDArray[np.bool_]
RAW_CHUNK_FRAMES = 64
# One integer with a wider range is a quantity, such as a pulse width, rather than a class.
MAX_INFERRED_CLASSES = 256


@dataclass(frozen=True)
class LoggedSteps:
    """What the logs say about each pair. Every array is [pairs, ...].

    Attributes:
        episodes: The episode's index, in the order of reading.
        steps: The frame's index within its episode.
        segments: The number of gaps before the frame in its recording.
        actions: The action taken at the frame: a world action, or as logged without a world.
        has_action: Whether `actions` is valid.
    """

    episodes: Indices
    steps: Indices
    segments: Indices
    actions: NDArray[Any]
    has_action: Mask

    def find_later_indices(self, indices: Indices, delay: int) -> Indices:
        """Return the labeled pair `delay` frames after each of `indices`, with no gap, or -1."""
        later = np.minimum(indices + delay, len(self.steps) - 1)
        is_valid = (self.episodes[later] == self.episodes[indices]) & self.has_action[later]
        is_valid &= self.segments[later] == self.segments[indices]
        return np.where(is_valid & (self.steps[later] == self.steps[indices] + delay), later, -1)


@dataclass(frozen=True)
class LogIndex:
    """`logs`, and the (recording, frame) of each of their pairs: `origins` [pairs, 2]."""

    logs: LogDataset
    origins: Indices
    scratch_directory: Path

    def _iter_recordings(
        self, indices: Indices
    ) -> Iterator[tuple[LoggedRecording, Timeline, slice]]:
        """Yield each recording with its part of the ascending `indices`, which may be empty."""
        recordings = self.logs.recordings
        bounds = np.searchsorted(self.origins[indices, 0], np.arange(len(recordings) + 1))
        for recording, part in zip(recordings, starmap(slice, pairwise(bounds)), strict=True):
            yield recording, Timeline(self.logs, recording, self.scratch_directory), part

    def read_steps(self, world: WorldSpec | None) -> LoggedSteps:
        """Read the episode and the action of every pair, or raise InputError for invalid ones."""
        count, episode_count = len(self.origins), 0
        parts: list[Any] = []
        episodes, steps, segments = np.zeros((3, count), np.int64)
        has_action = np.zeros(count, bool)
        # An episode with no pair keeps its index, so that the split is the same for any sensors.
        for recording, timeline, part in self._iter_recordings(np.arange(count)):
            frames, numbers = self.origins[part, 1], np.cumsum(timeline.starts) - 1
            segments[part] = np.cumsum(timeline.gaps)[frames]
            episodes[part] = episode_count + numbers[frames]
            steps[part] = frames - np.flatnonzero(timeline.starts)[numbers[frames]]
            episode_count += int(timeline.starts.sum())
            if not len(frames) or (array := self.logs.get_metadata(recording, ACTIONS)) is None:
                continue
            rows = timeline.find_label_rows(array)[frames]
            has_action[part], rows = rows >= 0, rows[rows >= 0]
            shape = tuple(create_zero_actions(world.actions).shape) if world else array.shape[1:]
            values = read_agent_actions(array, rows, world, shape, self.scratch_directory)
            if world:
                values = to_world_actions(world.actions, torch.from_numpy(values)).numpy()
            elif parts and parts[0].shape[1:] != shape:
                raise array.make_error(f"is {array}, unlike earlier ones. Log one action shape.")
            is_integer = world.actions.kind == "discrete" if world else array.dtype.kind != "f"
            parts.append(values.astype(np.int64 if is_integer else np.float32))
        if not has_action.any():
            raise InputError(f"{self.logs.config.path} has no action for any frame. Log 'actions'.")
        values = np.concatenate(parts)
        actions = np.zeros((count, *values.shape[1:]), values.dtype)
        actions[has_action] = values
        return LoggedSteps(episodes, steps, segments, actions, has_action)

    def read_observations(self, sensor: str, indices: Indices, output: NDArray[Any]) -> None:
        """Write the raw observations at the ascending `indices` to `output`, where they exist."""
        for recording, timeline, part in self._iter_recordings(indices):
            if sensor in recording.arrays and part.start < part.stop:
                reader = SensorReader(
                    self.logs, recording.arrays[sensor], timeline, self.scratch_directory
                )
                positions = np.arange(len(indices))[part]
                for chunk in np.array_split(
                    positions, math.ceil(len(positions) / RAW_CHUNK_FRAMES)
                ):
                    present, values = reader.read_observations(self.origins[indices[chunk], 1])
                    output[chunk[present]] = values

    def read_vectors(
        self, slices: Mapping[str, tuple[str, str | None]], size: int, indices: Indices
    ) -> dict[str, NDArray[np.float32]]:
        """Read each (sensor, slice) in `slices` that is a vector of `size`. Gaps are NaN."""
        vectors = {}
        for name, (sensor, text) in slices.items():
            spec, index = self.logs.specs[sensor], parse_index(text)
            is_vector = len(spec.shape) <= 1 and not spec.text
            if is_vector and np.zeros(spec.shape)[index].size == size:
                values = np.full((len(indices), *spec.shape), np.nan, np.float32)
                self.read_observations(sensor, indices, values)
                vectors[name] = values[:, *index].reshape(len(indices), size)
        return vectors


def infer_action_space(actions: NDArray[Any], discrete: bool | None) -> ArraySpace:
    """Return the smallest space that contains the logged `actions` [count, ...].

    Its elements are integers if `discrete`, or if that is None and `actions` are integers
    other than a single one of over `MAX_INFERRED_CLASSES` values.
    """
    if discrete and (actions != actions.round()).any():
        raise InputError("protocol.discrete is true, but the logged actions have fractions.")
    is_quantity = actions[0].size == 1 and np.ptp(actions) >= MAX_INFERRED_CLASSES
    is_integer = actions.dtype.kind != "f" and not is_quantity if discrete is None else discrete
    flat = actions.reshape(len(actions), -1).astype(np.int64 if is_integer else np.float32)
    bounds = {"low": tuple(flat.min(axis=0).tolist()), "high": tuple(flat.max(axis=0).tolist())}
    if is_integer and flat.shape[1] == 1:
        space = ArraySpace(kind="discrete", shape=(), dtype="int64", **bounds)
    else:
        space = ArraySpace(kind="box", shape=actions.shape[1:], dtype=flat.dtype.name, **bounds)
    check_action_count(flatten_action_space(space))
    return space


def encode_logged_actions(actions: NDArray[Any], spec: WorldSpec) -> NDArray[Any]:
    """Convert logged `actions` to world actions of `spec`, keeping any outside its space wrong."""
    converter, flat = ActionConverter(space := spec.action_space), actions.reshape(len(actions), -1)
    if not isinstance(space, ArraySpace) or flat.shape[1] != converter.element_count:
        raise InputError(f"The logged actions have {flat.shape[1]} elements, unlike {space!r}.")
    if isinstance(spec.actions, ContinuousActions) and not space.is_categorical:
        return flat.astype(np.float32)
    clipped = flat.clip(space.low, space.high)
    encoded = converter.encode_elements(clipped.astype(np.float64))
    if isinstance(spec.actions, DiscreteActions):
        encoded[(clipped != flat).any(axis=1)] = spec.actions.start - 1
    return encoded


def build_labels(
    steps: LoggedSteps, indices: Indices, actions: ActionSpec, chunk: int, action_repeat: int
) -> NDArray[Any]:
    """Return the agent actions at `indices`, [len(indices), chunk, ...].

    `steps` has world actions. The last action before an episode's end or a gap pads a chunk.
    """
    columns = [indices]
    for offset in range(1, chunk):
        later = steps.find_later_indices(indices, offset * action_repeat)
        columns.append(np.where(later >= 0, later, columns[-1]))
    labels = to_agent_actions(actions, torch.from_numpy(steps.actions)).numpy()
    return np.asarray(labels[np.stack(columns, axis=1)])
