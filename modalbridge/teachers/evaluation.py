"""Evaluation of a teacher on its own sensors."""

from collections.abc import Sequence

from ..artifacts.results import Episode
from ..interfaces.world import World
from ..monitoring.monitor import Monitor
from ..rollout.evaluation import run_episodes, sort_by_seed
from ..rollout.loop import Rollout
from .base import Teacher


def evaluate_teacher(
    teacher: Teacher, world: World, seeds: Sequence[int], discount: float, monitor: Monitor
) -> list[Episode]:
    """Let `teacher` play one episode of `world` per seed, and return them sorted by seed."""
    actor, repeat = teacher.create_actor(world.count), world.config.action_repeat
    rollout = Rollout(world, actor, teacher.sensors, seeds, action_repeat=repeat, discount=discount)
    return sort_by_seed(run_episodes(rollout, monitor))
