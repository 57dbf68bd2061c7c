"""Validation and conversion of the raw observations that user code passes in."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ..config.specs import SensorSpec
from ..utils.errors import InputError


def encode_text(sensor: str, spec: SensorSpec, text: str) -> NDArray[np.uint8]:
    """Encode `text` as UTF-8, zero-padded to the length of `spec`. Errors name `sensor`."""
    encoded = text.encode(errors="replace")
    if len(encoded) > spec.shape[0]:
        raise InputError(
            f"Sensor {sensor!r} has a text of {len(encoded):,} bytes, but its spec is {spec}. "
            "Shorten the text, or increase the sensor's length."
        )
    return np.frombuffer(bytearray(encoded.ljust(spec.shape[0], b"\0")), np.uint8)


def validate_observation(
    sensor: str, spec: SensorSpec, reading: ArrayLike, *, allow_overflow: bool = False
) -> NDArray[Any]:
    """Return a copy of the observation `reading` in `spec.dtype`.

    An observation with NaN or infinity stays floating-point, even for an integer sensor. With
    `allow_overflow`, so does one with integers beyond the dtype's range, for a policy to mask.

    Raises:
        InputError: If its shape is not `spec.shape`, or the cast would change its values or scale.
    """
    if spec.text and isinstance(reading, str):
        return encode_text(sensor, spec, reading)
    try:
        array = np.asarray(reading)
    except ValueError:
        raise InputError(f"Sensor {sensor!r} has a ragged observation. Expected {spec}.") from None
    except (TypeError, RuntimeError) as error:  # Such as a tensor that is on a GPU.
        raise InputError(f"Cannot convert sensor {sensor!r} to {spec}: {error}") from None
    if array.shape != spec.shape or array.dtype.kind not in "biuf":
        raise InputError(
            f"Sensor {sensor!r} has an observation of {array.dtype} {list(array.shape)}. "
            f"Pass one unbatched observation, as {spec}."
        )
    if array.dtype == spec.dtype:
        return array.copy()
    if np.dtype(spec.dtype).kind != "f" and not np.isfinite(array).all():
        return array.astype(np.float64, order="C")
    with np.errstate(over="ignore", invalid="ignore"):
        converted = array.astype(spec.dtype, order="C")
    if converted.dtype.kind == "f":
        # Overflow must not pass for a range sensor's infinity.
        converted[np.isinf(converted) & np.isfinite(array)] = np.nan
    # Floats or booleans for an integer sensor are usually on another scale, such as 0-1.
    other_scale = array.dtype.kind in "bf" and array.dtype != converted.dtype
    if converted.dtype.kind != "f" and (other_scale or (converted != array).any()):
        if allow_overflow and not other_scale:
            return array.astype(np.float64, order="C")
        raise InputError(
            f"Sensor {sensor!r} has {array.dtype} values in [{array.min()}, {array.max()}]. "
            f"Pass them as {spec.dtype}, on the scale of the training data."
        )
    return converted


def to_observation_batch(sensor: str, spec: SensorSpec, observation: ArrayLike) -> Tensor:
    """Validate `observation`, and return it as a tensor [1, *spec.shape]."""
    array = validate_observation(sensor, spec, observation, allow_overflow=True)
    return torch.from_numpy(array[None])
