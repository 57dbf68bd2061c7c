"""Deserialization by the message definitions in a bag, or else by the standard ones."""

import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from rosbags.interfaces import MessageDefinition, MessageDefinitionFormat, Nodetype
from rosbags.serde import SerdeError
from rosbags.typesys import (
    Stores,
    TypesysError,
    get_types_from_idl,
    get_types_from_msg,
    get_typestore,
)
from rosbags.typesys.store import Typestore

_HEADER_FIELD = "header", (Nodetype.NAME, "std_msgs/msg/Header")
_IDL_SEPARATOR = "=" * 80 + "\nIDL: "


class ConversionError(Exception):
    """A message cannot be converted to an observation. The text follows the sensor's name."""


@dataclass(frozen=True)
class MessageType:
    """A type such as sensor_msgs/msg/Imu, with its `definition` in a bag."""

    name: str
    definition: MessageDefinition
    is_ros1: bool

    def deserialize(self, data: bytes) -> Any:
        """Return the message in `data`, as a dataclass."""
        if self.is_ros1:
            return _load_typestore(self).deserialize_ros1(data, self.name)
        try:
            return _load_typestore(self).deserialize_cdr(data, self.name)
        except SerdeError:
            # ROS 2 does not verify a stored definition, and some converted bags have a partial one.
            if self.name not in (store := _load_standard_typestore()).fielddefs:
                raise
            return store.deserialize_cdr(data, self.name)

    def create_stamp_parser(self) -> Callable[[bytes], int]:
        """Return a function from a serialized message to its `header.stamp` in ns, or else to 0."""
        has_header = False
        with suppress(ConversionError):  # Reported only if the topic is read.
            has_header = _load_typestore(self).fielddefs[self.name][1][:1] == [_HEADER_FIELD]

        def parse_stamp(data: bytes) -> int:
            # The stamp follows ROS 1's sequence number, or the CDR prefix with the byte order.
            layout = "<II" if self.is_ros1 else "<iI" if data[1] else ">iI"
            seconds, nanoseconds = struct.unpack_from(layout, data, 4)
            return int(seconds * 10**9 + nanoseconds)

        return parse_stamp if has_header else lambda _: 0


@cache
def _load_typestore(message_type: MessageType) -> Typestore:
    """Each type has its own store, so that an invalid definition affects only its own topics."""
    name, (kind, text) = message_type.name, message_type.definition
    if kind == MessageDefinitionFormat.NONE:
        if name not in (store := _load_standard_typestore()).fielddefs:
            raise ConversionError(
                f"has the custom type {name}, which the bag does not define. Convert the bag to "
                "MCAP with `ros2 bag convert`, which stores the definitions."
            )
        return store
    store = get_typestore(Stores.EMPTY)
    try:
        if kind == MessageDefinitionFormat.MSG:
            types = get_types_from_msg(text, name)
        else:
            files = [x.partition("\n")[2] for x in text.split(_IDL_SEPARATOR)[1:]] or [text]
            types = {key: x for file in files for key, x in get_types_from_idl(file).items()}
        store.register(types)
        store.get_msgdef(name)
    except (TypesysError, KeyError) as error:
        raise ConversionError(f"has an invalid definition of {name}: {error}") from None
    return store


@cache
def _load_standard_typestore() -> Typestore:
    return get_typestore(Stores.LATEST)
