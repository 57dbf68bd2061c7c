"""Prediction of logged actions: from stored features, or by replaying raw observations."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..config.models import WorldConfig
from ..config.slices import parse_index
from ..config.specs import WorldSpec
from ..data.actions import create_zero_actions, to_world_actions
from ..data.pairs import Indices, Pairs
from ..inference.policy import Policy
from ..interfaces.world import Outcome, Rows, World
from .student import StudentNetwork


def measure_errors(predicted: NDArray[Any], logged: NDArray[Any]) -> dict[str, Any]:
    """Return the fields of an `OfflineScore` for world actions [frames] or [frames, size]."""
    if logged.ndim == 1:
        return {"frames": len(logged), "accuracy": float((predicted == logged).mean())}
    errors = predicted.astype(np.float64) - logged
    mean_square, variance = np.square(errors).mean(), logged.var(axis=0, dtype=np.float64).mean()
    return {
        "frames": len(logged),
        "r2": float(1 - mean_square / variance) if variance else None,
        "rmse": float(np.sqrt(mean_square)),
        "mae": float(abs(errors).mean()),
    }


@torch.no_grad()
def predict_actions(
    policy: Policy, pairs: Pairs, indices: Indices, modalities: Collection[str]
) -> NDArray[Any]:
    """Return a student's world actions at the ascending `indices`, [len(indices), chunk, ...].

    A memory unrolls over `indices` on the policy's own actions, because the logged ones would
    reveal the next action.
    """
    network = StudentNetwork(policy)
    stacks = {name: network.perception.stacks[name] for name in modalities}
    inputs = torch.cat(
        [network.perception.encode(x)[:, 0] for x in pairs.iter_batches(indices, stacks)]
    )
    if (memory := network.memory) is not None:
        segments = pairs.starts.cumsum()[indices]
        _, starts, lengths = np.unique(segments, return_index=True, return_counts=True)
        states = torch.zeros(len(indices), memory.size)
        actions = create_zero_actions(policy.spec.actions, len(indices))
        for step in range(lengths.max()):
            current = starts[lengths > step] + step
            previous, is_first = current - bool(step), torch.full((len(current),), not step)
            states[current] = memory.step(
                inputs[current], actions[previous], is_first, states[previous]
            )
            actions[current] = network.actor(states[current])
        inputs = states
    chunks: Tensor = network.student.predict_chunk(inputs)
    return to_world_actions(policy.spec.actions, chunks).numpy()


def convert_logged_observations(policy: Policy, observations: Mapping[str, NDArray[Any]]) -> None:
    """Give `observations` [frames, ...] the conventions of the live sensors, in place."""
    conversions = []
    for name in policy.modalities.names:
        modality = policy.modalities[name]
        part = observations[modality.sensor_name(name)][:, *parse_index(modality.config.slice)]
        conversions.append((part, modality.convert_logged(torch.from_numpy(part))))
    # Assign last, because several modalities may read one sensor.
    for part, converted in conversions:
        part[:] = converted.numpy()


class _ReplayConfig(WorldConfig):
    world_spec: WorldSpec

    endless_episode_steps = np.inf

    def spec(self) -> WorldSpec:
        """Return `world_spec`."""
        return self.world_spec


class ReplayWorld(World):
    """Plays back `observations`, whatever the actions. A seed selects one of `segments`.

    Attributes:
        episodes: The actions received in each episode so far, in the order of the resets.
    """

    def __init__(
        self,
        spec: WorldSpec,
        observations: Mapping[str, NDArray[Any]],
        segments: Sequence[range],
        count: int,
    ) -> None:
        super().__init__(_ReplayConfig(world_spec=spec), count)
        self._observations, self._segments = observations, segments
        self._positions, self._stops, self._episode_indices = np.zeros((3, count), np.int64)
        self.episodes: list[list[Any]] = []

    def reset(self, rows: Rows, seeds: NDArray[np.int64]) -> None:
        """Move each of `rows` to the start of its seed's segment."""
        for env_index, seed in zip(rows, seeds, strict=True):
            segment = self._segments[seed % len(self._segments)]
            self._positions[env_index], self._stops[env_index] = segment.start, segment.stop
            self._episode_indices[env_index] = len(self.episodes)
            self.episodes.append([])

    def step(self, rows: Rows, actions: NDArray[Any]) -> Outcome:
        """Record `actions`, and advance by one frame."""
        for index, action in zip(self._episode_indices[rows], actions.copy(), strict=True):
            self.episodes[index].append(action)
        self._positions[rows] += 1
        ended = self._positions[rows] == self._stops[rows]
        return Outcome(np.zeros(len(rows)), np.zeros_like(ended), ended)

    def read(self, sensor: str, rows: Rows) -> NDArray[Any]:
        """Return the current frames. The last one repeats as the final observation."""
        positions = np.minimum(self._positions[rows], self._stops[rows] - 1)
        return np.asarray(self._observations[sensor][positions])

    def get_last_actions(self, pass_count: int) -> list[NDArray[Any]]:
        """Return the actions of the last `pass_count` passes over all segments, by frame."""
        episodes = self.episodes[-pass_count * len(self._segments) :]
        return np.split(np.concatenate(episodes), pass_count)
