"""Sensor fault detection. It branches on values only to skip work, so that it can be traced."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from ..config.faults import FallbackConfig
from ..data.batch import where_present
from .anomalies import AnomalyDetector
from .arrays import is_surely_all, to_array, to_tensor
from .health_model import scale_frame
from .observation_pipeline import ObservationPipeline, State
from .statuses import ABSENT, OUT_OF_RANGE, REASONS, REPEATED, USED
from .timestamps import check_timestamps, create_timestamp_state
from .validity import screen_observations

# The limit on scaled features. Only corrupt data exceeds it, and could overflow.
SCALED_LIMIT = 1e6


class SensorHealthMonitor:
    """Masks observations that are absent or invalid, or that the health model rejects.

    Timestamps are in seconds, or in env steps if the world has no frame rate. NaN means unknown.

    Attributes:
        rejection_limit: The number of consecutive env steps for which the health model must reject
            a required modality before it is masked. `state["rejected_steps"]` counts them, and
            where `state["skip_masking"]` is set, the modality is never masked.
    """

    def __init__(
        self, pipeline: ObservationPipeline, config: FallbackConfig, frames_per_second: float
    ) -> None:
        self.pipeline, self.config, self.frames_per_second = pipeline, config, frames_per_second
        self._modalities = dict(pipeline.modalities.items())
        self._limits = {
            x: config.stale_frames_of.get(x, config.stale_frames) for x in self._modalities
        }
        self._detector = None
        if config.health_model and pipeline.health_model is not None:
            self._detector = AnomalyDetector(pipeline.health_model, list(self._limits.values()))
        # Without a safe action, masking raises an error, which a brief anomaly does not justify.
        self.rejection_limit = config.stale_frames if config.safe_action is None else 1

    def create_initial_state(self, batch_size: int, modalities: Collection[str]) -> State:
        """Return the state of `batch_size` envs that read `modalities`, before any observation."""
        state = create_timestamp_state(batch_size, modalities)
        state["rejected_steps"] = torch.zeros(batch_size, dtype=torch.int64)
        state["skip_masking"] = torch.zeros(batch_size, dtype=torch.bool)
        for name in modalities:
            state[f"reason/{name}"] = torch.zeros(batch_size, dtype=torch.int64)
            if name in self.config.repetition:
                modality = self._modalities[name]
                shape, dtype = modality.sensor.shape, modality.raw_dtype
                state[f"last/{name}"] = torch.zeros(batch_size, *shape, dtype=dtype)
                state[f"repeats/{name}"] = torch.full((batch_size,), -1)
        return state | (self._detector.create_initial_state(batch_size) if self._detector else {})

    def observe(
        self,
        observations: Mapping[str, Tensor],
        present: Mapping[str, Tensor],
        state: State,
        timestamps: Mapping[str, Tensor] | None = None,
        now: Tensor | None = None,
    ) -> State:
        """Push one env step onto the frame stacks, mask faulty modalities, and return the state.

        Args:
            observations: Raw observations [batch, *shape], by sensor.
            present: Presence masks [batch], by sensor.
            state: The previous state, which is not modified.
            timestamps: Capture times, float64 [batch], by sensor.
            now: The current time [batch]. By default, it is inferred from `timestamps`.
        """
        parts, state = self.pipeline.slice_observations(observations, state), dict(state)
        sensors = {name: self._modalities[name].sensor_name(name) for name in parts}
        zeros = torch.zeros_like(state["rejected_steps"])
        for name in self.pipeline.list_active_modalities(state):
            state[f"reason/{name}"] = zeros if name in parts else zeros + ABSENT
            state[f"age/{name}"] = zeros
        time_faults, usable = {}, {}
        if timestamps and (timed := {x: y for x, y in sensors.items() if y in timestamps}):
            times = {x: timestamps[y].where(present[y], torch.nan) for x, y in timed.items()}
            time_faults = check_timestamps(times, now, self._limits, self.frames_per_second, state)
        for name, sensor in sensors.items():
            parts[name], faults = screen_observations(self._modalities[name], parts[name])
            if not is_surely_all(present[sensor]):
                faults = {ABSENT: ~present[sensor]} | faults
            reason = _assign_statuses(zeros, faults)
            faults = time_faults.get(name, {})
            if name in self.config.repetition:
                count = _update_repeat_count(name, parts[name], reason == USED, state)
                faults[REPEATED] = count >= self._limits[name]
            state[f"reason/{name}"] = reason = _assign_statuses(reason, faults)
            usable[name] = present[sensor] if reason is zeros else reason == USED
        state = self.pipeline.push(parts, usable, state)
        scaled = self._scale_observations(parts, state)
        rejected_steps, state["rejected_steps"] = state["rejected_steps"], zeros
        if self._detector:
            self._apply_health_model(self._detector, scaled, rejected_steps, state)
        return state

    def get_status(self, state: State, env_index: int = 0) -> dict[str, str]:
        """Map each active modality of env `env_index` to "used" or the reason it is masked."""
        names = self.pipeline.list_active_modalities(state)
        return {name: REASONS[state[f"reason/{name}"].numpy()[env_index]] for name in names}

    def _scale_observations(self, names: Collection[str], state: State) -> dict[str, Tensor]:
        """Return the newest scaled frames of `names`, and mask those that reach `SCALED_LIMIT`."""
        scaled = {}
        for name in names:
            modality = self._modalities[name]
            is_float = modality.raw_dtype.is_floating_point
            if not (is_float or self._detector):
                continue
            scaled[name] = scale_frame(modality, state[f"frames/{name}"][:, -1:])
            if not is_float:
                continue
            is_small = (abs(to_array(scaled[name])) < SCALED_LIMIT).all(1)
            if not is_surely_all(is_small):
                faults = {OUT_OF_RANGE: to_tensor(~is_small)}
                reason = _assign_statuses(state[f"reason/{name}"], faults)
                state[f"reason/{name}"], state[f"present/{name}"] = reason, reason == USED
        return scaled

    def _apply_health_model(
        self, detector: AnomalyDetector, scaled: State, rejected_steps: Tensor, state: State
    ) -> None:
        """Update the statuses and presence masks in `state` with the faults of `detector`."""
        keys = {i: x for i, x in enumerate(self._modalities) if f"frames/{x}" in state}

        def has_required_inputs(masks: Tensor) -> Tensor:
            overrides = {f"present/{name}": masks[:, index] for index, name in keys.items()}
            return self.pipeline.has_required_inputs(state | overrides)

        masks = [state.get(f"present/{name}") for name in self._modalities]
        valid = torch.stack(
            [torch.zeros_like(state["skip_masking"]) if x is None else x for x in masks], 1
        )
        statuses = detector.detect_faults(scaled, valid, state, has_required_inputs)
        if statuses is None:
            return
        accepted = valid & (statuses == USED)
        is_required = has_required_inputs(valid) & ~has_required_inputs(accepted)
        state["rejected_steps"] = count = (rejected_steps + 1) * is_required
        is_tolerated = is_required & (state["skip_masking"] | (count < self.rejection_limit))
        present = where_present(is_tolerated, valid, accepted)
        for index, name in keys.items():
            state[f"reason/{name}"] = state[f"reason/{name}"] + statuses[:, index]
            state[f"present/{name}"] = present[:, index]


def _assign_statuses(statuses: Tensor, faults: Mapping[int, Tensor]) -> Tensor:
    """Replace USED in `statuses` by the first key of `faults` whose mask is True."""
    for code, applies in faults.items():
        statuses = statuses.masked_fill(applies & (statuses == USED), code)
    return statuses


def _update_repeat_count(name: str, part: Tensor, valid: Tensor, state: State) -> Tensor:
    """Update and return the number of consecutive identical observations of modality `name`."""
    last, count = state[f"last/{name}"], state[f"repeats/{name}"]
    same = (part == last).reshape(part.shape[0], -1).all(dim=1)
    state[f"repeats/{name}"] = torch.where(valid, (count + 1) * same, count)
    state[f"last/{name}"] = where_present(valid, part, last)
    return state[f"repeats/{name}"]
