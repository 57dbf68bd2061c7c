"""Conversion of one message, or one of its fields, to an observation."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

import modalbridge as mb

from .images import convert_compressed_image, convert_image
from .message_types import ConversionError

# The field that represents each of these types.
_DEFAULT_FIELDS = {"String": "data", "Log": "msg"}
# Types whose numbers do not form an observation of fixed size and meaning.
_UNSUPPORTED_TYPES = {"CameraInfo", "Clock", "OccupancyGrid", "PointCloud2", "ParameterEvent"}
_METADATA_TYPES = {"Header", "Time", "MultiArrayLayout"}


def get_type_name(value: Any) -> str:
    """Return the type of the message `value` without its package, or "" for another value."""
    return str(getattr(value, "__msgtype__", "")).rpartition("/")[2]


def select_field(message: Any, path: str) -> Any:
    """Return the field of `message` at `path`, such as ".transforms[0].transform"."""
    if not re.fullmatch(r"(\.\w+(\[\d+\])?)*", path):
        raise ConversionError("is not a field path. Write it as /topic.field[0].subfield.")
    value = message
    for name, index in re.findall(r"(\w+)(?:\[(\d+)\])?", path):
        if name not in (names := _list_fields(value)):
            raise ConversionError(f"has no field {name!r}. {mb.suggest_name(name, names)}")
        value = getattr(value, name)
        if index:
            if not isinstance(value, list | np.ndarray) or int(index) >= len(value):
                raise ConversionError(f"has no element {index} in the field {name!r}.")
            value = value[int(index)]
    return value


def convert_value(value: Any, first: Any) -> NDArray[Any]:
    """Return the message or field `value` as an array. `first` is its topic's first value."""
    match kind := get_type_name(value):
        case "Image":
            return convert_image(value)
        case "CompressedImage":
            return convert_compressed_image(value)
        case "LaserScan":
            return _convert_scan(value, first)
        case "Imu" if value.orientation_covariance[0] == -1:  # It has no orientation estimate.
            return np.concatenate([np.zeros(4), _flatten_numbers(value)[4:]])
        case "NavSatFix":
            position = np.array([value.latitude, value.longitude, value.altitude])
            return position if value.status.status >= 0 else np.full(3, np.nan)
    if kind in _UNSUPPORTED_TYPES:
        raise ConversionError(f"is a {kind}, which has no conversion. Select one of its fields.")
    if isinstance(text := getattr(value, _DEFAULT_FIELDS.get(kind, ""), value), str):
        return np.array(text)
    return _flatten_numbers(value)


def list_labels(value: Any) -> list[str]:
    """Return the name of each element of the converted `value`, or [] if it is one array."""
    kind = get_type_name(value)
    if kind == "NavSatFix":
        return ["latitude", "longitude", "altitude"]
    if not kind or kind in ("Image", "CompressedImage", "LaserScan", *_DEFAULT_FIELDS):
        return []
    return [
        path[1:] + (f"[{index}]" if np.ndim(leaf) else "")
        for path, leaf in _iter_numeric_fields(value, "")
        for index in range(np.size(leaf))
    ]


def _list_fields(value: Any) -> list[str]:
    """Return the field names of a message. Constants have defaults, and are omitted."""
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    return [field.name for field in fields if field.default is dataclasses.MISSING]


def _iter_numeric_fields(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yield the numbers and arrays in `value` by path, without headers and covariances."""
    if isinstance(value, int | float | np.generic | np.ndarray):
        yield path, value
    elif isinstance(value, list) and not all(isinstance(x, str) for x in value):
        raise ConversionError(
            f"has a list of messages, which can vary in length. Select one with {path}[INDEX]."
        )
    for name in _list_fields(value):
        field = getattr(value, name)
        if not (name.endswith("covariance") or get_type_name(field) in _METADATA_TYPES):
            yield from _iter_numeric_fields(field, f"{path}.{name}")


def _flatten_numbers(value: Any) -> NDArray[Any]:
    leaves = [leaf for _, leaf in _iter_numeric_fields(value, "")]
    if not leaves or not len(values := np.concatenate(leaves, axis=None)):
        raise ConversionError("has no numbers. Select another topic or field.")
    return values


def _convert_scan(scan: Any, first: Any) -> NDArray[np.float32]:
    """Return the ranges at the angles of `first`, with infinity for an invalid one (REP 117)."""
    ranges = scan.ranges
    is_valid = (ranges >= scan.range_min) & (ranges <= (scan.range_max or np.inf))
    ranges = np.where(is_valid | np.isinf(ranges), ranges, np.float32(np.inf))
    if len(ranges) == len(first.ranges) or not scan.angle_increment:
        return ranges
    # The beam count of a rotating lidar varies with its speed.
    angles = first.angle_min + first.angle_increment * np.arange(len(first.ranges))
    indices = np.rint((angles - scan.angle_min) / scan.angle_increment).astype(np.int64)
    indices[(indices < 0) | (indices >= len(ranges))] = -1
    return np.asarray(np.append(ranges, np.inf)[indices], np.float32)
