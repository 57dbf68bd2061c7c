"""Collection of paired observations, with a behavior policy that never receives a reward."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from ..config.models import DataConfig, WorldConfig
from ..config.specs import WorldSpec
from ..data.actions import create_zero_actions, random_actions, to_world_actions
from ..data.batch import where_present
from ..data.pairs import Pairs
from ..inference.policy import Policy
from ..interfaces.modality import Modality
from ..interfaces.world import Rows, World
from ..monitoring.metrics import Callback
from ..monitoring.monitor import SILENT, Monitor
from ..nn.matmul import select_matmul_backend
from ..nn.state import Stateful
from ..rollout.actors import PolicyActor
from ..rollout.evaluation import resolve_policy_sensors
from ..rollout.loop import Observations, Rollout
from ..utils.errors import InputError, SettingError
from ..utils.seeds import SeedPurpose, derive_seed, get_episode_seeds
from ..wrappers.retries import RetryWrapper
from .disk_space import compute_pair_bytes, prepare_pair_storage
from .sentinels import mask_sentinels

MIN_STEPS_PER_ENV = 500


def choose_collection_env_count(config: DataConfig, world: WorldConfig) -> int:
    """Return the number of parallel environments with which to collect `config.pairs` pairs.

    Each gets at least MIN_STEPS_PER_ENV steps, so that episode starts do not dominate the data.
    """
    return max(1, min(config.worlds or world.usual_count, config.pairs // MIN_STEPS_PER_ENV))


def get_probe_size(config: DataConfig, world: WorldSpec) -> int:
    """Return the flattened size of the probe sensor that `config` selects in `world`, or 0."""
    probe = config.resolve_probe_sensor(world)
    return math.prod(world.sensors[probe].shape) if probe else 0


@dataclass(frozen=True)
class Driver:
    """The behavior policy for `collect_pairs`.

    Attributes:
        policy: Selects the actions.
        modalities: The modalities that `policy` observes.
        random_share: Probability of a uniform random action at each env step.
    """

    policy: Policy
    modalities: Collection[str]
    random_share: float = 0.0


@dataclass(eq=False)
class PairRecorder(Stateful):
    """A `RolloutActor` that writes each environment's steps to a contiguous slice of `pairs`."""

    state_attributes: ClassVar[tuple[str, ...]] = (
        *("pair_count", "sentinel_counts", "rng"),
        *("_cursor", "_action", "_episode_start", "_actor"),
    )

    pairs: Pairs
    modalities: Mapping[str, Modality]
    world: World
    config: DataConfig
    rng: np.random.Generator
    driver: Driver | None

    def __post_init__(self) -> None:
        env_count, driver, self.pair_count = self.world.count, self.driver, 0
        self.sentinel_counts = dict.fromkeys(self.modalities, 0)
        self._action_spec = actions = self.world.spec.actions
        self._probe = self.config.resolve_probe_sensor(self.world.spec)
        bounds = np.arange(env_count + 1) * len(self.pairs) // env_count
        self._cursor, self._end = bounds[:-1].copy(), bounds[1:]
        self._action = create_zero_actions(actions, env_count)
        self._episode_start = np.ones(env_count, bool)
        self._actor = driver and PolicyActor(driver.policy.controller, driver.modalities, env_count)

    def is_full(self) -> bool:
        """Return whether every pair has been written."""
        return self.pair_count == len(self.pairs)

    def observe(self, env_indices: Rows, observations: Observations, first: bool) -> None:
        """Write the features of `observations` for those `env_indices` whose slice has space."""
        if self._actor:
            self._actor.observe(env_indices, observations, first)
        self._episode_start[env_indices] = first
        if first:
            self._action[env_indices] = 0
        has_space = self._cursor[env_indices] < self._end[env_indices]
        indices = self._cursor[env_indices[has_space]]
        for name, modality in self.modalities.items():
            try:
                values = modality.part_of(observations[modality.sensor_name(name)])
                modality.require_finite(values, name, recording=True)
                modality.check(values)
            except InputError as error:
                raise SettingError(f"modalities.{name}", str(error)) from None
            self.pairs.features[name][indices] = modality.features(values).numpy()[has_space]
            self.pairs.present[name][indices] = True
            recorded = values if has_space.all() else values[torch.from_numpy(has_space)]
            self.sentinel_counts[name] += modality.count_sentinels(recorded) if len(indices) else 0
        if self._probe and self.pairs.state is not None:
            state = observations[self._probe].reshape(len(env_indices), -1)
            self.pairs.state[indices] = state.numpy()[has_space]
        self.pairs.previous_actions[indices] = self._action.numpy()[env_indices[has_space]]
        self.pairs.starts[indices] = first
        self._cursor[env_indices] += has_space
        self.pair_count += len(indices)

    def act(self, env_indices: Rows) -> Tensor:
        """Return sticky random actions for `env_indices`, or the driver's epsilon-greedy ones."""
        count = len(env_indices)
        repeated = (self.rng.random(count) < self.config.hold) & ~self._episode_start[env_indices]
        sampled = random_actions(self._action_spec, count, self.rng)
        actions = where_present(torch.from_numpy(repeated), self._action[env_indices], sampled)
        if self.driver and self._actor:
            explores = torch.from_numpy(self.rng.random(count) < self.driver.random_share)
            actions = where_present(explores, sampled, self._actor.agent_actions[env_indices])
            self._actor.override_actions(env_indices, actions)
        self._action[env_indices] = actions
        return to_world_actions(self._action_spec, self._action[env_indices])


