"""The `ros` reader: storage formats, message conversions, clocks and corrupt bags."""

import io
import shutil
import sqlite3
import struct
import sys
import tracemalloc
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import modalbridge as mb
from modalbridge.testing import check
from tests.plugins.readers.reading import open_logs, read_pairs
from tests.support.bags import START, make_header, make_imu_messages, make_twist_messages, write_bag
from tests.support.recordings import get_sample

IMU = make_imu_messages(range(6))
PIXELS = np.arange(24, dtype=np.uint8).reshape(2, 4, 3) * 10
DEPTH = np.arange(8, dtype=np.uint16).reshape(2, 4) * 1000


def get_stream(path, sensor, **reader):
    logs = open_logs(path, [sensor], {"type": "ros", **reader})
    return logs.recordings[0].arrays[sensor].stream


def read_rows(path, sensor):
    stream = get_stream(path, sensor)
    return stream.open(None)(np.arange(stream.shape[0]))


def convert_messages(kind, *messages, field=""):
    rows = [("/x", kind, index / 10, fields) for index, fields in enumerate(messages)]
    return read_rows(write_bag("log.bag", rows), f"/x{field}")


def read_seconds(path, sensor, origin=START, **reader):
    times = get_stream(path, sensor, **reader).timestamps.astype(np.int64)
    return ((times - origin * 10**9) / 10**9).tolist()


@pytest.mark.parametrize(
    ("name", "options", "path"),
    [
        ("log.bag", {}, "log.bag"),
        ("log", {}, "log"),
        ("log", {}, "log/log.mcap"),
        ("log", {"storage": "SQLITE3"}, "."),
        ("log", {"storage": "SQLITE3"}, "log/log.db3"),
        ("log", {"storage": "SQLITE3", "compression": "FILE"}, "log"),
        ("log", {"storage": "SQLITE3", "compression": "MESSAGE"}, "log"),
    ],
)
def test_every_storage_gives_the_same_observations_and_actions(name, options, path):
    write_bag(name, IMU + make_twist_messages(range(6)), **options)
    pairs, summary = read_pairs(path, "/imu")
    assert pairs.features["/imu"].tolist() == [[0] * 7 + [i, 0, 0] for i in range(6)]
    assert pairs.previous_actions[1:].tolist() == [[i, 0, 0, 0, 0, -i] for i in range(5)]
    assert (summary.episodes, summary.frames_per_second) == (1, pytest.approx(10))


def test_reader_satisfies_the_contract():
    text = [("/status", "std_msgs/String", 0, {"data": "ready"})]
    check("ros", data=write_bag("log.bag", IMU + text))


def test_fields_are_sensors_and_actions():
    write_bag("log.bag", IMU + make_twist_messages(range(6), "/drive"))
    reader = {"type": "ros", "actions": ["/drive.linear.x", "/drive.angular.z"]}
    pairs, _ = read_pairs("log.bag", "/imu.linear_acceleration", reader=reader)
    assert pairs.features["/imu.linear_acceleration"][3].tolist() == [3, 0, 0]
    assert pairs.previous_actions[3].tolist() == [2, -2]
    with pytest.raises(mb.InputError, match=r"no field 'linear_accel'.*'linear_acceleration'"):
        open_logs("log.bag", ["/imu.linear_accel"])
    with pytest.raises(mb.InputError, match=r"no topic for reader.actions.*'/drive'"):
        open_logs("log.bag", ["/imu"], {"type": "ros", "actions": "/driv"})


def test_bags_are_episodes_unless_one_continues_another():
    for name, first in [("a_0", 0), ("a_1", 6), ("a_2", 100), ("a_10", 106)]:
        write_bag(f"logs/{name}.bag", make_imu_messages(range(first, first + 6)))
    pairs, summary = read_pairs("logs", "/imu")
    assert pairs.features["/imu"][pairs.starts, 7].tolist() == [0, 100, 106]
    assert (summary.episodes, summary.frames) == (3, 24)


def test_split_ros2_bag_is_one_episode_and_needs_every_file():
    write_bag("log", IMU)
    shutil.move(write_bag("next", make_imu_messages(range(6, 9))) / "next.mcap", "log")
    metadata = Path("log/metadata.yaml")
    text = metadata.read_text().replace("message_count: 6", "message_count: 9")
    metadata.write_text(text)
    with pytest.raises(mb.InputError, match=r"metadata.yaml declares 9 messages on /imu.*yields 6"):
        open_logs("log", ["/imu"])
    metadata.write_text(text.replace("- log.mcap", "- log.mcap\n  - next.mcap"))
    assert read_rows("log", "/imu")[:, 7].tolist() == list(range(9))
    Path("log/next.mcap").unlink()
    with pytest.raises(mb.InputError, match=r"lists next\.mcap, which is missing"):
        open_logs("log", ["/imu"])


