"""Validation of the sensor names and timestamps that callers pass to a policy."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral, Real

from ..config.specs import WorldSpec
from ..utils.errors import InputError, suggest_name

# A larger integer is the reading of a clock, such as `time.time_ns()`, and not a step count.
MAX_STEP_TIMESTAMP = 10**9


def check_sensor_names(
    by_sensor: object, parameter: str, spec: WorldSpec, suggestions: Sequence[str]
) -> None:
    """Raise InputError unless `by_sensor`, the argument `parameter`, has only sensors of `spec`."""
    if not isinstance(by_sensor, Mapping):
        example = f"{{{suggestions[0]!r}: ...}}"
        raise InputError(f"`{parameter}` must be keyed by sensor, as in {example}.")
    for sensor in by_sensor:
        if sensor not in spec.sensors:
            hint = suggest_name(str(sensor), suggestions)
            raise InputError(f"`{parameter}` has the unknown sensor {sensor!r}. {hint}")


def parse_timestamp(value: object, frames_per_second: float | None) -> float:
    """Return the timestamp `value` as a float, which is NaN for None and may be infinite.

    Raises:
        InputError: If `value` is not a number, or is in seconds and `frames_per_second` is None.
    """
    if value is None:
        return math.nan
    if not isinstance(value, float | Real):  # The check for `float` is much faster.
        raise InputError(f"Invalid timestamp {value!r}. Pass a number of seconds, or None.")
    try:
        timestamp = float(value)
    except OverflowError:
        return -math.inf if value < 0 else math.inf
    if frames_per_second or not math.isfinite(timestamp):
        return timestamp
    if isinstance(value, Integral) and abs(timestamp) < MAX_STEP_TIMESTAMP:
        return timestamp
    raise InputError(
        f"Cannot convert the timestamp {value!r} from seconds to env steps, because the policy's "
        "world has no frame rate. Set world.frames_per_second in the recipe and run it again, or "
        "pass env step counts as `int` timestamps."
    )
