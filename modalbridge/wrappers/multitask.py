"""A world that combines one world per task."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..config.models import WorldConfig
from ..config.registry import ConfiguredPlugin
from ..interfaces.world import Outcome, Rows, World


class MultitaskWorld(World):
    """Assigns `count` envs to `tasks` round-robin, and forwards each call to the task's world."""

    def __init__(
        self, config: WorldConfig, tasks: Mapping[str, ConfiguredPlugin[WorldConfig]], count: int
    ) -> None:
        super().__init__(config, count)
        self.task_names = list(tasks)[:count]
        self.tasks = np.arange(count) % len(self.task_names)
        with ExitStack() as stack:
            self._worlds: list[World] = [
                stack.enter_context(closing(plugin.build(int(size))))
                for plugin, size in zip(tasks.values(), np.bincount(self.tasks), strict=False)
            ]
            self._exit_stack = stack.pop_all()
        self.uses_torch_generator = any(world.uses_torch_generator for world in self._worlds)
        self.has_independent_envs = all(world.has_independent_envs for world in self._worlds)

    def prepare_reset(self, rows: Rows, seeds: NDArray[np.int64], seeded: bool) -> Rows:
        """Return the envs in `rows` that their tasks' worlds can reset now."""
        is_ready = np.zeros(len(rows), bool)
        for world, local_indices, positions in self._split_by_task(rows):
            # Consecutive seeds, of which a vector env can start the most at once.
            local_seeds = seeds[: (positions < len(seeds)).sum()]
            ready = world.prepare_reset(local_indices, local_seeds, seeded)
            is_ready[positions] = np.isin(local_indices, ready)
        return rows[is_ready]

    def reset(self, rows: Rows, seeds: NDArray[np.int64]) -> None:
        """Reset the envs in `rows` with `seeds`."""
        for world, local_indices, positions in self._split_by_task(rows):
            world.reset(local_indices, seeds[positions])

    def step(self, rows: Rows, actions: NDArray[Any]) -> Outcome:
        """Step the envs in `rows`. `won` is None unless all their tasks report it."""
        reward, flags, has_wins = np.zeros(len(rows)), np.zeros((3, len(rows)), bool), True
        for world, local_indices, positions in self._split_by_task(rows):
            outcome = world.step(local_indices, actions[positions])
            reward[positions] = outcome.reward
            flags[:2, positions] = outcome.terminated, outcome.truncated
            if has_wins := has_wins and outcome.won is not None:
                flags[2, positions] = outcome.won
        return Outcome(reward, flags[0], flags[1], flags[2] if has_wins else None)

    def read(self, sensor: str, rows: Rows) -> NDArray[Any]:
        """Return the observations of `sensor`, in the order of `rows`."""
        spec = self.spec.sensors[sensor]
        observations = np.empty((len(rows), *spec.shape), spec.dtype)
        for world, local_indices, positions in self._split_by_task(rows):
            observations[positions] = world.read(sensor, local_indices)
        return observations

    def render(self, row: int) -> NDArray[np.uint8] | None:
        """Render env `row` with its task's world."""
        return self._worlds[int(self.tasks[row])].render(row // len(self._worlds))

    def snapshot(self) -> dict[str, NDArray[Any]] | None:
        """Return all task snapshots with keys "TASK_INDEX/NAME", or None if a task has none."""
        snapshot: dict[str, NDArray[Any]] = {}
        for task, world in enumerate(self._worlds):
            if (task_snapshot := world.snapshot()) is None:
                return None
            snapshot |= {f"{task}/{name}": array for name, array in task_snapshot.items()}
        return snapshot

    def restore(self, snapshot: Mapping[str, NDArray[Any]]) -> None:
        """Restore each task's world from its keys in `snapshot`."""
        for task, world in enumerate(self._worlds):
            keys = [key for key in snapshot if key.startswith(f"{task}/")]
            world.restore({key.partition("/")[2]: snapshot[key] for key in keys})

    def close(self) -> None:
        """Close every task's world."""
        self._exit_stack.close()

    def _split_by_task(self, env_indices: Rows) -> Iterator[tuple[World, Rows, Rows]]:
        """Yield each task's world, its local env indices, and their positions in `env_indices`."""
        local_indices, tasks = np.divmod(env_indices, len(self._worlds))
        for task in np.unique(tasks):
            positions = np.flatnonzero(tasks == task)
            yield self._worlds[task], local_indices[positions], positions
