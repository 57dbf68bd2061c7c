"""The `files` reader: directory layouts, videos, image sequences, audio and their clocks."""

import sys
import wave
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import modalbridge as mb
from modalbridge.testing import check
from tests.plugins.readers.reading import open_logs, read_pairs
from tests.support.recordings import read_frame_ids, write_video


def write_table(path, times=(0.0, 0.1, 0.2)):
    """Row i has the value i."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("time,x\n" + "".join(f"{time},{i}\n" for i, time in enumerate(times)))


def write_images(directory, stems):
    """Image i has the value i."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    for index, stem in enumerate(stems):
        Image.new("RGB", (3, 2), (index,) * 3).save(f"{directory}/{stem}.png")


def write_audio(path, rate=2560, sample_bytes=2):
    """Write 1,024 stereo samples: i on the left and -i on the right."""
    values = (sign * index for index in range(1024) for sign in (1, -1))
    with wave.open(path, "wb") as file:
        file.setparams((2, sample_bytes, rate, 0, "NONE", ""))
        file.writeframes(b"".join(x.to_bytes(sample_bytes, "little", signed=True) for x in values))


def test_video_audio_images_and_table_are_aligned_by_time():
    write_video("cam.mp4", range(12), fps=30)
    write_table("imu.csv", [0.1, 0.2, 0.3])
    write_images("depth", ["0.00", "0.15", "0.30"])
    write_audio("mic.wav")
    pairs, _ = read_pairs(".", "cam", "imu", "depth", "mic", clock="imu")
    assert read_frame_ids(pairs.features["cam"]) == [3, 6, 9]
    assert pairs.features["depth"][:, 0, 0, 0].tolist() == [0, 1, 2]
    assert pairs.features["mic"][:, :, -1].tolist() == [[255, -255], [511, -511], [767, -767]]
    assert open_logs(".", ["mic"]).specs["mic"].sample_rate == 2560
    assert read_pairs(".", "imu", clock="cam")[1].frames_per_second == pytest.approx(30)
    check("files", data=".")


@pytest.mark.parametrize(
    ("files", "reader", "episode_count", "sensors"),
    [
        (["imu.csv", "gps.CSV", "rgb/", "depth/"], {}, 1, "depth gps imu rgb"),
        (["a/imu.csv", "a/rgb/", "b/IMU.csv", "index.csv"], {}, 2, "imu rgb"),
        (["train/ep1/imu.csv", "train/ep2/imu.csv", "test/ep3/imu.csv"], {}, 3, "imu"),
        (["episode_1/", "episode_2/"], {}, 2, "images"),
        (["cam0/", "cam1/", "arm/joints.csv"], {}, 1, "arm/joints cam0 cam1"),
        (["run1_imu.csv", "run1_gps.csv", "run2_imu.csv"], {}, 2, "gps imu"),
        (["2026-01-01_10-00.csv", "2026-01-02_10-00.csv"], {}, 2, "table"),
        (["monday.csv", "friday.csv"], {"episodes": "files"}, 2, "table"),
        (["kitchen/", "hall/"], {"episodes": "subdirectories"}, 2, "images"),
        (["left/data.csv", "right/data.csv"], {"episodes": "one"}, 1, "left/data right/data"),
    ],
)
def test_layout_defines_episodes_and_sensors(files, reader, episode_count, sensors):
    for name in files:
        write_images(name, "123") if name.endswith("/") else write_table(name)
    result = mb.inspect_logs(".", reader=reader)
    assert (result.recording_count, sorted(result.sensors)) == (episode_count, sensors.split())


@pytest.mark.parametrize(
    ("stems", "reader", "intervals"),
    [
        (["frame_2", "frame_10", "frame_11"], {}, None),
        (["frame_0", "frame_5", "frame_15"], {"image_rate": 4}, [0.25, 0.5]),
        (["9.25", "9.5", "10"], {}, [0.25, 0.5]),
        (["cam1_1700000000000", "cam1_1700000000250", "cam1_1700000000750"], {}, [0.25, 0.5]),
        ([f"1700000000{x}000000" for x in ("000", "250", "750")], {}, [0.25, 0.5]),
        (["20260101_235959_750", "20260102_000000_000", "20260102_000000_500"], {}, [0.25, 0.5]),
    ],
)
def test_images_sort_naturally_and_take_times_from_their_names(stems, reader, intervals):
    write_images("cam", stems)
    logs = open_logs(".", ["cam"], {"type": "files", **reader})
    stream = logs.recordings[0].arrays["cam"].stream
    assert stream.open(None)(np.arange(3))[:, 0, 0, 0].tolist() == [0, 1, 2]
    if intervals is None:
        assert stream.timestamps is None
    else:
        assert read_pairs(".", "cam", reader={"type": "files", **reader})[1].frames == 3
        steps = np.diff(stream.timestamps)
        assert (
            steps / np.timedelta64(1, "s") if steps.dtype.kind == "m" else steps
        ).tolist() == intervals


