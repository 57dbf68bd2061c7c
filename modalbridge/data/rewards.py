"""Reward normalization, which makes training independent of the unit of the rewards."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from ..nn.state import Stateful

PEAK_RANK = 5
PEAK_MAGNITUDE = 10
CLIP_MAGNITUDE = 100


class RewardNormalizer(Stateful):
    """Divides each task's rewards by max(mean, peak / `PEAK_MAGNITUDE`), over all steps so far.

    `peak` is the `PEAK_RANK`-th largest magnitude, and `mean` the mean magnitude without those
    largest ones. The mean bounds the values of a dense task, and the peak those of a sparse one.
    An isolated outlier affects neither, and nothing else can reach `CLIP_MAGNITUDE`. Rewards are
    not shifted, which would change the optimal policy.

    Args:
        tasks: The task index of each environment, [env_count].
    """

    state_attributes = ("units", "_largest", "_totals", "_step_count")

    def __init__(self, tasks: NDArray[np.int64]) -> None:
        self._task_envs = [np.flatnonzero(tasks == task) for task in np.unique(tasks)]
        self._largest = np.zeros((len(self._task_envs), PEAK_RANK))
        self._totals, self._step_count = np.zeros(len(self._task_envs)), 0
        self.units = np.ones(len(tasks))  # The divisor of each environment's rewards.

    def update_statistics(self, rewards: NDArray[np.float64]) -> None:
        """Update `units` from one agent step's `rewards`, [env_count]."""
        self._step_count += 1
        for task, env_indices in enumerate(self._task_envs):
            magnitudes = np.sort(np.append(self._largest[task], np.abs(rewards[env_indices])))
            self._largest[task] = largest = magnitudes[-PEAK_RANK:]
            self._totals[task] += magnitudes[:-PEAK_RANK].sum()
            if len(nonzero := largest[largest > 0]):
                mean = self._totals[task] / max(self._step_count * len(env_indices) - PEAK_RANK, 1)
                self.units[env_indices] = max(mean, nonzero[0] / PEAK_MAGNITUDE)

    def export_statistics(self) -> dict[str, NDArray[np.float64]]:
        """Return each task's statistics, in a form that is independent of the env count."""
        counts = np.array([self._step_count * len(x) for x in self._task_envs], float)
        units = self.units[[env_indices[0] for env_indices in self._task_envs]]
        return {"largest": self._largest, "totals": self._totals, "counts": counts, "units": units}

    def import_statistics(self, statistics: Mapping[str, NDArray[np.float64]]) -> None:
        """Continue from the result of `export_statistics`, unless it is for another task count."""
        if len(counts := statistics["counts"]) != len(self._task_envs):
            return
        self._step_count = max(round(counts.sum() / len(self.units)), 1)
        self._largest[:] = statistics["largest"]
        for task, env_indices in enumerate(self._task_envs):
            ratio = self._step_count * len(env_indices) / counts[task]
            self._totals[task] = statistics["totals"][task] * ratio
            self.units[env_indices] = statistics["units"][task]

    def normalize_rewards(
        self, rewards: NDArray[np.float64], env_indices: NDArray[np.int64]
    ) -> NDArray[np.float64]:
        """Return the scaled and clipped `rewards` of the environments `env_indices`."""
        return (rewards / self.units[env_indices]).clip(-CLIP_MAGNITUDE, CLIP_MAGNITUDE)
