"""Matching of a world's sensors to the inputs of another library's model."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..config.specs import SensorSpec
from ..utils.errors import InputError

type Shape = tuple[int, ...]


def match_inputs(
    shapes: Mapping[str, Shape],
    sensors: Mapping[str, SensorSpec],
    selected: Sequence[str] | Mapping[str, str] | None,
) -> dict[str, list[str]]:
    """Map each input in `shapes` to the `sensors` that it receives, or raise InputError.

    `selected` is `TeacherConfig.sensors`. A lone input takes a list as one concatenated vector.
    """
    available = ", ".join(f"{name!r} as {spec}" for name, spec in sensors.items())
    if isinstance(selected, Mapping) and (unknown := selected.keys() - shapes.keys()):
        raise InputError(f"The teacher has no input {min(unknown)!r}. It has {list(shapes)}.")
    matches = {}
    for name, shape in shapes.items():
        if isinstance(selected, Mapping) and name in selected:
            matches[name] = [selected[name]]
        elif selected and len(shapes) == 1:
            matches[name] = list(selected)
        elif name in sensors:
            matches[name] = [name]
        else:
            candidates = [x for x, spec in sensors.items() if _is_compatible(spec.shape, shape)]
            if len(shapes) > 1 or len(candidates) != 1:
                raise InputError(
                    f"The teacher's input {name!r} of shape {list(shape)} matches no single "
                    f"sensor. The world has {available}. Set the teacher's `sensors`."
                )
            matches[name] = candidates
        parts = [sensors[sensor].shape for sensor in matches[name]]
        actual = parts[0] if len(parts) == 1 else (sum(map(math.prod, parts)),)
        if not _is_compatible(actual, shape):
            raise InputError(
                f"The teacher's input {name!r} has the shape {list(shape)}, but {matches[name]} "
                f"has {list(actual)}. The world has {available}. Set the teacher's `sensors`, or "
                "apply the wrappers that it was trained with in a teacher `function`."
            )
    return matches


def _is_compatible(actual: Shape, expected: Shape) -> bool:
    is_channels_first = len(actual) == 3 and expected == (actual[2], *actual[:2])
    return actual == expected or is_channels_first or expected == (math.prod(actual),)


def build_input(parts: Sequence[NDArray[Any]], shape: Shape) -> NDArray[Any]:
    """Return the batches `parts` as one [batch, *shape], for shapes that `match_inputs` accepts."""
    batch = parts[0] if len(parts) == 1 else np.hstack([x.reshape(len(x), -1) for x in parts])
    if len(shape) == 3 and batch.shape[1:] != shape:
        batch = batch.transpose(0, 3, 1, 2)
    return np.ascontiguousarray(batch.reshape(len(batch), *shape))


def check_input_dtype(name: str, dtype: Any, sensors: Sequence[SensorSpec]) -> None:
    """Raise InputError if the input `name` has an integer `dtype` and would receive floats."""
    if np.dtype(dtype).kind != "f" and any(x.dtype.startswith("float") for x in sensors):
        raise InputError(
            f"The teacher's input {name!r} takes {np.dtype(dtype)}, but its sensor has floats. "
            "Set the teacher's `sensors`, or convert them in a teacher `function`."
        )