def test_depth_images_keep_16_bits_and_a_different_size_is_an_error():
    for index in range(2):
        Image.fromarray(np.uint16([[1000, 60_000]])).save(f"depth_{index}.png")
    write_images(".", ["rgb_0", "rgb_1"])
    assert read_pairs(".", "depth", "rgb")[0].features["depth"].tolist() == [[[1000, 60_000]]] * 2
    Image.new("RGB", (5, 5)).save("rgb_1.png")
    with pytest.raises(mb.InputError, match=r"rgb_1.png is uint8 \[5, 5, 3\], but rgb_0.png"):
        read_pairs(".", "rgb")


def test_different_clocks_need_align_starts_or_a_table_of_frame_times():
    write_video("cam.mp4", range(3), fps=10)
    write_table("imu.csv", [1_700_000_000.0, 1_700_000_000.05, 1_700_000_000.15])
    with pytest.raises(mb.InputError, match=r"imu.csv is in UTC, but .*cam.mp4 .*align_starts"):
        open_logs(".", ["cam", "imu"])
    reader = {"type": "files", "align_starts": True}
    pairs, _ = read_pairs(".", "cam", "imu", reader=reader, clock="cam")
    assert pairs.features["imu"].ravel().tolist() == [0, 1, 2]
    Path("cam.csv").write_text("time_ms\n1700000000060\n1700000000120\n1700000000180")
    pairs, _ = read_pairs(".", "cam", "imu", clock="cam")
    assert pairs.features["imu"].ravel().tolist() == [1, 1, 2]


@pytest.mark.parametrize("sample_bytes", [2, 3])
def test_truncated_audio_is_an_error(sample_bytes):
    write_audio("mic.wav", sample_bytes=sample_bytes)
    samples = read_pairs(".", "mic")[0].features["mic"][:, 0].ravel()
    assert (samples / samples[1]).tolist() == list(range(1024))
    content = Path("mic.wav").read_bytes()
    for size in (0, 30, 44 + 3000):
        Path("mic.wav").write_bytes(content[:size])
        with pytest.raises(mb.InputError, match=r"mic\.wav cannot be read"):
            open_logs(".", ["mic"])


def test_table_without_a_header_is_an_error_only_if_it_is_used():
    write_table("imu.csv")
    Path("notes.csv").write_text("The battery was low.")
    assert read_pairs(".", "imu")[1].unused == ["notes.csv (no header row)"]
    with pytest.raises(mb.InputError, match=r"notes\.csv has no header row"):
        open_logs(".", ["imu", "notes.text"])


def test_sample_rates_must_agree_across_episodes():
    write_audio("run1.wav")
    write_audio("run2.wav", rate=8000)
    with pytest.raises(mb.InputError, match=r"run2\.wav.*8000.*run1\.wav.*2560"):
        open_logs(".", ["audio"])


@pytest.mark.parametrize("module", ["av", "dateutil"])
def test_missing_library_names_the_extra(monkeypatch, module):
    write_video("cam.mp4", range(3))
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(mb.InputError, match="Install the files extra"):
        open_logs(".", ["cam"])


@pytest.mark.parametrize("clock", ["cam", "imu"])
@pytest.mark.parametrize("digits", [3, 6])
def test_rounded_table_times_match_their_frames(clock, digits):
    write_video("cam.mp4", range(12), fps=30)
    write_table("imu.csv", np.round(np.arange(12) / 30, digits))
    pairs, _ = read_pairs(".", "cam", "imu", clock=clock)
    assert read_frame_ids(pairs.features["cam"]) == list(range(12))
    assert pairs.features["imu"].ravel().tolist() == list(range(12))


def test_truncated_matroska_video_is_an_error():
    write_video("cam.mkv", range(60))
    assert read_pairs(".", "cam")[1].frames == 60
    content = Path("cam.mkv").read_bytes()
    Path("cam.mkv").write_bytes(content[: len(content) * 2 // 3])
    with pytest.raises(mb.InputError, match=r"cam\.mkv cannot be read .*declares 2 s"):
        open_logs(".", ["cam"])


def test_fragmented_video_that_ends_within_a_frame_is_an_error():
    write_video("cam.mp4", range(30), movflags="frag_keyframe+empty_moov+skip_trailer")
    assert read_pairs(".", "cam")[1].frames == 30
    Path("cam.mp4").write_bytes(Path("cam.mp4").read_bytes()[:-3])
    with pytest.raises(mb.InputError, match=r"cam\.mp4 cannot be read .*incomplete"):
        open_logs(".", ["cam"])