@pytest.mark.parametrize("file", ["log.bag", "log/log.mcap", "log/log.db3"])
def test_truncated_bag_and_lfs_pointer_name_the_file(file):
    write_bag(file.split("/")[0], IMU, "SQLITE3" if file.endswith("db3") else "MCAP")
    content = Path(file).read_bytes()
    for size in (0, 10, len(content) // 2, len(content) - 20):
        Path(file).write_bytes(content[:size])
        with pytest.raises(mb.InputError, match=f"{Path(file).name} cannot be read"):
            open_logs(".", ["/imu"])
    Path(file).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(mb.InputError, match=f"{Path(file).name} is a Git LFS pointer"):
        open_logs(".", ["/imu"])


def test_bag_without_definitions_uses_the_standard_ones():
    write_bag("log", IMU + make_twist_messages([0], "/custom"), "SQLITE3")
    with closing(sqlite3.connect("log/log.db3", autocommit=True)) as database:
        database.execute("DELETE FROM message_definitions")
        database.execute("UPDATE topics SET type = 'mine/msg/Custom' WHERE name = '/custom'")
    assert read_rows("log", "/imu")[:, 7].tolist() == list(range(6))
    with pytest.raises(mb.InputError, match="/custom has the custom type mine/msg/Custom"):
        open_logs("log", ["/custom"])
    assert mb.inspect_logs("log").skipped == ["topic /custom (mine/msg/Custom)"]


def test_valid_stamps_are_the_times_and_others_are_estimated():
    messages = make_imu_messages(range(6))
    messages[2][3]["header"], messages[4][3]["header"] = make_header(0), make_header(5)
    write_bag("log.bag", messages + make_imu_messages(range(3), "/uptime", clock=50))
    assert read_seconds("log.bag", "/imu") == [index / 10 for index in range(6)]
    assert read_seconds("log.bag", "/uptime") == [0.02, 0.12, 0.22]
    assert read_seconds("log.bag", "/imu", header_stamps=False)[0] == 0.02


def test_unstamped_messages_follow_a_slower_simulated_clock():
    messages = [
        ("/imu", "sensor_msgs/Imu", i, {"header": make_header(7 + i / 2)}) for i in range(4)
    ]
    write_bag("log", messages + [("/v", "geometry_msgs/Twist", x, {}) for x in (0.5, 2.5)])
    assert read_seconds("log", "/imu", origin=0) == [7, 7.5, 8, 8.5]
    assert read_seconds("log", "/v", origin=0) == [7.25, 8.25]


@pytest.mark.parametrize(
    ("encoding", "stored", "expected"),
    [
        ("rgb8", PIXELS, PIXELS),
        ("bgr8", PIXELS[..., ::-1], PIXELS),
        ("bgra8", np.dstack([PIXELS[..., ::-1], PIXELS[..., :1]]), PIXELS),
        ("mono8", PIXELS[..., 0], PIXELS[..., 0]),
        ("mono16", DEPTH.astype(">u2"), DEPTH),
        ("16UC1", DEPTH, DEPTH),
        ("32FC1", (DEPTH / 8).astype(">f4"), (DEPTH / 8).astype("f4")),
        # Y = 81, U = 90 and V = 240 is red.
        ("yuv422", np.uint8([[[90, 81], [240, 81]]]), np.uint8([[[254, 0, 0]] * 2])),
        ("yuv422_yuy2", np.uint8([[[81, 90], [81, 240]]]), np.uint8([[[254, 0, 0]] * 2])),
    ],
)
def test_image_encodings_with_row_padding(encoding, stored, expected):
    rows = [row.tobytes() + b"\xff" * 3 for row in stored]
    fields = {"height": len(rows), "width": stored.shape[1], "step": len(rows[0])}
    fields |= {"encoding": encoding, "is_bigendian": stored.dtype.byteorder == ">"}
    [image] = convert_messages("sensor_msgs/Image", fields | {"data": b"".join(rows)})
    np.testing.assert_array_equal(image, expected, strict=True)


def encode_png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "png")
    return file.getvalue()


