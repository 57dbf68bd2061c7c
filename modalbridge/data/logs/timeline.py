"""Alignment of one recording: its frames, their episodes, and their rows in each array."""

import math
from pathlib import Path

import numpy as np

from .arrays import Index, LoggedArray, LoggedRecording
from .dataset import LogDataset
from .episodes import EpisodeMarkers, read_flags
from .names import ACTIONS, EPISODE, STARTS
from .pairing import (
    compute_gap_threshold,
    compute_windows,
    find_label_indices,
    find_latest_indices,
    has_clock_restart,
)
from .timestamps import NANOSECONDS, UNKNOWN, read_times


class Timeline:
    """The frames of `recording`, sorted by episode and then by time.

    `starts` marks the first frame of each episode, and `gaps` each frame that follows lost ones
    or a boundary that the episode IDs lack. `conflicts` names the arrays with disputed boundaries.
    `period` is the median frame interval in seconds, or None without timestamps.
    """

    def __init__(
        self, logs: LogDataset, recording: LoggedRecording, scratch_dir: Path | None
    ) -> None:
        self._logs, self._recording, self._scratch_dir = logs, recording, scratch_dir
        self._clock = logs.get_timestamps(recording, logs.clock)
        count = len(logs.get_frame_array(recording))
        markers = EpisodeMarkers(logs, recording, scratch_dir)
        episodes, steps = markers.episodes, markers.steps
        self._row_times = np.arange(count) if self._clock is None else self._read_times(self._clock)
        order = np.lexsort((self._row_times, episodes))
        self._order = order[self._row_times[order] != UNKNOWN]
        self._times = self._row_times[self._order]
        self.untimed_count = count - len(self)
        self.starts = np.diff(episodes[self._order], prepend=-1) != 0
        self.gaps = np.zeros_like(self.starts)
        self.period: float | None = None
        self._gap_threshold = 0.0
        intervals = np.diff(self._times, prepend=self._times[:1])
        self._overlapping = bool((intervals[1:][self.starts[1:]] <= 0).any())
        if self._clock is not None and (within := intervals[~self.starts]).size:
            self._check_clock(self._clock, within, episodes)
            self.period = float(np.median(within)) / NANOSECONDS["s"]
            self._gap_threshold = compute_gap_threshold(np.cumsum(np.append(0, within)))
            self.gaps = ~self.starts & (intervals > self._gap_threshold)
        elif steps is not None:
            increments = np.diff(steps[self._order], prepend=0)
            threshold = compute_gap_threshold(np.cumsum(np.append(0, increments[~self.starts])))
            self.gaps = ~self.starts & (increments > max(threshold, 1))
        conflicts = markers.find_conflicts(self._order)
        self.conflicts = list(conflicts)
        for boundaries in conflicts.values():
            self.gaps |= boundaries & ~self.starts

    def __len__(self) -> int:
        return len(self._order)

    def find_sensor_rows(self, sensor: LoggedArray) -> Index:
        """Return the rows of `sensor` in each frame's observation, [frames, chunks], or -1."""
        config, chunks = self._logs.config, self._logs.count_window_chunks(sensor)
        if (timed := self._sort_by_time(sensor, sensor.name)) is None:
            order = self._order
            windows = compute_windows(np.arange(len(self)), self.starts | self.gaps, chunks)
        else:
            order, times = timed
            max_gap = compute_gap_threshold(times) or self._gap_threshold
            seconds = config.tolerance_of.get(sensor.name, config.tolerance)
            tolerance = max_gap if seconds is None else round(seconds * NANOSECONDS["s"])
            latest = find_latest_indices(times, self._times, tolerance)
            windows = compute_windows(latest, np.diff(times, prepend=times[:1]) > max_gap, chunks)
            # An observation from before a reset belongs to the previous episode.
            resets = np.append(UNKNOWN, self._times[self.starts][1:])[np.cumsum(self.starts) - 1]
            windows[np.append(times, UNKNOWN)[windows[:, 0]] < resets] = -1
        rows = np.append(order, -1)[windows]
        if (mask := self._logs.get_metadata(self._recording, f"{sensor.name}_present")) is not None:
            rows[~np.append(read_flags(mask, self._scratch_dir), False)[rows].all(axis=1)] = -1
        return rows

    def find_action_rows(self, actions: LoggedArray) -> Index:
        """Return the row of `actions` that led to each frame, or -1 if there is none."""
        if (timed := self._sort_by_time(actions, ACTIONS)) is None:
            rows = np.roll(self._order, 1)
        else:
            order, times = timed
            rows = np.append(order, -1)[find_latest_indices(times, self._times - 1, math.inf)]
        return self._mask_action_rows(np.where(self.starts | (rows >= len(actions)), -1, rows))

    def find_label_rows(self, actions: LoggedArray) -> Index:
        """Return the row of `actions` that was taken at each frame, or -1 if there is none."""
        if (timed := self._sort_by_time(actions, ACTIONS)) is None:
            rows = np.where(self._order < len(actions), self._order, -1)
        else:
            order, times = timed
            is_last = np.append((self.starts | self.gaps)[1:], True)
            period = round((self.period or 0) * NANOSECONDS["s"])
            ends = np.where(is_last, self._times + max(period, 1), np.roll(self._times, -1))
            resets = self._times[self.starts][np.cumsum(self.starts) - 1]
            rows = np.append(order, -1)[find_label_indices(times, self._times, ends, resets)]
        return self._mask_action_rows(rows)

    def _mask_action_rows(self, rows: Index) -> Index:
        if (mask := self._logs.get_metadata(self._recording, f"{ACTIONS}_present")) is not None:
            rows[~np.append(read_flags(mask, self._scratch_dir), False)[rows]] = -1
        return rows

    def _sort_by_time(self, array: LoggedArray, name: str) -> tuple[Index, Index] | None:
        """Return the row indices and times of `array` in time order, or None if rows are frames."""
        timestamps = self._logs.get_timestamps(self._recording, name)
        if timestamps is None or timestamps is self._clock:
            return None
        if self._clock is None:
            if name == ACTIONS and len(self) - len(array) in (0, 1):
                return None
            raise timestamps.make_error(
                "has no clock to align with. Add timestamps for every sensor."
            )
        if np.array_equal(times := self._read_times(timestamps), self._row_times):
            return None
        if self._overlapping:
            raise timestamps.make_error(
                "cannot be aligned, because the episodes overlap in time. Use one monotonic clock, "
                "or one file per episode."
            )
        order = np.argsort(times, kind="stable")
        order = order[times[order] != UNKNOWN]
        if has_clock_restart(order):
            raise timestamps.make_error(
                "restarts, so its observations cannot be aligned. Use one monotonic clock, or one "
                "file per episode. If the rows are only out of order, sort them."
            )
        return order, times[order]

    def _check_clock(self, clock: LoggedArray, intervals: Index, episodes: Index) -> None:
        if np.median(intervals) == 0:
            raise clock.make_error(
                "has mostly duplicate timestamps. Save them as float64 or integers, and if they "
                f"restart in each episode, add the array {EPISODE!r}."
            )
        has_ids = self._logs.get_metadata(self._recording, EPISODE) is not None
        if self._overlapping and not has_ids and (np.diff(self._order) < 0).any():
            raise clock.make_error(
                f"is out of order, so episodes are ambiguous. Sort the rows, or add {EPISODE!r}."
            )
        # Each row's rank after grouping by episode, because episodes with IDs may be interleaved.
        ranks = np.argsort(np.argsort(episodes, kind="stable"))
        if has_clock_restart(ranks[self._order]):
            raise clock.make_error(
                f"restarts, so sorting would mix episodes. Add {EPISODE!r} or {STARTS!r}, or use "
                "one file per episode. If the rows are only out of order, sort them."
            )

    def _read_times(self, array: LoggedArray) -> Index:
        return read_times(array, self._logs.config.time_unit, self._scratch_dir)