@torch.no_grad()
@select_matmul_backend(large=True)
def collect_pairs(
    world: World,
    modalities: Mapping[str, Modality],
    config: DataConfig,
    *,
    driver: Driver | None = None,
    unseen: bool = False,
    seed: int = 0,
    folder: str | Path | None = None,
    monitor: Monitor = SILENT,
    callback: Callback | None = None,
) -> Pairs:
    """Collect `config.pairs` reward-free pairs from every environment of `world`.

    Args:
        world: The vectorized environment.
        modalities: The modalities whose features are stored, by name.
        config: The pair count and exploration settings.
        driver: The behavior policy. If None, actions are random.
        unseen: Whether to use the test episodes of `seed` instead of its data episodes.
        seed: Seed of the episodes and the actions.
        folder: Directory for memory-mapped pairs. If None, they stay in memory.
        monitor: Receives progress, and saves checkpoints.
        callback: Receives each `MetricsEvent`, and stops the stage by returning False.
    """
    monitor = monitor.with_callback(callback, "data", seed)
    zero_features = {name: modality.blank_feature() for name, modality in modalities.items()}
    probe, probe_size = config.resolve_probe_sensor(world.spec), get_probe_size(config, world.spec)
    required_bytes = config.pairs * compute_pair_bytes(modalities, probe_size)
    path, monitor = prepare_pair_storage(folder, monitor, required_bytes, "data.pairs", "the pairs")
    action = create_zero_actions(world.spec.actions)
    pairs = Pairs.allocate(config.pairs, zero_features, action, probe_size, path, monitor.resumes)
    purpose = SeedPurpose.TEST if unseen else SeedPurpose.DATA
    rng = np.random.default_rng(derive_seed(seed, purpose))
    recorder = PairRecorder(pairs, modalities, world, config, rng, driver)
    sensors = {modality.sensor_name(name) for name, modality in modalities.items()}
    sensors |= {probe} if probe else set()
    if driver:
        sensors.update(resolve_policy_sensors(driver.policy, world, driver.modalities))
    if config.retries:
        world = RetryWrapper(world, config.retries, config.rewind, rng)
    seeds = get_episode_seeds(seed, purpose)
    rollout = Rollout(world, recorder, sorted(sensors), seeds, max_steps=config.episode_frames)
    with monitor.show_progress("data", config.pairs) as update_progress:
        for _ in rollout.iter_steps(monitor, until=recorder.is_full):
            update_progress(recorder.pair_count)
    mask_sentinels(pairs, modalities, recorder.sentinel_counts, monitor)
    return pairs
