"""The `lerobot` reader, and the video stream that it shares with other readers."""

import io
import json
import sys
from pathlib import Path

import av
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL.Image import fromarray

import modalbridge as mb
from modalbridge.recipes.builders import build_modalities
from modalbridge_modalities.image import ImageConfig
from modalbridge_modalities.image.modality import Image
from modalbridge_readers import video
from modalbridge_readers.video import Video
from tests.plugins.readers.reading import open_logs, read_pairs
from tests.support.recordings import CAMERA, STATE, read_frame_ids, write_lerobot, write_video

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
SECOND_VIDEO = Path(f"set/videos/{CAMERA}/0/e01.mp4")


@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
def test_frames_states_actions_and_tasks_match_their_rows(version, monkeypatch):
    monkeypatch.setattr("modalbridge.training.log_reading.CHUNK_ELEMENTS", 4 * 16 * 32 * 3)
    write_lerobot("set", version, lengths=(17, 23, 1, 9, 5))
    pairs, summary = read_pairs("set", CAMERA, STATE, "task", text_bytes=7)
    assert read_frame_ids(pairs.features[CAMERA]) == list(range(55))
    assert pairs.features[STATE].tolist() == [[x, -x] for x in range(55)]
    assert np.flatnonzero(pairs.starts).tolist() == [0, 17, 40, 41, 50]
    expected = np.where(pairs.starts, 0, np.arange(-1, 54) / 2)
    assert pairs.previous_actions.ravel().tolist() == expected.tolist()
    assert [bytes(x) for x in pairs.features["task"][16:18]] == [b"lift\0\0\0", b"push it"]
    assert (summary.episodes, summary.gaps, summary.unused) == (5, 0, ["next.done"])
    assert summary.frames_per_second == pytest.approx(30, rel=1e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's memory maps")
def test_written_pairs_do_not_stay_resident():
    logs = open_logs(write_lerobot("set"), [CAMERA])
    modalities = {CAMERA: Image(ImageConfig(layout="HWC", size=32), logs.specs[CAMERA])}
    pairs, _ = mb.read_logs(modalities, logs.config, readers=logs.readers, folder="pairs")
    maps = psutil.Process().memory_maps()
    assert [x.rss for x in maps if x.path == str(Path("pairs/features-0.npy").resolve())] == [0]
    assert read_frame_ids(pairs.features[CAMERA].transpose(0, 2, 3, 1)) == list(range(25))


def test_missing_video_is_a_counted_mask():
    write_lerobot("set")
    SECOND_VIDEO.unlink()
    pairs, summary = read_pairs("set", CAMERA, STATE)
    assert summary.masked == {CAMERA: 13, STATE: 0}
    assert read_frame_ids(pairs.features[CAMERA][pairs.present[CAMERA]]) == [*np.r_[0:7, 20:25]]


def test_offset_timestamps_keep_one_frame_per_row():
    write_lerobot("set", lengths=[9], timestamp=np.arange(1, 10) / 30)
    assert read_frame_ids(read_pairs("set", CAMERA)[0].features[CAMERA]) == list(range(9))


def test_video_with_extra_frames_is_sampled_at_the_timestamps():
    write_lerobot("set")
    write_video(SECOND_VIDEO, range(100, 126), fps=60)
    assert read_frame_ids(read_pairs("set", CAMERA)[0].features[CAMERA][7:20]) == [
        *np.r_[100:126:2]
    ]
    write_video(SECOND_VIDEO, range(14), fps=60)
    with pytest.raises(mb.InputError, match=r"e01\.mp4 has frames from 0 to 0\.21"):
        open_logs("set", [CAMERA])


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_video_with_fewer_frames_than_its_table_is_rejected(version):
    first_video = min(write_lerobot("set", version).rglob("*.mp4"))
    write_video(first_video, range(19 if version == "v3.0" else 6))
    with pytest.raises(mb.InputError, match=rf"{first_video.name} has (6|12) frames"):
        open_logs("set", [CAMERA])


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_truncated_file_or_lfs_pointer_is_named(version):
    for file in [x for x in write_lerobot("set", version).rglob("*") if x.is_file()]:
        content = file.read_bytes()
        for damaged, problem in [
            (content[: len(content) * 3 // 4], "cannot be read"),
            (LFS_POINTER.encode(), "is a Git LFS pointer"),
        ]:
            file.write_bytes(damaged)
            with pytest.raises(mb.InputError, match=f"{file} {problem}"):
                open_logs("set", [CAMERA, STATE])
        file.write_bytes(content)


def test_truncated_video_with_a_leading_index_is_rejected():
    write_video("a.mp4", range(30), movflags="faststart")
    content = Path("a.mp4").read_bytes()
    for missing_bytes in (1, 200):
        Path("a.mp4").write_bytes(content[:-missing_bytes])
        with pytest.raises(mb.InputError, match=r"a\.mp4 cannot be read .* declares 30"):
            Video.scan(Path("a.mp4"))


def test_short_table_is_rejected_and_unlisted_table_is_reported():
    write_lerobot("set")
    index = Path("set/meta/episodes.jsonl")
    index.write_text("\n".join(index.read_text().splitlines()[:2]))
    assert "data/0/e02.parquet" in open_logs("set", [STATE]).unused
    pq.write_table(pq.read_table("set/data/0/e01.parquet")[:5], "set/data/0/e01.parquet")
    with pytest.raises(mb.InputError, match=r"e01\.parquet has 5 rows .* declares 13"):
        open_logs("set", [STATE])


def test_embedded_images_and_nested_lists_are_decoded_and_ragged_lists_rejected():
    images, cells = np.arange(3 * 24, dtype=np.uint8).reshape(3, 2, 4, 3), []
    for image in images:
        fromarray(image).save(file := io.BytesIO(), "PNG")
        cells.append({"bytes": file.getvalue(), "path": None})
    columns = {"wrist": cells, "pose": images[..., 0].tolist(), "ragged": [[1], [2, 3], []]}
    write_lerobot("set", lengths=[3], **{name: pa.array(x) for name, x in columns.items()})
    pairs, _ = read_pairs("set", "wrist", "pose")
    assert np.array_equal(pairs.features["wrist"], images)
    assert np.array_equal(pairs.features["pose"], images[..., 0])
    with pytest.raises(
        mb.InputError, match=r"e00\.parquet: the array 'ragged' .* differ in length"
    ):
        read_pairs("set", "ragged")


def test_unsupported_version_and_missing_extra_are_explained(monkeypatch):
    write_lerobot("set").joinpath("meta/info.json").write_text(
        json.dumps({"codebase_version": "v1"})
    )
    with pytest.raises(mb.InputError, match="codebase_version='v1'"):
        open_logs("set", [STATE])
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(mb.InputError, match=r"needs av\. Install the lerobot extra"):
        open_logs("set", [STATE])


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_video_rows_are_exact_after_seeking_in_either_direction(name):
    write_video(name, range(200))
    read = Video.scan(Path(name)).to_stream().open(None)
    for rows in ([150, 151, 199], [0, 9, 10, 11], [11, 99], *([x] for x in range(30, 0, -1))):
        assert read_frame_ids(read(np.array(rows))) == rows


@pytest.mark.parametrize(
    ("width", "pixel_format"),
    [(34, "yuv420p"), (21, "yuvj444p"), (48, "yuvj420p"), (16, "yuv420p")],
)
def test_frames_of_any_width_equal_pyav_conversion(width, pixel_format):
    images = np.random.default_rng(0).integers(256, size=(3, 18, width, 3), dtype=np.uint8)
    with av.open("a.mp4", "w") as container:
        track = container.add_stream("libx264", 30, width=width, height=18, pix_fmt=pixel_format)
        for image in [*images, None]:
            container.mux(
                track.encode(image if image is None else av.VideoFrame.from_ndarray(image))
            )
    with av.open("a.mp4") as container:
        expected = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    assert np.array_equal(Video.scan(Path("a.mp4")).to_stream().open(None)(np.arange(3)), expected)


def test_each_video_is_decoded_once_for_several_modalities(monkeypatch):
    monkeypatch.setattr("modalbridge.training.log_reading.CHUNK_ELEMENTS", 4 * 16 * 32 * 3)
    write_lerobot("set")
    image = {"type": "image", "sensor": CAMERA, "layout": "HWC"}
    tables = {
        "data": {"path": "set"},
        "modalities": {"left": image | {"slice": ":, 0:16"}, "whole": image},
        "encoder": {"type": "avae"},
        "protocol": {"type": "pretrain"},
    }
    recipe, decoded = mb.Recipe.from_dict(tables), []

    def count_frames(*arguments, iter_frames=video._iter_frames):
        for frame in iter_frames(*arguments):
            decoded.append(frame.pts)
            yield frame

    monkeypatch.setattr(video, "_iter_frames", count_frames)
    mb.read_logs(build_modalities(recipe, recipe.modalities), recipe.data)
    assert len(decoded) == 25
