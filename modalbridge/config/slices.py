"""Slices of an observation, written as NumPy indices: "2", "0:2" or ":, 0"."""

import re
from functools import cache
from typing import Annotated, Any

from pydantic import BeforeValidator

from ..utils.errors import SettingError
from .specs import SensorSpec

Index = tuple[int | slice, ...]

_INTEGER = r"-?[0-9]{1,9}"
_AXIS = re.compile(rf"({_INTEGER})|({_INTEGER})?\s*:\s*({_INTEGER})?")


def _validate_slice_text(value: Any) -> Any:
    text = str(value) if type(value) is int else value
    if not (isinstance(text, str) and all(_AXIS.fullmatch(x.strip()) for x in text.split(","))):
        raise ValueError('use an index or start:stop for each axis, as in "2", "0:2" or ":, 0"')
    return text


SliceText = Annotated[str, BeforeValidator(_validate_slice_text, json_schema_input_type=str | int)]


@cache
def parse_index(text: str | None) -> Index:
    """Parse the validated slice `text` into a NumPy index tuple, which is empty for None."""

    def parse_axis(part: str) -> int | slice:
        bounds = [int(bound) if bound.strip() else None for bound in part.split(":")]
        return slice(*bounds) if ":" in part else int(part)

    return tuple(map(parse_axis, text.split(","))) if text else ()


def slice_spec(sensor: SensorSpec, text: str | None) -> SensorSpec:
    """Return the spec of `sensor` indexed by the slice `text`.

    Raises:
        SettingError: If the slice is empty or out of bounds, which NumPy would accept.
    """
    index = parse_index(text)
    if len(index) > len(sensor.shape):
        raise SettingError("slice", f"{text!r} has more axes than {sensor}. Remove some.")
    shape = []
    for part, size in zip(index, sensor.shape, strict=False):
        if isinstance(part, slice):
            shape.append(len(range(size)[part]))
            is_valid = shape[-1] > 0 and max(abs(part.start or 0), abs(part.stop or 0)) <= size
        else:
            is_valid = -size <= part < size
        if not is_valid:
            hint = f"Use indices from 0 to {size - 1}."
            raise SettingError("slice", f"{text!r} is empty or outside {sensor}. {hint}")
    return sensor.model_copy(update={"shape": (*shape, *sensor.shape[len(index) :])})


def has_overlap(sensor: SensorSpec, first: str | None, second: str | None) -> bool:
    """Return whether the slices `first` and `second` of `sensor` have an element in common."""

    def to_range(part: int | slice, size: int) -> range:
        return range(size)[part] if isinstance(part, slice) else range(part % size, part % size + 1)

    axes = zip(parse_index(first), parse_index(second), sensor.shape, strict=False)
    ranges = [(to_range(a, size), to_range(b, size)) for a, b, size in axes]
    return all(a.start < b.stop and b.start < a.stop for a, b in ranges)
