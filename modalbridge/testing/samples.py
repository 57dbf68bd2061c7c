"""Sample sensors, observations and action specs for contract tests."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

import modalbridge as mb

MIN_SAMPLE_COUNT, SAMPLE_COUNT = 8, 32

SAMPLE_SENSORS = [
    mb.SensorSpec(shape=(6,), dtype="float32"),
    mb.SensorSpec(shape=(32,), dtype="float32", low=0, high=10),
    mb.SensorSpec(shape=(24, 32), dtype="uint8"),
    mb.SensorSpec(shape=(24, 32, 3), dtype="uint8"),
    mb.SensorSpec(shape=(3, 24, 32), dtype="uint8"),
    mb.SensorSpec(shape=(2, 256), dtype="int16", sample_rate=8000),
    mb.SensorSpec(shape=(256,), dtype="float32", low=-1, high=1, sample_rate=8000),
    mb.SensorSpec(shape=(2, 1500), dtype="int16", sample_rate=44_100),
    mb.SensorSpec(shape=(4, 4, 2), dtype="int64", low=0, high=5),
    mb.SensorSpec(shape=(40,), dtype="uint8", text=True),
]
# Disjoint from the agent's action range, to detect agents that rescale actions themselves.
SAMPLE_ACTIONS: dict[str, mb.ActionSpec] = {
    "discrete actions": mb.DiscreteActions(count=3, start=5),
    "continuous actions": mb.ContinuousActions(low=(2, -9), high=(5, -3)),
}
_WORDS = "go to the red green ball key door and then open pick up".split()  # noqa: SIM905


def sample_observations(sensor: mb.SensorSpec, values: ArrayLike | None) -> Tensor:
    """Return up to `SAMPLE_COUNT` observations of `sensor`, [batch, *sensor.shape].

    Uses `values` if it is not None, and otherwise samples uniformly from the sensor's range.
    """
    if min(sensor.shape, default=1) < 1:
        raise mb.InputError(f"Sensor {sensor} is empty. Each size in `shape` must be at least 1.")
    rng = np.random.default_rng(0)
    if values is None and sensor.text:
        texts = rng.choice(_WORDS, (SAMPLE_COUNT, 5))
        values = [mb.encode_text("", sensor, " ".join(words)[: sensor.shape[0]]) for words in texts]
    if values is None:
        values = rng.uniform(*_get_value_range(sensor), (SAMPLE_COUNT, *sensor.shape))
        values = values if sensor.dtype.startswith("float") else values.round()
    batch = np.array(values, sensor.dtype)
    if batch.ndim < 1 or batch.shape[1:] != sensor.shape or len(batch) < MIN_SAMPLE_COUNT:
        expected = f"at least {MIN_SAMPLE_COUNT} observations of {sensor}"
        raise mb.InputError(f"`readings` has shape {list(batch.shape)}. Pass {expected}.")
    return torch.from_numpy(batch[:SAMPLE_COUNT])


def _get_value_range(sensor: mb.SensorSpec) -> tuple[float, float]:
    low, high = -0.5, 1.0  # A nonzero mean exposes missing normalization.
    if sensor.dtype == "bool":
        low = 0
    elif "int" in sensor.dtype:
        limits = np.iinfo(sensor.dtype)
        low, high = max(limits.min, -30_000), min(limits.max, 30_000)
    if sensor.low is not None:
        low, high = sensor.low, high if high > sensor.low else sensor.low + 1
    if sensor.high is not None:
        low, high = low if low < sensor.high else sensor.high - 1, sensor.high
    return low, high
