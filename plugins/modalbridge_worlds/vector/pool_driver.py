"""The driver of an EnvPool pool, which steps any subset of envs but is seeded only on creation."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

import modalbridge as mb

from .base_driver import Driver, Seeds
from .batches import read_info_flags
from .options import VectorOptions


def is_pool(env: Any) -> bool:
    """Return whether `env` is an EnvPool pool, without importing EnvPool."""
    return isinstance(env, getattr(sys.modules.get("envpool.python.envpool"), "EnvPoolMixin", ()))


def copy_pool(pool: Any, seeds: Seeds) -> Any:
    """Return a new synchronous pool with the settings of `pool`, and one env for each seed."""
    config, count = pool.spec.config, len(seeds)
    if config.max_num_players > 1:
        raise mb.InputError("The task has several players. Choose one with a single agent.")
    threads = sys.modules["torch"].get_num_threads() if "torch" in sys.modules else 1
    config = config._replace(
        num_envs=count,
        batch_size=count,
        num_threads=config.num_threads or min(threads, count),  # By default, one for every core.
        env_seed=mb.narrow_seeds(seeds).astype(np.int32).tolist(),
    )
    copy = type(pool)(type(pool.spec)(config))
    # `envpool.make` stores its render arguments in these attributes instead of the config.
    vars(copy).update({key: x for key, x in vars(pool).items() if key.startswith("_render_")})
    return copy


class PoolDriver(Driver):
    """Replaces the pool with a copy to seed episodes, and otherwise resets envs in place."""

    def __init__(self, env: Any, count: int, options: VectorOptions) -> None:
        super().__init__(env, count, options)
        self._template = env

    def _select_ready_envs(self, rows: mb.Rows, seeds: Seeds, seeded: bool) -> mb.Rows:
        return rows[:0] if seeded and self._running.any() else rows

    def _start_episodes(self, rows: mb.Rows, seeds: Seeds, seeded: bool) -> None:
        if seeded:
            self._require_idle_envs()
            env_seeds = seeds[0] + np.arange(self.count) - rows[0]
            env_seeds[rows] = seeds
            self.env = copy_pool(self._template, env_seeds)
        self.observations.write(rows, self.env.reset(rows)[0], len(rows), slice(None))

    def _step_envs(self, rows: mb.Rows, actions: NDArray[Any]) -> tuple[NDArray[Any], ...]:
        reward, flags = np.zeros(len(rows)), np.zeros((4, len(rows)), bool)
        active, batch = np.arange(len(rows)), self._batcher.to_batch(actions)
        for remaining in reversed(range(self.options.skip)):
            observation, rewards, terminated, truncated, self.info = self.env.step(batch, rows)
            reward[active] += rewards
            ended = terminated | truncated
            if remaining and not ended.any():
                continue
            self.observations.write(rows, observation, len(rows), slice(None))
            flags[:2, active] = terminated, truncated
            if self.options.win:
                flags[2:, active] = read_info_flags(self.info, self.options.win, len(rows))
            if not remaining or ended.all():
                break
            rows, active, actions = rows[~ended], active[~ended], actions[~ended]
            batch = self._batcher.to_batch(actions)
        return reward, *flags

    def render(self, rows: mb.Rows) -> Any:
        """Render only the envs in `rows`."""
        return self.env.render(rows)
