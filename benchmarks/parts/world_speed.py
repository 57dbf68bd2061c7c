"""Env steps per second of a world under random actions, for several sets of sensors."""

import time

import numpy as np

import modalbridge as mb

from ..figures import format_median_range, print_header, print_row
from ..options import Options

ENV_COUNT, STEPS, REPEATS = 256, 1000, 5
SENSORS: list[list[str]] = [[], ["image"], ["sound"], ["image", "sound"]]


def measure_step_rate(world: mb.World, sensors: list[str], step_count: int) -> float:
    """Return env steps per second, summed over envs, when `sensors` are read at every step."""
    rng, env_indices = np.random.default_rng(0), np.arange(world.count)
    world.reset(env_indices, env_indices)
    start = time.perf_counter()
    for _ in range(step_count):
        outcome = world.step(
            env_indices, mb.random_actions(world.spec.actions, len(env_indices), rng).numpy()
        )
        for sensor in sensors:
            world.read(sensor, env_indices)
        ended = np.flatnonzero(outcome.terminated | outcome.truncated)
        world.reset(ended, rng.integers(2**62, size=len(ended)))
    return step_count * world.count / (time.perf_counter() - start)


def main(options: Options) -> None:
    """Print the step rates of Hyperhot and Pendulum."""
    print_header("World", *(" and ".join(sensors) or "No sensor" for sensors in SENSORS))
    step_count, repeats = options.scale_count(STEPS), options.repeats or REPEATS
    for name in ("hyperhot", "pendulum"):
        world, cells = mb.make_world(name, ENV_COUNT), []
        for sensors in SENSORS:
            # The first round compiles the kernels.
            _, *rates = (measure_step_rate(world, sensors, step_count) for _ in range(1 + repeats))
            cells.append(format_median_range(rates, ",.0f"))
        print_row(name, *cells)
