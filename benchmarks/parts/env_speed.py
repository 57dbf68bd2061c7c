"""Step time of the single Gymnasium env, compared with that of its underlying world."""

import time

import numpy as np

import modalbridge as mb

from ..figures import format_median_range, print_header, print_row
from ..options import Options

STEPS, REPEATS = 3000, 3


def time_env_step(name: str, step_count: int) -> float:
    """Return the mean microseconds per step of `mb.make_env(name)` over `step_count` steps."""
    with mb.make_env(name) as env:
        env.action_space.seed(0)
        actions = [env.action_space.sample() for _ in range(step_count)]
        env.reset(seed=0)
        start = time.perf_counter()
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()
        seconds = time.perf_counter() - start
    return 1e6 * seconds / step_count


def time_world_step(name: str, step_count: int) -> float:
    """Return the mean microseconds to step world `name` and read all its sensors."""
    world, env_indices = mb.make_world(name), np.zeros(1, np.int64)
    actions = mb.random_actions(world.spec.actions, step_count, np.random.default_rng(0)).numpy()
    world.reset(env_indices, env_indices)
    start = time.perf_counter()
    for step, action in enumerate(actions[:, None]):
        outcome = world.step(env_indices, action)
        for sensor in world.spec.sensors:
            world.read(sensor, env_indices)
        if outcome.terminated[0] or outcome.truncated[0]:
            world.reset(env_indices, env_indices + step)
    return 1e6 * (time.perf_counter() - start) / step_count


def main(options: Options) -> None:
    """Print both step times for Pendulum and Hyperhot."""
    print_header("World", "Env step (microseconds)", "World step (microseconds)")
    step_count, repeats = options.scale_count(STEPS), options.repeats or REPEATS
    for name in ("pendulum", "hyperhot"):
        cells = []
        for measure in (time_env_step, time_world_step):
            # The first round compiles the kernels.
            _, *times = (measure(name, step_count) for _ in range(1 + repeats))
            cells.append(format_median_range(times, ".1f"))
        print_row(name, *cells)
