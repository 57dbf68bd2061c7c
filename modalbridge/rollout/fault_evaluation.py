"""Policy evaluation under sensor faults, with fault detection rates and delays."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch

from ..artifacts.results import Detection, Episode
from ..config.faults import Fault
from ..inference.env_states import create_full_masks
from ..inference.policy import Policy
from ..inference.statuses import USED
from ..interfaces.world import Rows, World
from ..monitoring.metrics import Callback
from ..monitoring.monitor import SILENT, Monitor
from ..nn.state import Stateful
from ..utils.seeds import SeedPurpose, get_episode_seeds
from ..wrappers.corruptions import CORRUPTIONS, SensorStatistics
from ..wrappers.faults import FaultInjector
from .actors import PolicyActor, RandomActor
from .evaluation import DISCOUNT, resolve_policy_sensors, run_episodes, sort_by_seed
from .loop import Mask, Observations, Rollout

STD_EPISODES, STD_EPISODE_STEPS = 32, 50


@dataclass(frozen=True)
class FaultResult:
    """The episodes under one fault, sorted by seed, and its detection statistics."""

    episodes: list[Episode]
    detection: Detection


def evaluate_fault(
    policy: Policy,
    world: World,
    modalities: Collection[str],
    seeds: Sequence[int],
    fault: Fault,
    *,
    fallback: bool = True,
    discount: float = DISCOUNT,
    monitor: Monitor = SILENT,
    callback: Callback | None = None,
) -> FaultResult:
    """Evaluate `policy` while `fault` is injected into one sensor.

    If `fallback` is False, missing values become 0 and fault detection is off. The other
    arguments are as in `evaluate`.
    """
    monitor = monitor.with_callback(callback, "faults", None)
    arguments = policy, world, modalities, seeds
    return evaluate_faults(*arguments, [fault], fallback, discount, monitor)[0]


def evaluate_faults(
    policy: Policy,
    world: World,
    modalities: Collection[str],
    seeds: Sequence[int],
    faults: Sequence[Fault],
    fallback: bool,
    discount: float,
    monitor: Monitor,
) -> list[FaultResult]:
    """Run `evaluate_fault` for several `faults` of one sensor, batched in a single rollout."""
    sensors = resolve_policy_sensors(policy, world, modalities)
    for fault in faults:
        fault.check({sensor: world.spec.sensors[sensor] for sensor in sensors})
    [sensor] = {fault.sensor for fault in faults}
    statistics = SensorStatistics(*np.zeros((3, *world.spec.sensors[sensor].shape)))
    if any(fault.kind in CORRUPTIONS for fault in faults):
        statistics = _estimate_statistics(world, sensor)
    injector = FaultInjector(faults, world.spec.sensors[sensor], world.count, statistics)
    policy = policy if fallback else policy.with_fallback(repetition=[], health_model=False)
    actor = _FaultInjectingActor(policy, modalities, world.count, injector, seeds, fallback)
    args, counters = (world, actor, sensors, [*seeds] * len(faults)), actor.counters
    repeat = policy.controller.action_repeat
    rollout = Rollout(*args, discount=discount, reset_period=repeat, on_reset=actor.start_episodes)
    episodes = run_episodes(rollout, monitor, counters)
    slices = (slice(i * len(seeds), (i + 1) * len(seeds)) for i in range(len(faults)))
    return [FaultResult(sort_by_seed(episodes[x]), counters.compute_detection(x)) for x in slices]


class _DetectionCounters(Stateful):
    """Counters per episode, so that a restarted one counts once. Steps are -1 until they occur."""

    def __init__(self, episode_count: int) -> None:
        self.healthy_count, self.false_alarms = np.zeros((2, episode_count), np.int64)
        self.onset_step, self.detection_step = np.full((2, episode_count), -1)

    def reset_episodes(self, episodes: Rows) -> None:
        """Reset the counters at the episode indices `episodes`."""
        self.healthy_count[episodes] = self.false_alarms[episodes] = 0
        self.onset_step[episodes] = self.detection_step[episodes] = -1

    def record_step(self, episodes: Rows, env_steps: Rows, excluded: Mask, faulty: Mask) -> None:
        """Count one env step of `episodes`. `excluded` and `faulty` are [modalities, batch]."""
        self.healthy_count[episodes] += (~faulty).sum(axis=0)
        self.false_alarms[episodes] += (excluded & ~faulty).sum(axis=0)
        for first, flags in ((self.onset_step, faulty), (self.detection_step, excluded & faulty)):
            new = flags.any(axis=0) & (first[episodes] < 0)
            first[episodes[new]] = env_steps[new]

    def compute_detection(self, episodes: slice) -> Detection:
        """Return the detection rate, mean delay in env steps and false alarm rate of `episodes`."""
        onset_step, detection_step = self.onset_step[episodes], self.detection_step[episodes]
        faulty_count = int((onset_step >= 0).sum())
        healthy_count = int(self.healthy_count[episodes].sum())
        delays = (detection_step - onset_step)[detection_step >= 0].tolist()
        return Detection(
            len(delays) / faulty_count if faulty_count else None,
            fmean(delays) if delays else None,
            int(self.false_alarms[episodes].sum()) / healthy_count if healthy_count else None,
        )


class _FaultInjectingActor(PolicyActor):
    """Corrupts the observations of `policy`. Runs `seeds` once per fault, in order."""

    state_attributes = (*PolicyActor.state_attributes, "_injector", "_env_steps", "_episodes")

    def __init__(
        self,
        policy: Policy,
        modalities: Collection[str],
        env_count: int,
        injector: FaultInjector,
        seeds: Sequence[int],
        fallback: bool,
    ) -> None:
        super().__init__(policy.controller, modalities, env_count)
        self._injector, self._seeds, self._fallback = injector, seeds, fallback
        self._names, self._frame_rate = sorted(modalities), policy.spec.frames_per_second or 1
        spec, faults = policy.spec, injector.faults
        configs = [(name, policy.modalities[name].config) for name in self._names]
        self._affected = np.array([[f.affects_modality(spec, *x) for f in faults] for x in configs])
        self._env_steps, self._episodes = np.zeros((2, env_count), np.int64)
        self.counters = _DetectionCounters(len(seeds) * len(faults))

    def start_episodes(self, env_indices: Rows, episode_indices: Rows) -> None:
        """Assign the fault and seed of `episode_indices` to `env_indices`."""
        fault_indices, seed_indices = np.divmod(episode_indices, len(self._seeds))
        seeds = [self._seeds[i] for i in seed_indices]
        self._injector.start_episodes(env_indices, seeds, fault_indices)
        self._env_steps[env_indices], self._episodes[env_indices] = 0, episode_indices
        self.counters.reset_episodes(episode_indices)

    def observe(self, env_indices: Rows, observations: Observations, first: bool) -> None:
        """Inject the fault into `observations`, step the controller and count detections."""
        sensor, env_steps = self._injector.faults[0].sensor, self._env_steps[env_indices]
        clean = observations[sensor]
        delivery = self._injector.inject_faults(env_indices, env_steps, clean.numpy())
        delivered = {**observations, sensor: torch.from_numpy(delivery.observations)}
        present, timestamps, now = create_full_masks(observations), None, None
        if self._fallback:
            present[sensor] = torch.from_numpy(delivery.present)
            if (is_timed := ~np.isnan(delivery.timestamps)).any():
                now = torch.from_numpy(np.where(is_timed, env_steps / self._frame_rate, np.nan))
                timestamps = dict.fromkeys(observations, now)
                timestamps[sensor] = torch.from_numpy(delivery.timestamps / self._frame_rate)
        else:
            delivered[sensor] = delivered[sensor].nan_to_num(0).to(clean.dtype)
        previous = self._states.get(env_indices, first)
        actions, state = self._controller.forward(delivered, present, previous, timestamps, now)
        self._store_outputs(env_indices, actions, state)
        excluded = np.stack([state[f"reason/{name}"].numpy() != USED for name in self._names])
        episode_indices = self._episodes[env_indices]
        affected = self._affected[:, episode_indices // len(self._seeds)]
        self.counters.record_step(episode_indices, env_steps, excluded, affected & delivery.faulty)
        self._env_steps[env_indices] += 1


def _estimate_statistics(world: World, sensor: str) -> SensorStatistics:
    """Estimate the statistics of the finite values of `sensor`, with seeded random actions."""
    shape = world.spec.sensors[sensor].shape
    sums, (low, high) = np.zeros((3, *shape)), np.full((2, 1, *shape), np.nan)

    class MomentAccumulator(RandomActor):
        def observe(self, env_indices: Rows, observations: Observations, first: bool) -> None:
            values = observations[sensor].double().nan_to_num(*[np.nan] * 3).numpy()
            np.fmin(low, values, out=low)
            np.fmax(high, values, out=high)
            sums[:] += np.nan_to_num([~np.isnan(values[0]), values[0], values[0] ** 2])

    for seed in get_episode_seeds(0, SeedPurpose.DATA)[:STD_EPISODES]:
        actor = MomentAccumulator(world.spec.actions, np.random.default_rng(seed))
        list(Rollout(world, actor, [sensor], [seed], max_steps=STD_EPISODE_STEPS))
    mean, mean_square = sums[1:] / sums[0].clip(min=1)
    std = np.sqrt((mean_square - mean**2).clip(min=0))
    return SensorStatistics(*np.nan_to_num([low[0], high[0], std]))