@pytest.mark.parametrize(
    ("description", "data", "expected"),
    [
        ("bgr8; png compressed bgr8", encode_png(PIXELS), PIXELS),
        ("16UC1; compressedDepth png", bytes(12) + encode_png(DEPTH), DEPTH),
        (
            "32FC1; compressedDepth",
            struct.pack("<iff", 0, 100, -10) + encode_png(np.uint16([[0, 40, 90]])),
            np.float32([[np.nan, 2, 1]]),
        ),
    ],
    ids=["color", "millimeters", "inverse depth"],
)
def test_compressed_images(description, data, expected):
    [image] = convert_messages("sensor_msgs/CompressedImage", {"format": description, "data": data})
    np.testing.assert_array_equal(image, expected, strict=True)


def test_images_are_not_all_loaded():
    fields = {"height": 128, "width": 1024, "step": 1024, "encoding": "mono8"}
    total_bytes = 64 * 128 * 1024
    fields["data"] = bytes(128 * 1024)
    messages = [("/camera", "sensor_msgs/Image", index, fields) for index in range(64)]
    path = write_bag("log", messages, "SQLITE3")
    tracemalloc.start()
    read = get_stream(path, "/camera").open(None)
    byte_count = sum(read(np.array([index])).nbytes for index in range(64))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert byte_count == total_bytes > 4 * peak


def test_invalid_ranges_are_infinite_and_beams_keep_their_angles():
    scan = {"range_min": 0.5, "range_max": 10, "angle_increment": 1}
    first, finer = [1, 0, np.nan, 11], {"ranges": [1, 2, 3, 4, 5], "angle_increment": 0.5}
    rows = convert_messages("sensor_msgs/LaserScan", scan | {"ranges": first}, scan | finer)
    assert rows.tolist() == [[1, np.inf, np.inf, np.inf], [1, 3, 5, np.inf]]


def test_odometry_has_its_pose_then_its_twist():
    pose = {"position": {"y": 1}, "orientation": {"w": 2}}
    fields = {
        "pose": {"pose": pose, "covariance": [9] * 36},
        "twist": {"twist": {"angular": {"z": 3}}},
    }
    [row] = convert_messages("nav_msgs/Odometry", fields)
    assert row.tolist() == [0, 1, 0, 0, 0, 0, 2, 0, 0, 0, 0, 0, 3]


def test_imu_without_orientation_keeps_its_other_values():
    fields = {"orientation": {"x": np.nan}, "orientation_covariance": [-1] + [0] * 8}
    [row] = convert_messages("sensor_msgs/Imu", fields | {"angular_velocity": {"x": 4}})
    assert row.tolist() == [0, 0, 0, 0, 4, 0, 0, 0, 0, 0]


def test_joints_are_ordered_by_name_across_messages_and_publishers():
    rows = convert_messages(
        "sensor_msgs/JointState",
        {"name": ["wrist", "elbow"], "velocity": [1, 2]},
        {"name": ["gripper"], "velocity": [9]},
        {"name": ["elbow", "wrist"], "velocity": [4, 3]},
        field=".velocity",
    )
    np.testing.assert_array_equal(rows, [[2, np.nan, 1], [4, 9, 3]])


def test_bags_with_different_joints_are_rejected():
    for name in ("hip", "knee"):
        fields = {"name": [name], "position": [1]}
        write_bag(f"{name}.bag", [("/joints", "sensor_msgs/JointState", 0, fields)])
    with pytest.raises(mb.InputError, match=r"knee.bag.*\['knee'\], but .*hip.bag has \['hip'\]"):
        open_logs(".", ["/joints"])


def test_array_of_varying_length_is_rejected():
    with pytest.raises(mb.InputError, match=r"log.bag: /x has the shape \[1\] in message 1"):
        convert_messages("std_msgs/Float32MultiArray", {"data": [1, 2]}, {"data": [1]})


def test_missing_library_names_the_extra(monkeypatch):
    write_bag("log.bag", IMU)
    monkeypatch.setitem(sys.modules, "rosbags", None)
    with pytest.raises(mb.InputError, match="Install the ros extra"):
        open_logs("log.bag", ["/imu"])


def test_husky_sample_has_its_known_counts():
    sensors = mb.inspect_logs(get_sample("ros1_husky")).sensors.values()
    assert [(x.row_count, x.shape) for x in sensors] == [(989, (3,)), (3952, (13,)), (11865, (10,))]


@pytest.mark.parametrize("storage", ["mcap", "sqlite3"])
def test_talker_sample_directory_yields_its_20_messages(storage):
    path, greetings = (
        get_sample(f"ros2_talker/{storage}"),
        [f"Hello, world! {i}" for i in range(10)],
    )
    assert read_rows(path, "/topic").tolist() == greetings
    assert read_rows(path, "/rosout").tolist() == [f"Publishing: '{x}'" for x in greetings]
