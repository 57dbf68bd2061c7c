"""The fault kinds that replace the values of one observation, by name in `CORRUPTIONS`."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from ..config.specs import SensorSpec

type Array = NDArray[Any]


class SensorStatistics(NamedTuple):
    """The minimum, maximum and standard deviation of each value under a random policy."""

    low: Array
    high: Array
    std: Array

    def select(self, index: Any) -> SensorStatistics:
        """Return the statistics of the slice `index` of an observation."""
        return SensorStatistics(*(np.asarray(values)[index] for values in self))


def to_sensor_dtype(values: Any, dtype: np.dtype[Any]) -> Array:
    """Cast `values` to `dtype`, rounding and clipping them as an integer sensor would."""
    if dtype.kind == "b":
        return np.asarray(values) > 0.5
    if dtype.kind != "f":
        # The largest int64 is not a float64, so clip just below it.
        values = np.clip(np.round(values), np.iinfo(dtype).min, min(np.iinfo(dtype).max, 2**62))
    with np.errstate(over="ignore"):
        return np.asarray(values).astype(dtype)


def _get_range(spec: SensorSpec, statistics: SensorStatistics) -> tuple[Any, Any]:
    """Return the declared bounds, or else those of a narrow dtype, or else the observed ones."""
    low, high = statistics.low, statistics.high
    if spec.dtype in ("uint8", "int8", "int16"):
        low, high = np.array([np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max], float)
    return low if spec.low is None else spec.low, high if spec.high is None else spec.high


def _get_blank_value(spec: SensorSpec) -> int:
    return 128 if spec.sample_rate and spec.dtype == "uint8" else 0  # Unsigned audio is centered.


def _add_noise(
    clean: Array, severity: float, spec: SensorSpec, statistics: SensorStatistics, rng: Generator
) -> Any:
    noise = rng.standard_normal(np.shape(clean), np.float32) * (severity * statistics.std)
    return np.clip(clean + noise, spec.low, spec.high)


def _replace_with_noise(
    clean: Array, severity: float, spec: SensorSpec, statistics: SensorStatistics, rng: Generator
) -> Any:
    low, high = _get_range(spec, statistics)
    return low + (high - low) * rng.random(np.shape(clean), np.float32)


def _occlude_start(clean: Array, severity: float, spec: SensorSpec, *_: Any) -> Any:
    """Blank the first `severity` of the longest axis of `clean`."""
    values = np.array(clean, ndmin=1)
    view = np.moveaxis(values, int(np.argmax(values.shape)), 0)
    view[: math.ceil(severity * len(view))] = _get_blank_value(spec)
    return values.reshape(np.shape(clean))


# Each takes the observation, the severity, the spec, the statistics and a random generator.
CORRUPTIONS: dict[str, Callable[[Array, float, SensorSpec, SensorStatistics, Generator], Any]] = {
    "noisy": _add_noise,
    "noise_only": _replace_with_noise,
    "occluded": _occlude_start,
    "blank": lambda clean, severity, spec, *_: _get_blank_value(spec),
    "saturated": lambda clean, severity, spec, statistics, _: _get_range(spec, statistics)[1],
    "rescaled": lambda clean, severity, *_: clean * np.float64(severity),
    "shifted": lambda clean, severity, spec, statistics, _: clean + severity * statistics.std,
}
