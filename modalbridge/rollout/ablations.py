"""Policy evaluation with a modality removed, or its observations taken from another episode."""

from collections.abc import Mapping, Sequence
from math import prod

import numpy as np
from torch import Tensor

from ..artifacts.results import Episode
from ..config.slices import parse_index
from ..inference.policy import Policy
from ..interfaces.world import Rows, World
from ..monitoring.monitor import Monitor
from .actors import PolicyActor
from .evaluation import resolve_policy_sensors, run_episodes
from .loop import Observations, Rollout

MAX_RECORDING_BYTES = 2**28


class _EpisodeTrackingActor(PolicyActor):
    """Runs `policy` on `modalities` in `world`, and knows each env's episode index."""

    def __init__(self, policy: Policy, world: World, modalities: Sequence[str]) -> None:
        super().__init__(policy.controller, modalities, world.count)
        self._world, self._sensors = world, resolve_policy_sensors(policy, world, modalities)
        self._modalities = {name: policy.modalities[name] for name in modalities}
        self._episode_indices = np.zeros(world.count, np.int64)

    def run_seeds(self, seeds: Sequence[int], max_steps: int, monitor: Monitor) -> list[Episode]:
        """Run one episode of at most `max_steps` env steps for each of `seeds`, in order."""
        args, period = (self._world, self, self._sensors, seeds), self._controller.action_repeat
        on_reset = self._episode_indices.put
        rollout = Rollout(*args, max_steps=max_steps, reset_period=period, on_reset=on_reset)
        return run_episodes(rollout, monitor)

    def _get_part(self, name: str, observations: Observations) -> Tensor:
        """Return the view of `observations` that the modality `name` reads."""
        modality = self._modalities[name]
        index = parse_index(modality.config.slice)
        return observations[modality.sensor_name(name)][slice(None), *index]


class _RecordingActor(_EpisodeTrackingActor):
    """Appends each modality's observations to `recordings`, by episode index."""

    def __init__(self, policy: Policy, world: World, modalities: Sequence[str]) -> None:
        super().__init__(policy, world, modalities)
        self.recordings: dict[int, list[dict[str, Tensor]]] = {}

    def observe(self, env_indices: Rows, observations: Observations, first: bool) -> None:
        parts = {name: self._get_part(name, observations).clone() for name in self._modalities}
        for position, index in enumerate(self._episode_indices[env_indices].tolist()):
            frame = {name: part[position] for name, part in parts.items()}
            self.recordings.setdefault(index, []).append(frame)
        super().observe(env_indices, observations, first)


class _SwappingActor(_EpisodeTrackingActor):
    """In episode i, replaces the modality `swaps[i][0]` with `frames` from index `swaps[i][1]` on.

    `changed` has the modalities for which a replacement differed from the true observation.
    """

    def __init__(
        self,
        policy: Policy,
        world: World,
        modalities: Sequence[str],
        frames: Sequence[Mapping[str, Tensor]],
        swaps: Sequence[tuple[str, int]],
    ) -> None:
        super().__init__(policy, world, modalities)
        self._frames, self._swaps = frames, swaps
        self._env_steps, self.changed = np.zeros(world.count, np.int64), set[str]()

    def observe(self, env_indices: Rows, observations: Observations, first: bool) -> None:
        self._env_steps[env_indices] = 0 if first else self._env_steps[env_indices] + 1
        observations = {sensor: values.clone() for sensor, values in observations.items()}
        parts = {name: self._get_part(name, observations) for name in self._modalities}
        for position, env_index in enumerate(env_indices):
            name, start = self._swaps[self._episode_indices[env_index]]
            frame = self._frames[(start + self._env_steps[env_index]) % len(self._frames)][name]
            if name not in self.changed and not np.array_equal(
                frame.numpy(), parts[name][position].numpy(), equal_nan=True
            ):
                self.changed.add(name)
            parts[name][position] = frame
        super().observe(env_indices, observations, first)


def evaluate_subset(
    policy: Policy,
    world: World,
    modalities: Sequence[str],
    seeds: Sequence[int],
    max_steps: int,
    monitor: Monitor,
) -> list[Episode]:
    """Return the episodes of `seeds` on `modalities` alone, truncated at `max_steps` env steps."""
    return _EpisodeTrackingActor(policy, world, modalities).run_seeds(seeds, max_steps, monitor)


def evaluate_swaps(
    policy: Policy,
    world: World,
    modalities: Sequence[str],
    seeds: Sequence[int],
    donor_seeds: Sequence[int],
    max_steps: int,
    monitor: Monitor,
) -> dict[str, list[Episode]]:
    """Return the episodes of `seeds` with each of `modalities` swapped in turn.

    The policy first plays the episodes of `donor_seeds` intact. A swap replays one of them from
    its start, followed by the next if it is too short. A modality is omitted from the result if
    swapping changed none of its observations.
    """
    specs = [policy.modalities[name].sensor for name in modalities]
    step_bytes = sum(prod(spec.shape) * np.dtype(spec.dtype).itemsize for spec in specs)
    donor_steps = max(MAX_RECORDING_BYTES // (step_bytes * len(donor_seeds)), 1)
    recorder = _RecordingActor(policy, world, modalities)
    recorder.run_seeds(donor_seeds, min(donor_steps, max_steps), monitor)
    donors = [recorder.recordings[index] for index in range(len(donor_seeds))]
    frames = [frame for donor in donors for frame in donor]

    # Donors are drawn at random, because a fixed order could resonate with a world's use of seeds.
    offsets = np.cumsum([0, *map(len, donors[:-1])])
    starts = np.random.default_rng(donor_seeds[0]).choice(offsets, len(seeds)).tolist()
    swaps = [(name, start) for name in modalities for start in starts]
    actor = _SwappingActor(policy, world, modalities, frames, swaps)
    episodes = actor.run_seeds([*seeds] * len(modalities), max_steps, monitor)
    return {
        name: episodes[index * len(seeds) : (index + 1) * len(seeds)]
        for index, name in enumerate(modalities)
        if name in actor.changed
    }
