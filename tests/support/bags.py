"""Writers of tiny ROS bags."""

from functools import cache
from pathlib import Path

import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.interfaces import Nodetype
from rosbags.typesys import Stores, get_typestore

START = 1_700_000_000


@cache
def load_store(is_ros1):
    return get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.LATEST)


def build_message(store, name, fields):
    """Build a message of type `name` from nested dicts. Omitted fields are zero or empty."""

    def build_value(node, value):
        kind, detail = node
        if kind == Nodetype.NAME:
            return build_message(store, detail, value or {})
        if kind == Nodetype.BASE:
            return value or ("" if detail[0] == "string" else 0)
        element, size = detail
        values = [None] * size if value is None else value
        if element[0] == Nodetype.BASE and element[1][0] != "string":
            if isinstance(value, bytes):
                return np.frombuffer(value, np.uint8)
            return np.array([x or 0 for x in values], element[1][0])
        return [build_value(element, x) for x in values]

    definition = store.fielddefs[name][1]
    return store.types[name](**{key: build_value(x, fields.get(key)) for key, x in definition})


def make_header(seconds):
    whole, nanoseconds = divmod(round(seconds * 1000) * 10**6, 10**9)
    return {"stamp": {"sec": whole, "nanosec": nanoseconds}}


def write_bag(path, messages, storage="MCAP", compression=None):
    """Write (topic, type, seconds after `START`, fields) tuples. A .bag `path` is ROS 1."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    store, connections = load_store(is_ros1 := path.suffix == ".bag"), {}
    plugin = rosbag2.StoragePlugin[storage]
    writer = (
        rosbag1.Writer(path) if is_ros1 else rosbag2.Writer(path, version=9, storage_plugin=plugin)
    )
    if compression:
        writer.set_compression(rosbag2.CompressionMode[compression], rosbag2.CompressionFormat.ZSTD)
    with writer:
        for topic, kind, seconds, fields in sorted(messages, key=lambda message: message[2]):
            name = kind.replace("/", "/msg/")
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, name, typestore=store)
            serialize = store.serialize_ros1 if is_ros1 else store.serialize_cdr
            data = serialize(build_message(store, name, fields), name)
            writer.write(connections[topic], START * 10**9 + round(seconds * 1000) * 10**6, data)
    return path


def make_imu_messages(indices, topic="/imu", clock=START):
    """Message i is stamped at `clock` + i / 10, recorded 20 ms later, and accelerates by i."""
    fields = (
        {"header": make_header(clock + i / 10), "linear_acceleration": {"x": i}} for i in indices
    )
    return [
        (topic, "sensor_msgs/Imu", index / 10 + 0.02, values)
        for index, values in zip(indices, fields, strict=True)
    ]


def make_twist_messages(indices, topic="/cmd_vel"):
    """Message i is recorded at i / 10 + 0.05, and has the velocities i and -i."""
    return [
        (topic, "geometry_msgs/Twist", i / 10 + 0.05, {"linear": {"x": i}, "angular": {"z": -i}})
        for i in indices
    ]
