"""The shapes, rates and gaps of the streams in a set of recordings."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from ..data.logs.arrays import LoggedRecording
from ..data.logs.names import ACTIONS, TIME, ArrayNames
from ..data.logs.pairing import GAP_PERIODS, has_clock_restart
from ..data.logs.reader import Recording, Stream
from ..data.logs.timestamps import NANOSECONDS, UNKNOWN, read_times
from ..utils.errors import InputError


@dataclass(frozen=True)
class StreamSummary:
    """One sensor, or the actions, over all recordings.

    Attributes:
        shape: The shape of one observation.
        dtype: A NumPy dtype name, or "text".
        row_count: The number of observations, including the `masked_count` missing ones.
        recording_count: The number of recordings in which it has an observation.
        rate: The median rate in hertz, or None without timestamps.
        gap_count: The number of intervals longer than 1.5 periods.
        longest_gap: The longest of those in seconds, or None.
        sample_rate: For audio, the rate of the samples within an observation.
        labels: The name of each element, if the format has them.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    row_count: int
    masked_count: int
    recording_count: int
    rate: float | None
    gap_count: int
    longest_gap: float | None
    sample_rate: float | None
    labels: tuple[str, ...]


def load_streams(recordings: Sequence[Recording]) -> tuple[list[Recording], dict[str, str]]:
    """Read each stream's header. Return the streams that are always readable, and the errors."""
    loaded, errors = [], dict[str, str]()
    for recording in recordings:
        loaded.append(streams := dict[str, Stream]())
        for name in recording.streams:
            try:
                streams[name] = recording.get_stream(name)
            except InputError as error:
                errors.setdefault(name, str(error))
    return [
        # A scalar describes a whole file.
        replace(
            recording, streams={k: x for k, x in streams.items() if x.shape and k not in errors}
        )
        for recording, streams in zip(recordings, loaded, strict=True)
    ], errors


def list_sensor_names(recordings: Sequence[Recording]) -> list[str]:
    """Return the names of the streams that are not timestamps, masks, flags or actions."""
    groups = (
        _remove_metadata(tuple(x.streams), tuple(x.streams if x.metadata is None else x.metadata))
        for x in recordings
    )
    return list(dict.fromkeys(name for group in groups for name in group))


@cache
def _remove_metadata(names: tuple[str, ...], candidates: tuple[str, ...]) -> list[str]:
    matchers = [ArrayNames(sensors, None, True) for sensors in [[], *([name] for name in names)]]
    metadata = {x for x in candidates if any(y.group_by_role([x]) for y in matchers)}
    return [name for name in names if name not in metadata]


def summarize_stream(
    recordings: Sequence[Recording], sensor: str | None, time_unit: str | None
) -> StreamSummary | None:
    """Summarize `sensor`, or the actions if it is None. Return None if no recording has it."""
    names = ArrayNames([sensor] if sensor else [], None, actions=sensor is None)
    arrays, masked_counts, intervals = [], [], [np.zeros(0, np.int64)]
    for recording in (LoggedRecording.select_arrays(x, names) for x in recordings):
        by_role = {role: recording.arrays[group[0]] for role, group in recording.roles.items()}
        if (array := recording.arrays.get(sensor) if sensor else by_role.get(ACTIONS)) is None:
            continue
        arrays.append(array)
        mask = by_role.get(f"{sensor or ACTIONS}_present")
        masked_counts.append(0 if mask is None else int((mask.read_all(None) == 0).sum()))
        timestamps = by_role.get(f"{sensor or ACTIONS}_time", by_role.get(TIME))
        if timestamps is not None:
            with suppress(InputError):  # The recipe's error reports a missing time unit.
                times = read_times(timestamps, time_unit, None)
                times = times[times != UNKNOWN]
                # Sorting orders delayed rows, but would interleave episodes whose times restart.
                order = np.argsort(times, kind="stable")
                intervals.append(np.diff(times if has_clock_restart(order) else times[order]))
    if not arrays:
        return None
    seconds = np.concatenate(intervals) / NANOSECONDS["s"]
    period = float(np.median(seconds[seconds > 0])) if (seconds > 0).any() else None
    gaps = seconds[seconds > GAP_PERIODS * (period or np.inf)]
    first = arrays[0]
    return StreamSummary(
        name=first.name,
        shape=first.shape[1:],
        dtype="text" if first.is_text else first.dtype.name,
        row_count=sum(map(len, arrays)),
        masked_count=sum(masked_counts),
        recording_count=sum(len(x) > n for x, n in zip(arrays, masked_counts, strict=True)),
        rate=period and 1 / period,
        gap_count=len(gaps),
        longest_gap=float(gaps.max()) if len(gaps) else None,
        sample_rate=first.stream.spec_fields.get("sample_rate"),
        labels=tuple(first.stream.labels),
    )
