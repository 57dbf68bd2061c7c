"""The driver of a Gymnasium vector env, each step of which advances all its envs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from numpy.typing import NDArray

import modalbridge as mb

from ..gym.layers import iter_layers
from .base_driver import Driver, Mask, Seeds
from .batches import read_info_flags, to_flat_array, to_numpy
from .options import VectorOptions
from .pool_driver import copy_pool, is_pool

# The age of an env's own episode once it has ended, and once the caller has started it.
_ENDED, _STARTED = -1, 2**62


class LockstepDriver(Driver):
    """Hides autoresets. Idle envs repeat their last action, and their results are discarded.

    A plain `SyncVectorEnv` or `AsyncVectorEnv` resets each env by its own seed. Any other env is
    seeded when all its envs are idle. In between, an env starts an unseeded episode through
    `reset_mask` if autoreset is disabled, or else takes the episode that its autoreset starts.

    Args:
        shares_generator: Whether the envs draw from a global generator, so that an episode
            depends on the others.
    """

    def __init__(self, env: Any, options: VectorOptions, shares_generator: bool) -> None:
        super().__init__(env, env.num_envs, options)
        self._mode = _get_autoreset_mode(env, options.autoreset_mode)
        if options.render and self._mode == AutoresetMode.SAME_STEP:
            raise mb.InputError(
                "With same-step autoreset, an episode's final frame cannot be rendered. Use "
                "another autoreset mode, or add the frame to the env's observation."
            )
        self._seeds_each_env = type(env) in {SyncVectorEnv, AsyncVectorEnv} and not shares_generator
        self._actions = self._batcher.create_actions(self.count)
        self._ages = np.full(self.count, _STARTED)
        self._batch: Any = None  # The env's latest observations, valid until its next call.
        self._frames: Any = None
        # The final frames of ended episodes, by env index. None until the env has to move on.
        self._final_frames: dict[int, Any] = {}

    def _select_ready_envs(self, rows: mb.Rows, seeds: Seeds, seeded: bool) -> mb.Rows:
        for row in rows.tolist() if self._final_frames else ():
            self._final_frames.pop(row, None)
        if self._seeds_each_env:
            return rows
        if not self._running.any():
            # Env i plays the episode of seeds[0] + i, so equal seeds give equal episodes.
            is_consecutive = seeds == seeds[:1] + np.arange(len(seeds))
            return rows[: np.cumprod(is_consecutive).sum()] if seeded else rows
        if seeded or self._mode == AutoresetMode.DISABLED:
            return rows[:0] if seeded else rows
        # An episode that the caller truncated may never end in the env, so wait for a full reset.
        ages = self._ages[rows]
        return rows[:0] if ages.max() >= self.options.action_repeat else rows[ages != _ENDED]

    def _start_episodes(self, rows: mb.Rows, seeds: Seeds, seeded: bool) -> None:
        if not self._running.any():
            self._reset_all_envs(rows, seeds)
        elif self._seeds_each_env:
            self._reset_some_envs(rows, self._list_env_seeds(rows, seeds))
        elif seeded:
            self._require_idle_envs()
        elif self._mode == AutoresetMode.DISABLED:
            self._reset_some_envs(rows)
        self._ages[rows] = _STARTED
        for row in rows.tolist() if self._final_frames else ():
            self._final_frames.pop(row, None)
        self.observations.write(rows, self._batch, self.count, rows)

    def _list_env_seeds(self, rows: mb.Rows, seeds: Seeds) -> list[int]:
        env_seeds = np.full(self.count, seeds[0])
        env_seeds[rows] = seeds
        return list(mb.narrow_seeds(env_seeds).tolist())

    def _reset_all_envs(self, rows: mb.Rows, seeds: Seeds) -> None:
        self._save_final_frames(rows)
        seed: Any = int(mb.narrow_seeds(seeds[:1])[0])
        if self._seeds_each_env:
            seed = self._list_env_seeds(rows, seeds)
        elif is_pool(self.env.unwrapped):
            *_, wrapper, pool = iter_layers(self.env)
            wrapper.env, seed = copy_pool(pool, seeds[0] + np.arange(self.count)), None
        self._batch, _ = self.env.reset(seed=seed)
        self._ages[:], self._actions = _STARTED, self._batcher.create_actions(self.count)

    def _reset_some_envs(self, rows: mb.Rows, seeds: list[int] | None = None) -> None:
        self._save_final_frames(rows[:0])
        mask = np.zeros(self.count, bool)
        mask[rows] = True
        self._batch, _ = self.env.reset(seed=seeds, options={"reset_mask": mask})

    def _step_envs(self, rows: mb.Rows, actions: NDArray[Any]) -> tuple[NDArray[Any], ...]:
        count = self.count
        self._save_final_frames(rows[:0])
        if len(rows) < count:
            self._running[:] = False
            if self._mode == AutoresetMode.DISABLED and (self._ages == _ENDED).any():
                self._reset_some_envs(np.flatnonzero(self._ages == _ENDED))
                self._ages[:] = _STARTED
        self._actions[rows] = actions
        batch = self._batcher.to_batch(self._actions, self.observations.device)
        self._batch, reward, terminated, truncated, self.info = self.env.step(batch)
        reward = to_flat_array(reward, float, count, "rewards")
        terminated = to_flat_array(terminated, bool, count, "terminations")
        truncated = to_flat_array(truncated, bool, count, "truncations")
        ended, is_same_step = terminated | truncated, self._mode == AutoresetMode.SAME_STEP
        self._ages += 1
        self._ages[ended] = 0 if is_same_step else _ENDED
        self.observations.write(rows, self._batch, count, rows)
        if is_same_step and ended[rows].any():
            self._write_final_observations(rows[ended[rows]])
        if self.options.render:
            self._final_frames |= dict.fromkeys(rows[ended[rows]].tolist())
        wins = self._read_wins(ended & is_same_step)[:, rows]
        return reward[rows], terminated[rows], truncated[rows], *wins

    def _write_final_observations(self, rows: mb.Rows) -> None:
        if not isinstance(self.info, Mapping):
            infos = {row: self.info[row] for row in rows.tolist()}
            for row, info in infos.items():
                self.observations.write_single(row, _get_final_observation(info))
            return
        final = _get_final_observation(self.info)
        is_unbatched = isinstance(final, np.ndarray) and final.dtype == object
        if is_unbatched or isinstance(final, list):
            for row in rows.tolist():
                self.observations.write_single(row, final[row])
        else:
            self.observations.write(rows, final, self.count, rows)

    def _read_wins(self, is_reset: Mask) -> Mask:
        """Return [has_win_key, won] of all envs. Those in `is_reset` have already restarted."""
        if not (key := self.options.win):
            return np.zeros((2, self.count), bool)
        flags = np.array(read_info_flags(self.info, key, self.count))
        if is_reset.any():
            if not isinstance(self.info, Mapping):
                final_info = [entry.get("final_info", entry) for entry in self.info]
            else:
                final_info = self.info.get("final_info", self.info)
            flags = np.where(is_reset, read_info_flags(final_info, key, self.count), flags)
        return flags

    def _save_final_frames(self, excluded: mb.Rows) -> None:
        """Render the ended episodes that may still be read, before the env's state changes."""
        for row, frame in self._final_frames.items():
            if frame is None and row not in excluded:
                self._final_frames[row] = self.render(np.array([row]))[0].copy()
        self._frames = None

    def render(self, rows: mb.Rows) -> Any:
        """Render all envs, at most once per step, and return the frames of `rows`."""
        if self._frames is None:
            frames = self.env.render()
            if frames is None or len(frames) != self.count:
                raise mb.InputError(
                    f"render() must return a frame for each of the {self.count} envs, with "
                    "render_mode='rgb_array'. Fix the env, or unset `render`."
                )
            self._frames = frames
        saved = (self._final_frames.get(row) for row in rows.tolist())
        pairs = zip(rows.tolist(), saved, strict=True)
        return [to_numpy(self._frames[row]) if frame is None else frame for row, frame in pairs]


def _get_final_observation(info: Mapping[str, Any]) -> Any:
    for key in ("final_obs", "final_observation"):
        if key in info:
            return info[key]
    raise mb.InputError(
        "With same-step autoreset, step() must return the last observation of an ended episode in "
        f"info['final_obs'], but `info` has the keys {list(info)}."
    )


def _get_autoreset_mode(env: Any, configured: str | None) -> AutoresetMode:
    # `SyncVectorEnv` writes its mode to its sub-envs' class, where another one may overwrite it.
    is_builtin = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
    declared = env.unwrapped.autoreset_mode if is_builtin else env.metadata.get("autoreset_mode")
    modes = {AutoresetMode(declared)} if declared else set()
    modes |= {AutoresetMode[configured.upper()]} if configured else set()
    if not modes:
        raise mb.InputError(
            "The env's metadata has no 'autoreset_mode'. Declare it there, or set autoreset_mode "
            "to 'next_step', 'same_step' or 'disabled'."
        )
    if len(modes) > 1:
        raise mb.InputError(f"The env declares {declared}. Unset autoreset_mode = {configured!r}.")
    return modes.pop()
