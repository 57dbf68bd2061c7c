"""Evaluation of a policy or of random actions on a fixed list of episode seeds."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch

from ..artifacts.results import Episode
from ..inference.policy import Policy
from ..interfaces.world import World
from ..monitoring.metrics import Callback
from ..monitoring.monitor import SILENT, Monitor
from ..utils.errors import InputError
from .actors import PolicyActor, RandomActor
from .loop import Rollout

DISCOUNT = 0.99


def evaluate(
    policy: Policy,
    world: World,
    modalities: Collection[str],
    seeds: Sequence[int],
    *,
    discount: float = DISCOUNT,
    monitor: Monitor = SILENT,
    callback: Callback | None = None,
) -> list[Episode]:
    """Run `policy` in `world` for one episode per seed, and return the episodes sorted by seed.

    Args:
        policy: The policy, which acts without exploration.
        world: The vectorized environment. Its specs must match the policy's.
        modalities: The only modalities that the policy observes.
        seeds: One reset seed per episode.
        discount: Discount factor per env step, for `Episode.discounted_reward`.
        monitor: Receives progress, and saves checkpoints.
        callback: Receives each `MetricsEvent`, and stops the stage by returning False.
    """
    monitor = monitor.with_callback(callback, "evaluate", None)
    sensors = resolve_policy_sensors(policy, world, modalities)
    actor = PolicyActor(policy.controller, modalities, world.count)
    repeat = policy.controller.action_repeat
    rollout = Rollout(world, actor, sensors, seeds, discount=discount, reset_period=repeat)
    episodes = sort_by_seed(run_episodes(rollout, monitor))
    if actor.rejected_count:
        monitor.record_warning(
            f"The health model rejected {'+'.join(sorted(modalities))} on {actor.rejected_count:,} "
            "env steps of evaluation, where Policy.act would have no usable sensor. Collect pairs "
            "that cover these observations, or set fallback.health_model=false."
        )
    return episodes


def resolve_policy_sensors(policy: Policy, world: World, modalities: Collection[str]) -> list[str]:
    """Return the sorted names of the sensors that `policy` reads for `modalities`.

    Raises:
        InputError: If their specs or the action spec differ between `policy` and `world`.
    """
    sensors = sorted(set(policy.controller.perception.get_sensor_names(modalities).values()))
    sensors_match = all(policy.spec.sensors[x].matches(world.spec.sensors.get(x)) for x in sensors)
    if world.spec.actions != policy.spec.actions or not sensors_match:
        raise InputError(
            f"The world's specs for the actions or sensors {sensors} differ from the policy's. "
            "Use world settings that keep their shapes and ranges."
        )
    return sensors


def evaluate_random(
    world: World,
    seeds: Sequence[int],
    *,
    discount: float = DISCOUNT,
    monitor: Monitor = SILENT,
    callback: Callback | None = None,
) -> list[Episode]:
    """Evaluate a uniform random action at every env step. The arguments are as in `evaluate`."""
    monitor = monitor.with_callback(callback, "evaluate", None)
    actor = RandomActor(world.spec.actions, np.random.default_rng(list(seeds[:1])))
    return sort_by_seed(run_episodes(Rollout(world, actor, [], seeds, discount=discount), monitor))


def sort_by_seed(episodes: Sequence[Episode]) -> list[Episode]:
    """Return `episodes` in ascending order of seed."""
    return sorted(episodes, key=lambda episode: episode.seed)


@torch.no_grad()
def run_episodes(rollout: Rollout, monitor: Monitor, statistics: object = None) -> list[Episode]:
    """Run `rollout` to its end, and return the episodes in the order of its seeds.

    `statistics` is any state of its actor that the caller reads afterwards, so checkpoints must
    keep it. `monitor` saves them.
    """
    episodes: dict[int, dict[str, Any]] = {}
    with monitor.show_progress("evaluate", len(rollout.seeds)) as update_progress:
        for step in rollout.iter_steps(monitor, outputs=[episodes, statistics]):
            for env_index, episode in zip(step.env_indices, step.episodes, strict=True):
                episodes[int(rollout.episode_indices[env_index])] = vars(episode)
            update_progress(len(episodes))
    has_wins = any(episode["won"] is not None for episode in episodes.values())
    if has_wins and rollout.world.config.explain_missing_wins():
        # The episodes that ended before the world first reported `won` were lost.
        episodes = {index: x | {"won": bool(x["won"])} for index, x in episodes.items()}
    return [Episode(**episodes[index]) for index in range(len(rollout.seeds))]
