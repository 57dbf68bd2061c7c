"""Single-threaded inference latency of `Policy.act` and of the exported ONNX model."""

import runpy
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import torch

import modalbridge as mb

from ..fixtures import get_hyperhot_run, get_pendulum_run
from ..options import ROOT, Options

STEPS = 1500
ONNX_RUNNER = ROOT / "examples/onnx_player.py"

Episode = list[dict[str, Any]]


def record_episodes(policy: mb.Policy, world: mb.World, step_count: int) -> list[Episode]:
    """Record `step_count` steps of `policy`, so that all cases are timed on the same inputs."""
    env_indices, ended = np.zeros(1, np.int64), True
    episodes: list[Episode] = []
    for step in range(step_count):
        if ended:
            world.reset(env_indices, np.array([step]))
            policy.reset()
            episodes.append([])
        observations = {
            sensor: world.read(sensor, env_indices)[0].copy() for sensor in policy.sensors
        }
        episodes[-1].append(observations)
        outcome = world.step(env_indices, np.array([policy.act(observations)]))
        ended = bool(outcome.terminated[0] or outcome.truncated[0])
    return episodes


def measure_latency(
    runner: Any, episodes: list[Episode], sensors: Sequence[str], repeat: int
) -> str:
    """Format the median and 99th percentile of `runner.act` on every `repeat`-th env step."""
    times = []
    for episode in episodes:
        runner.reset()
        for step, observations in enumerate(episode):
            inputs = {sensor: observations[sensor] for sensor in sensors}
            start = time.perf_counter()
            runner.act(inputs)
            if step % repeat == 0:
                times.append(time.perf_counter() - start)
    p50, p99 = 1000 * np.percentile(times, [50, 99])
    return f"{p50:.2f} ms (99th percentile {p99:.2f})"


def time_policy(policy: mb.Policy, recipe: mb.Recipe, step_count: int, model: Path) -> None:
    """Export `policy` to `model` and print both latencies for each subset of its sensors."""
    with closing(recipe.world.build(1)) as world:
        episodes = record_episodes(policy, world, step_count)
    mb.export_onnx(policy, model)
    print(f"{recipe.world_name}, whose ONNX model has {model.stat().st_size / 1e6:.1f} MB:")
    runners = {"Policy.act": policy, "ONNX": runpy.run_path(str(ONNX_RUNNER))["OnnxPlayer"](model)}
    count = len(policy.sensors)
    min_count = count if isinstance(policy.controller.perception, mb.RawSenses) else 1
    for size in range(min_count, count + 1):
        for sensors in combinations(policy.sensors, size):
            for name, runner in runners.items():
                latency = measure_latency(
                    runner, episodes, sensors, policy.controller.action_repeat
                )
                print(f"{name:10} by {'+'.join(sensors):12} {latency}")


def main(options: Options) -> None:
    """Print the latencies of `options.run`, or of the Pendulum and Hyperhot fixtures."""
    torch.set_num_threads(1)
    for run in (
        [options.run] if options.run else [get_pendulum_run(options), get_hyperhot_run(options)]
    ):
        policy = mb.Policy.load(min(run.glob("seed-*/policy")))
        recipe = mb.Recipe.load(run / "recipe.toml")
        with tempfile.TemporaryDirectory() as temp_directory:
            time_policy(
                policy, recipe, options.scale_count(STEPS), Path(temp_directory, "policy.onnx")
            )
