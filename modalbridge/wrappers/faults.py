"""Fault injection for one sensor in a batch of envs, deterministic in each episode's seed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..config.faults import CLOCK_KINDS, EPISODE_KINDS, Fault
from ..config.slices import parse_index
from ..config.specs import SensorSpec
from ..interfaces.world import Rows
from ..nn.state import Stateful
from .corruptions import CORRUPTIONS, SensorStatistics, to_sensor_dtype

BoolArray = NDArray[np.bool_]
Steps = NDArray[np.int64]


@dataclass(frozen=True)
class SensorOutput:
    """A sensor's output after fault injection. Each array starts with [batch].

    It has the observations, their presence mask, their timestamps in env steps or NaN, and a
    mask of the envs that the fault affects at this step.
    """

    observations: NDArray[Any]
    present: BoolArray
    timestamps: NDArray[np.float64]
    faulty: BoolArray


class FaultInjector(Stateful):
    """Applies one of `faults` to each episode of a sensor with `spec` and `statistics`."""

    state_attributes = ("_generators", "_fault_ids", "_onset", "_affected", "_history")

    def __init__(
        self,
        faults: Sequence[Fault],
        spec: SensorSpec,
        env_count: int,
        statistics: SensorStatistics,
    ) -> None:
        self.faults, self._spec = faults, spec
        self._slices = [parse_index(fault.slice) for fault in faults]
        self._statistics = statistics
        self._generators: dict[int, np.random.Generator] = {}
        self._fault_ids, self._onset = np.zeros((2, env_count), np.int64)
        self._affected = np.zeros(env_count, bool)
        length = max(map(_get_history_length, faults))
        self._history = np.zeros((env_count, length, *spec.shape), spec.dtype)

    def start_episodes(self, env_indices: Rows, seeds: Sequence[int], fault_ids: Rows) -> None:
        """Start episodes in `env_indices`, with `seeds` and the indices `fault_ids` of `faults`."""
        self._fault_ids[env_indices] = fault_ids
        for env_index, seed, fault_id in zip(env_indices, seeds, fault_ids, strict=True):
            fault = self.faults[fault_id]
            rng = self._generators[env_index] = np.random.default_rng([seed, 1])
            self._onset[env_index] = rng.integers(fault.onset[0], fault.onset[-1], endpoint=True)
            is_random = fault.kind in EPISODE_KINDS
            self._affected[env_index] = not is_random or rng.random() < fault.severity

    def inject_faults(self, env_indices: Rows, steps: Steps, clean: NDArray[Any]) -> SensorOutput:
        """Corrupt the observations `clean`. Call at every env step; `steps` counts from 0."""
        output, timestamps, fault_ids = (
            clean.copy(),
            steps.astype(float),
            self._fault_ids[env_indices],
        )
        present, faulty = np.ones(len(clean), bool), np.zeros(len(clean), bool)
        for fault_id in np.unique(fault_ids):
            fault, index = self.faults[fault_id], self._slices[fault_id]
            group = np.flatnonzero(fault_ids == fault_id)
            faulty[group], source_steps, values = self._apply_fault(
                fault_id, env_indices[group], steps[group], clean[group]
            )
            # Presence and timestamps apply to the entire sensor, so a missing slice becomes NaN.
            if fault.kind in ("dead", "intermittent") and not index:
                present[group], values = ~faulty[group], 0
            if not (fault.timestamps or fault.kind in CLOCK_KINDS):
                timestamps[group] = np.nan
            elif not index:
                timestamps[group] = source_steps
            if values is None:
                values = np.nan
                output = output.astype(np.promote_types(clean.dtype, np.float32), copy=False)
            output[:, *index][group[faulty[group]]] = values
        return SensorOutput(output, present, timestamps, faulty)

    def _apply_fault(
        self, fault_id: int, env_indices: Rows, steps: Steps, clean: NDArray[Any]
    ) -> tuple[BoolArray, NDArray[Any], Any]:
        """Return the fault mask, each observation's capture step, and the corrupted values."""
        fault, index = self.faults[fault_id], self._slices[fault_id]
        elapsed, duration = steps - self._onset[env_indices], fault.duration or np.inf
        faulty = self._affected[env_indices] & (elapsed >= 0) & (elapsed < duration)
        if fault.kind in ("intermittent", "nan"):
            faulty &= np.array([self._generators[i].random() for i in env_indices]) < fault.severity
        elif fault.kind in CORRUPTIONS:
            faulty &= fault.severity != (1 if fault.kind == "rescaled" else 0)
            values, statistics = clean[faulty][:, *index], self._statistics.select(index)
            for position, env_index in enumerate(env_indices[faulty]):
                args = fault.severity, self._spec, statistics, self._generators[env_index]
                corrupted = CORRUPTIONS[fault.kind](values[position], *args)
                values[position] = to_sensor_dtype(corrupted, clean.dtype)
            return faulty, steps, values
        elif fault.kind in CLOCK_KINDS:
            faulty &= fault.severity > 0
            offsets = fault.severity if fault.kind == "clock_ahead" else -2 * (elapsed + 1)
            return faulty, steps + faulty * offsets, clean[faulty]
        elif fault.kind in ("frozen", "late"):
            source_steps = self._update_history(fault, env_indices, steps, clean, faulty)
            faulty = source_steps < steps
            slots = source_steps[faulty] % _get_history_length(fault)
            return faulty, source_steps, self._history[env_indices[faulty], slots][:, *index]
        return faulty, steps, None

    def _update_history(
        self, fault: Fault, env_indices: Rows, steps: Steps, clean: NDArray[Any], active: BoolArray
    ) -> Steps:
        """Store `clean`, and return the env step whose observation each env outputs now."""
        if fault.kind == "late":
            self._history[env_indices, steps % _get_history_length(fault)] = clean
            return np.where(active, (steps - int(fault.severity)).clip(min=0), steps)
        source_steps = np.where(active, (self._onset[env_indices] - 1).clip(min=0), steps)
        self._history[env_indices[source_steps == steps], 0] = clean[source_steps == steps]
        return source_steps


def _get_history_length(fault: Fault) -> int:
    return int(fault.severity) + 1 if fault.kind == "late" else 1
