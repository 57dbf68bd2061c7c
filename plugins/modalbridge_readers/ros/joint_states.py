"""Conversion of JointState messages to vectors with a fixed order of joints."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .message_types import ConversionError

JOINT_FIELDS = {"": "position"} | {f".{x}": x for x in ("position", "velocity", "effort")}
# A joint's value expires after this many of its own median periods.
MAX_AGE_PERIODS = 3


def merge_joint_states(
    messages: Iterable[Any], times: NDArray[np.int64], field: str
) -> tuple[list[str], NDArray[np.int64], NDArray[np.float64]]:
    """Return the sorted joint names, the message indices of the rows, and the rows of `field`.

    Several publishers may share a topic, each with some of the joints. There is a row for each
    message that has the most frequent joint. The other joints keep their latest values, or are NaN.
    """
    indices, values = defaultdict[str, list[int]](list), defaultdict[str, list[float]](list)
    for index, message in enumerate(messages):
        if not len(numbers := getattr(message, field)):
            continue
        if len(numbers) != len(message.name):
            raise ConversionError(
                f"has {len(message.name)} joint names but {len(numbers)} values of {field}. Fix "
                "its publisher."
            )
        for name, value in zip(message.name, numbers.tolist(), strict=True):
            indices[name].append(index)
            values[name].append(value)
    if not (names := sorted(indices)):
        raise ConversionError(f"has no {field} values. Select .position, .velocity or .effort.")
    row_indices = np.array(max((indices[name] for name in names), key=len))
    rows = np.empty((len(row_indices), len(names)))
    for column, name in enumerate(names):
        joint_times = times[indices[name]]
        period = np.median(np.diff(joint_times)) if len(joint_times) > 1 else np.inf
        latest = np.searchsorted(indices[name], row_indices, side="right") - 1
        ages = times[row_indices] - joint_times[latest]
        is_valid = (latest >= 0) & (ages <= MAX_AGE_PERIODS * abs(period))
        rows[:, column] = np.where(is_valid, np.array(values[name])[latest], np.nan)
    return names, row_indices, rows
