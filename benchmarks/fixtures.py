"""Runs, pairs and logs that benchmarks share. They are cached on disk and survive code changes."""

import json
import sys
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import modalbridge as mb
from modalbridge.recipes.builders import build_modalities

from . import processes
from .options import Options

HEADLINE = "hyperhot_avae_dqn"
PAIR_COUNT = 16_000
TINY_SIZE = 0.001
# MultiVae, and what it imports beyond the development environment. This torchvision requires
# torch 2.14 or later.
MULTIVAE_PACKAGES = (
    "multivae==1.0.3",
    "pythae==0.1.2",
    "torchvision==0.29.2",
    "nltk==3.10.4",
    "scikit-learn==1.10.0",
    "defusedxml",
    "joblib",
    "narwhals",
    "regex",
    "threadpoolctl",
)


def build_scaled_overrides(name: str, size: float) -> dict[str, int]:
    """Return overrides that multiply the step and sample counts of recipe `name` by `size`.

    The recipe must have an encoder and an off-policy agent.
    """
    tables = mb.Recipe.load(name).to_dict()
    minimums = {
        "data.pairs": 1000,
        "encoder.steps": 5,
        "agent.steps": 2048,
        "agent.warm_up": 0,
        "protocol.episodes": 8,
    }
    overrides = {}
    for key, minimum in minimums.items():
        table, field = key.split(".")
        overrides[key] = max(round(tables[table][field] * size), minimum)
    return overrides


def format_overrides(overrides: Mapping[str, Any]) -> list[str]:
    """Format `overrides` as `--set` command-line arguments."""
    return [f"--set={key}={json.dumps(value)}" for key, value in overrides.items()]


def ensure_directory(directory: Path, write_fixture: Callable[[Path], object]) -> Path:
    """Return `directory`, first creating it atomically with `write_fixture` if it is missing."""
    if not directory.exists():
        print(f"Creating {directory}", file=sys.stderr)
        directory.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=directory.parent) as temp_directory:
            write_fixture(staging := Path(temp_directory, directory.name))
            staging.rename(directory)
    return directory


def _get_run(options: Options, name: str, size: float, seeds: int = 1) -> Path:
    def write_fixture(output: Path) -> None:
        overrides = format_overrides(
            build_scaled_overrides(name, size) | {"seeds": list(range(seeds))}
        )
        processes.run_cli(
            "run", name, *overrides, "--out", output, cache_directory=output.with_name("stages")
        )

    return ensure_directory(options.cache / f"{name}-size-{size:g}-seeds-{seeds}", write_fixture)


def get_hyperhot_run(options: Options) -> Path:
    """Return the directory of a cached `quick` run, which has the headline recipe's networks."""
    return _get_run(options, "quick", min(options.size, 1))


def get_pendulum_run(options: Options) -> Path:
    """Return the directory of a cached `pendulum_avae_ddpg` run."""
    return _get_run(options, "pendulum_avae_ddpg", min(options.size, 1))


def get_many_seeds_run(options: Options) -> Path:
    """Return the directory of a cached, minimally trained run with 10 seeds times `--size`."""
    return _get_run(
        options, "pendulum_three_sensors", TINY_SIZE, options.scale_count(10, minimum=2)
    )


def get_hyperhot_pairs(options: Options) -> Path:
    """Return the directory of the cached Hyperhot pairs."""
    return ensure_directory(
        options.cache / "pairs",
        lambda output: processes.call_function(f"{__name__}:record_pairs", output),
    )


def record_pairs(directory: Path) -> None:
    """Collect `PAIR_COUNT` pairs with the headline recipe into `directory`."""
    recipe = mb.Recipe.load(HEADLINE, {"data.pairs": PAIR_COUNT})
    with closing(recipe.world.build(64)) as world:
        modalities = build_modalities(recipe, recipe.policy_modalities)
        mb.collect_pairs(world, modalities, recipe.data, folder=directory)


def get_logs(options: Options, step_count: int) -> Path:
    """Return the directory of cached Pendulum logs with `step_count` env steps."""
    return ensure_directory(
        options.cache / f"logs-{step_count}",
        lambda output: processes.call_function(f"{__name__}:record_logs", output, step_count),
    )


def record_logs(directory: Path, step_count: int) -> None:
    """Write `step_count` steps of random-action Pendulum to `directory`, one .npz per episode."""
    import numpy as np  # noqa: PLC0415 (keeps the parent process's RSS low)

    env = mb.make_env("pendulum")
    env.action_space.seed(0)
    directory.mkdir()
    while step_count:
        observations, ended = [env.reset(seed=step_count)[0]], False
        while not ended and len(observations) < step_count:
            observation, _, terminated, truncated, _ = env.step(env.action_space.sample())
            observations.append(observation)
            ended = terminated or truncated
        arrays: dict[str, Any] = {
            name: np.stack([step[name] for step in observations]) for name in observations[0]
        }
        np.savez_compressed(directory / f"episode-{step_count}.npz", **arrays)
        step_count -= len(observations)


def install_multivae(options: Options) -> Path:
    """Install `MULTIVAE_PACKAGES` into the cache. Resolving dependencies would reinstall torch."""
    return ensure_directory(
        options.cache / "multivae-packages",
        lambda output: processes.run_python(
            "-m", "pip", "install", "--no-deps", "--target", output, *MULTIVAE_PACKAGES
        ),
    )
