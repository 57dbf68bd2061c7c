"""Puts the messages of all topics on one clock. Times are integer nanoseconds.

Stamps are more accurate than recording times, but some messages have none, and others count
simulated time or a device's uptime.
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from .storage import TopicIndex

type Times = NDArray[np.int64]

# A topic whose median latency exceeds this is on another clock.
MAX_LATENCY = 10**9
# A stamp that deviates from its topic's median latency by more than this is invalid.
MAX_DEVIATION = 60 * 10**9


def compute_message_times(topics: Mapping[str, TopicIndex]) -> dict[str, Times]:
    """Return the time of each message by topic: its stamp, if that is valid on the common clock.

    The common clock is the one that the stamps of most topics follow. Any other message gets its
    recording time, converted to that clock.
    """
    stamped = [topic for topic in topics.values() if _has_advancing_stamps(topic)]

    def count_followers(reference: TopicIndex | None) -> int:
        return sum(_measure_latency(topic, reference) is not None for topic in stamped)

    # None is the recorder's clock, which wins a tie.
    candidates = sorted(stamped, key=lambda topic: -len(topic.times))
    reference = max([None, *candidates], key=count_followers)
    result = {}
    for name, topic in topics.items():
        times = _convert_recording_times(topic.times, reference)
        latency = _measure_latency(topic, reference) if _has_advancing_stamps(topic) else None
        if latency is not None:
            times = times - latency
            is_valid = (topic.stamps > 0) & (np.abs(times - topic.stamps) < MAX_DEVIATION)
            times = np.where(is_valid, topic.stamps, times)
        result[name] = times
    return result


def _has_advancing_stamps(topic: TopicIndex) -> bool:
    stamps = topic.stamps[topic.stamps > 0]
    return len(stamps) > 1 and bool(np.median(np.diff(stamps)) > 0)


def _measure_latency(topic: TopicIndex, reference: TopicIndex | None) -> int | None:
    """Return the median latency of `topic` on the clock of `reference`, or None if on another."""
    latencies = _convert_recording_times(topic.times, reference) - topic.stamps
    latencies = latencies[topic.stamps > 0]
    return int(np.median(latencies)) if np.median(np.abs(latencies)) < MAX_LATENCY else None


def _convert_recording_times(times: Times, reference: TopicIndex | None) -> Times:
    """Map `times` to the clock of the stamps of `reference`, which may run at another speed."""
    if reference is None:
        return times
    known = reference.times[reference.stamps > 0]
    offsets = known - reference.stamps[reference.stamps > 0]
    # A running median of three removes isolated invalid stamps.
    padded = np.pad(offsets, 1, mode="edge")
    offsets = np.sort([padded[:-2], offsets, padded[2:]], axis=0)[1]
    # Relative values keep their precision in float64.
    drift = np.interp(times - known[0], known - known[0], offsets - offsets[0])
    return np.asarray(times - offsets[0] - np.rint(drift).astype(np.int64))
