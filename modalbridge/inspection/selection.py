"""Chooses the sensors and the `[data]` settings of a starting recipe."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ..config.models import DataConfig
from ..data.logs.dataset import LogDataset
from ..data.logs.discovery import Discovery
from ..data.logs.timeline import Timeline
from ..utils.errors import InputError
from .streams import StreamSummary

MAX_SENSORS, MIN_STEPS, MAX_VECTOR_SIZE, MIN_IMAGE_SIDE = 6, 40, 4096, 8
# A slower sensor defines the steps only if there is no faster one.
MIN_CLOCK_RATE = 5
AUDIO_WINDOW_SECONDS = 0.05
# Sensors are compared on about this many recordings.
_SAMPLE_SIZE = 32
# Labels, future values and simulator state, which a deployed policy would not have.
_NOT_A_SENSOR = re.compile(
    r"(^|[./_])(next|rewards?|actions?|infos?|annotation|success)($|[./_])|^states$"
)


def get_image_layout(sensor: StreamSummary) -> str | None:
    """Return the axis order of `sensor` if its shape is that of an image, or else None."""
    for layout in ("HW", "HWC", "CHW"):
        if len(layout) == len(sensor.shape) and not sensor.sample_rate:
            sizes = dict(zip(layout, sensor.shape, strict=True))
            if min(sizes["H"], sizes["W"]) >= MIN_IMAGE_SIDE and sizes.get("C", 1) <= 4:
                return layout
    return None


def select_sensors(
    found: Discovery, sensors: Sequence[StreamSummary], config: DataConfig
) -> tuple[list[StreamSummary], DataConfig]:
    """Return sensors that have enough steps in common, and `config` with a clock and windows.

    Raises:
        InputError: If there are none, or if the logs' timestamps or lengths are invalid.
    """
    candidates = sorted(filter(_is_candidate, sensors), key=_get_priority)
    # A sensor in one of several recordings cannot be both trained on and held out.
    candidates = [x for x in candidates if x.recording_count > 1] or candidates
    if not candidates:
        raise InputError(
            f"No sensor has at least {MIN_STEPS} numeric observations, images or audio chunks, "
            "so there is nothing to train on."
        )
    sample = replace(
        found, recordings=found.recordings[:: len(found.recordings) // _SAMPLE_SIZE + 1]
    )
    selected, coverage = list[StreamSummary](), 0.0
    for sensor in candidates:
        subset = [*selected, sensor]
        try:
            new_coverage = _measure_coverage(sample, subset, _configure_data(found, subset, config))
        except InputError:
            # Without an observation at every step, a sensor needs timestamps to be aligned.
            if not selected or sensor.rate:
                raise
            continue
        if len(selected) < MAX_SENSORS and new_coverage > coverage / 2:
            selected, coverage = subset, new_coverage
    if not selected:
        raise InputError("No step has an observation. Check the masks and timestamps.")
    return selected, _configure_data(found, selected, config)


def _is_candidate(sensor: StreamSummary) -> bool:
    is_large = math.prod(sensor.shape) > MAX_VECTOR_SIZE
    return (
        np.dtype(sensor.dtype.replace("text", "str")).kind in "biuf"
        and sensor.row_count - sensor.masked_count >= MIN_STEPS
        and not _NOT_A_SENSOR.search(sensor.name.casefold())
        and (not is_large or bool(sensor.sample_rate or get_image_layout(sensor)))
    )


def _get_priority(sensor: StreamSummary) -> tuple[bool, bool, int, int]:
    """Prefer images, then audio, then the sensors in most recordings, then larger ones."""
    is_image, size = bool(get_image_layout(sensor)), math.prod(sensor.shape)
    return not is_image, not sensor.sample_rate, -sensor.recording_count, -size


def _configure_data(
    found: Discovery, sensors: Sequence[StreamSummary], config: DataConfig
) -> DataConfig:
    windows = {
        x.name: 2 ** math.ceil(math.log2(x.sample_rate * AUDIO_WINDOW_SECONDS))
        for x in sensors
        if x.sample_rate and max(x.shape) < x.sample_rate * AUDIO_WINDOW_SECONDS
    }
    config = config.model_copy(update={"window": windows | config.window})
    rates = {
        x.name: x.rate
        for x in sensors
        if x.rate and not x.sample_rate and x.recording_count == len(found.recordings)
    }
    # The default clock is the slowest sensor, which could leave too few steps.
    fast = [name for name, rate in rates.items() if rate >= MIN_CLOCK_RATE]
    if config.clock or len(fast) in (0, len(rates)):
        return config
    return config.model_copy(update={"clock": min(fast, key=rates.__getitem__)})


def _measure_coverage(
    found: Discovery, sensors: Sequence[StreamSummary], config: DataConfig
) -> float:
    """Return the fraction of steps that have every one of `sensors`."""
    names = {sensor.name for sensor in sensors}
    recordings = [x for x in found.recordings if names <= x.streams.keys()]
    if not recordings:
        return 0
    logs = LogDataset(config, names, found=replace(found, recordings=recordings))
    mask = np.concatenate(find_complete_steps(logs, names) or [np.zeros(1, bool)])
    return float(mask.mean() * len(recordings) / len(found.recordings))


def find_complete_steps(logs: LogDataset, sensors: Collection[str]) -> list[NDArray[np.bool_]]:
    """Return for each episode a mask of its steps, True where all `sensors` are present."""
    masks = []
    for recording in logs.recordings:
        timeline = Timeline(logs, recording, None)
        mask = np.full(len(timeline), all(name in recording.arrays for name in sensors))
        for name in recording.arrays.keys() & sensors:
            mask &= timeline.find_sensor_rows(recording.arrays[name])[:, 0] >= 0
        masks += np.split(mask, np.flatnonzero(timeline.starts))[1:]
    return masks
