"""A world of Gymnasium envs, stepped in this process or in worker processes."""

import math
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import modalbridge as mb

from .config import EnvConfig
from .envs import EnvPool
from .generators import DrawDetector, GlobalDrawError
from .history import EpisodeHistory
from .workers import WorkerPool

# Approximate IPC cost of one env step in a worker.
SECONDS_PER_CALL, SECONDS_PER_BYTE = 2e-4, 2e-9
# Above this duration of an env step, swapping in its generator states adds under a tenth.
SLOW_STEP_SECONDS = 2e-4


class EnvWorld(mb.World):
    """A world of `count` Gymnasium envs. With n workers, env i runs in worker i % n."""

    config: EnvConfig

    def __init__(self, config: EnvConfig, count: int) -> None:
        super().__init__(config, count)
        self.uses_torch_generator = config.inspection.uses_torch_generator
        options = replace(config.build_options(), uses_torch_generator=self.uses_torch_generator)
        self._history = EpisodeHistory(count)
        self._has_wins = self._has_diverged = False
        workers = min(_choose_worker_count(config), count)
        self._worker_count = workers = 0 if config.workers is None and workers == 1 else workers
        self._pool = WorkerPool(options, workers) if workers else EnvPool(options)
        # A fast env runs without generator states until it first draws, and is then replayed.
        inspection = config.inspection
        is_replayable = inspection.repeats_reset and inspection.step_seconds < SLOW_STEP_SECONDS
        if isinstance(self._pool, EnvPool) and is_replayable and not self.uses_torch_generator:
            self._pool.detector = DrawDetector()

    def reset(self, rows: mb.Rows, seeds: NDArray[np.int64]) -> None:
        """Reset envs `rows` with `seeds`, narrowed to 32 bits."""
        self._call_envs("reset", rows, [mb.narrow_seeds(seeds)])
        self._history.start_episodes(rows, seeds)
        self._has_diverged = False

    def arrange(self, row: int, options: Mapping[str, Any]) -> None:
        """Reset env `row` again with the same seed, and pass `options` to its `reset`."""
        self._isolate_generators()  # The history has no options, so it cannot be replayed later.
        rows = np.array([row])
        self._call_envs("reset", rows, [mb.narrow_seeds(self._history.seeds[rows])], options)

    def step(self, rows: mb.Rows, actions: NDArray[Any]) -> mb.Outcome:
        """Apply `actions` to envs `rows`. `won` is None until an `info` has had the win key."""
        outcomes = np.asarray(self._call_envs("step", rows, [actions])).T
        reward, (terminated, truncated, won, has_win_key) = outcomes[0], outcomes[1:] > 0
        self._history.add_step(rows, actions, reward)
        self._has_wins = self._has_wins or bool(has_win_key.any())
        return mb.Outcome(reward, terminated, truncated, won if self._has_wins else None)

    def read(self, sensor: str, rows: mb.Rows) -> NDArray[Any]:
        """Return the observations of `sensor` in envs `rows`."""
        return np.asarray(self._call_envs("read", rows, [], sensor, self.spec.sensors[sensor]))

    def render(self, row: int) -> NDArray[np.uint8] | None:
        """Return the RGB frame of env `row`, or None if it does not render."""
        frame: NDArray[np.uint8] | None = self._call_envs("render", np.array([row]), [])[0]
        return frame

    def controls(self, row: int) -> mb.Controls:
        """Return the `play_controls` of env `row`, or else the default key bindings."""
        return self._call_envs("get_controls", np.array([row]), [])[0] or super().controls(row)

    def snapshot(self) -> dict[str, NDArray[Any]] | None:
        """Return each episode's seed and actions, or None between a failed restore and a reset."""
        if self._has_diverged:
            return None
        checks = {"checksums": self._compute_checksums(), "has_wins": np.array(self._has_wins)}
        return {**self._history.to_arrays(), **checks}

    def restore(self, snapshot: Mapping[str, NDArray[Any]]) -> None:
        """Replay the episodes in `snapshot`. It fails if an env does not repeat its episode."""
        self._has_diverged = not (
            self._replay_episodes(snapshot)
            and np.array_equal(self._compute_checksums(), snapshot["checksums"])
        )
        self._has_wins = bool(snapshot["has_wins"])

    def _replay_episodes(self, snapshot: Mapping[str, NDArray[Any]]) -> bool:
        """Return whether the replayed rewards match `snapshot`. Stop at a difference."""
        self._history, lengths = EpisodeHistory(self.count), snapshot["lengths"]
        if len(started := np.flatnonzero(snapshot["seeds"] >= 0)):
            self.reset(started, snapshot["seeds"][started])
        for step, actions in enumerate(snapshot["actions"]):
            rows = np.flatnonzero(lengths > step)
            outcome = self.step(rows, actions[rows])
            ended_early = (outcome.terminated | outcome.truncated) & (lengths[rows] > step + 1)
            if ended_early.any() or (outcome.reward != snapshot["rewards"][step, rows]).any():
                return False
        return True

    def _isolate_generators(self) -> None:
        """Give each episode its own generator states, by replaying it if it has none."""
        if isinstance(self._pool, EnvPool) and self._pool.detector:
            self._pool.detector = None
            if not self._replay_episodes(self._history.to_arrays()):
                raise mb.PluginError(
                    f"{self.config.label} drew from a global random generator, and then did not "
                    "repeat its episodes. Draw only from self.np_random, or set world.workers = 1."
                )

    def _compute_checksums(self) -> NDArray[np.int64]:
        started, sensors = np.flatnonzero(self._history.seeds >= 0), list(self.spec.sensors)
        return np.array(self._call_envs("compute_checksums", started, [], sensors), np.int64)

    def close(self) -> None:
        """Close the envs and stop any workers."""
        self._pool.close()

    def _call_envs(self, method: str, env_indices: mb.Rows, per_env: list[Any], *args: Any) -> Any:
        """Call `EnvPool.<method>`, and return its results in the order of `env_indices`.

        The arrays in `per_env` are split among the workers; `args` go to all of them.
        """
        if isinstance(self._pool, EnvPool):
            with suppress(GlobalDrawError):
                return getattr(self._pool, method)(env_indices.tolist(), *per_env, *args)
            self._isolate_generators()
            return self._call_envs(method, env_indices, per_env, *args)
        owners = env_indices % self._worker_count
        shards = {worker: np.flatnonzero(owners == worker) for worker in set(owners.tolist())}
        arguments = {
            worker: (env_indices[shard].tolist(), *(array[shard] for array in per_env), *args)
            for worker, shard in shards.items()
        }
        results = self._pool.call_method(method, arguments)
        if method == "reset":
            return None
        merged = {int(i): x for w in shards for i, x in zip(shards[w], results[w], strict=True)}
        return [merged[index] for index in range(len(env_indices))]


def _choose_worker_count(config: EnvConfig) -> int:
    """Return `config.workers`, or one worker per core if the speedup exceeds the IPC cost."""
    if config.workers is not None:
        return config.workers
    sensors = config.spec().sensors.values()
    size = sum(math.prod(spec.shape) * np.dtype(spec.dtype).itemsize for spec in sensors)
    cores = torch.get_num_threads()  # A study sets this to each seed's allocation.
    saved_seconds = config.inspection.step_seconds * (1 - 1 / cores)
    is_faster = saved_seconds > SECONDS_PER_CALL + SECONDS_PER_BYTE * size
    return cores if is_faster and os.name == "posix" else 0
