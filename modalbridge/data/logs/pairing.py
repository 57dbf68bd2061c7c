"""Timestamp alignment, as pure functions. Times are integer nanoseconds, in ascending order."""

import numpy as np
from numpy.typing import NDArray

from .arrays import Index

# An interval longer than this many median periods implies a lost observation.
GAP_PERIODS = 1.5
# Delayed or shuffled rows stay within these skip counts, per ascending run and on average.
MAX_SKIPS, MAX_MEAN_SKIPS = 10, 2
# An action this fraction of a period before a frame is simultaneous: rounding or jitter moved it.
JITTER_PERIODS = 0.1
# Actions are periodic if at most this fraction of their intervals are gaps.
MAX_GAP_FRACTION = 0.1
# A periodic action expires after this many nanoseconds, as in most velocity controllers.
ACTION_TIMEOUT = 5 * 10**8


def compute_gap_threshold(times: Index) -> float:
    """Return the longest interval in `times` that is not a gap, or 0 with under two times."""
    return GAP_PERIODS * float(np.median(np.diff(times))) if len(times) > 1 else 0


def find_latest_indices(times: Index, frames: Index, tolerance: float) -> Index:
    """Return the index of the last of `times` at or before each of `frames`.

    The index is -1 if there is none, or if it is more than `tolerance` nanoseconds old.
    """
    latest = np.searchsorted(times, frames, side="right") - 1
    return np.where(frames - times[latest] <= tolerance, latest, -1) if len(times) else latest


def find_label_indices(times: Index, frames: Index, ends: Index, resets: Index) -> Index:
    """Return the index in the action `times` of the action taken at each of `frames`, or -1.

    That is the first action from the frame's time up to its time in `ends`. Without one, the latest
    action still applies, unless it has expired or precedes the frame's time in `resets`.
    """
    if not len(times) or not len(frames):
        return np.full(len(frames), -1)
    intervals, threshold = np.diff(times), compute_gap_threshold(times)
    margin = int(JITTER_PERIODS * min(threshold / GAP_PERIODS, np.median(ends - frames)))
    # Actions that are logged only when they change never expire.
    is_periodic = len(intervals) > 1 and np.mean(intervals > threshold) <= MAX_GAP_FRACTION
    timeout = max(threshold, ACTION_TIMEOUT) if is_periodic else np.inf
    first = np.searchsorted(times, frames - margin)
    latest = find_latest_indices(times, frames, timeout)
    latest[times[latest] < resets - margin] = -1
    return np.where(first < np.searchsorted(times, ends - margin), first, latest)


def compute_median_age(times: Index, frames: Index) -> float:
    """Return the median delay from the latest of `times` to a frame; inf if most have none."""
    if not len(times) or not len(frames):
        return np.inf
    latest = find_latest_indices(times, frames, np.inf)
    return float(np.median(np.where(latest >= 0, frames - times[latest], np.inf)))


def has_clock_restart(order: Index) -> bool:
    """Return whether sorting the rows into `order` would interleave separate runs of rows.

    Within a run of ascending times, a skip is a step over the time of a row outside the run. A
    delayed row causes one or two, but a clock restart causes one at nearly every step.
    """
    steps = np.diff(np.argsort(order))
    skips = np.bincount(np.cumsum(steps < 0), steps > 1, minlength=1)
    return bool(skips.max() > MAX_SKIPS or skips.mean() > MAX_MEAN_SKIPS)


def compute_windows(latest: Index, breaks: NDArray[np.bool_], length: int) -> Index:
    """Return the `length` consecutive indices that end at each of `latest`: [frames, length].

    `breaks` marks each observation that is not contiguous with the previous one. A window that
    spans a break, or starts before index 0, is all -1.
    """
    windows = latest[:, None] + np.arange(1 - length, 1)
    complete = windows[:, 0] >= 0
    segments = np.cumsum(breaks)
    complete[complete] = segments[windows[complete, 0]] == segments[windows[complete, -1]]
    return np.where(complete[:, None], windows, -1)
