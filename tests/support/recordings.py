"""Public sample recordings, and writers of tiny LeRobot data sets."""

import json
import os
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

CAMERA, STATE = "observation.images.cam_high", "observation.state"
FPS = 30
_DEFAULT_SAMPLES = Path(__file__).parents[3] / "shared/data/recordings"


def get_sample(name):
    """Return the path of the public recording `name`, or skip the test if it is absent."""
    path = Path(os.environ.get("MODALBRIDGE_RECORDINGS", _DEFAULT_SAMPLES), name)
    if not path.exists():
        pytest.skip(f"{path} is absent. Set MODALBRIDGE_RECORDINGS to the public recordings.")
    return path


def write_video(path, frame_ids, fps=FPS, codec="libx264", **options):
    """Write 16x32 frames that show each of `frame_ids` in binary, with a keyframe every 10."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w", options=options) as container:
        track = container.add_stream(codec, fps, {"g": "10", "threads": "1"}, width=32, height=16)
        for frame_id in frame_ids:
            bits = np.unpackbits(np.uint8([frame_id])).reshape(2, 4, 1) * np.uint8(255)
            image = bits.repeat(8, 0).repeat(8, 1).repeat(3, 2)
            container.mux(track.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        container.mux(track.encode())


def read_frame_ids(images):
    """Return the IDs that `write_video` drew in `images`, [frames, 16, 32, 3]."""
    return np.packbits(images[:, 4::8, 4::8, 0].reshape(-1, 8) > 127).tolist()


def write_lerobot(root, version="v2.1", lengths=(7, 13, 5), **columns):
    """Write a data set whose row i has the frame ID i, the state [i, -i] and the action [i / 2].

    `columns` are added to its table. In v3.0, each file holds two episodes.
    """
    root, starts, ids = Path(root), np.cumsum([0, *lengths]), np.arange(sum(lengths))
    episode_ids = np.repeat(range(len(lengths)), lengths)
    table = pa.table(
        {
            STATE: pa.array([[x, -x] for x in ids], pa.list_(pa.float32(), 2)),
            "action": [[x / 2] for x in ids],
            "timestamp": np.float32((ids - starts[episode_ids]) / FPS),
            "episode_index": episode_ids,
            "task_index": episode_ids % 2,
            "next.done": ids % 4 == 0,
            **columns,
        }
    )
    is_v3 = version == "v3.0"
    name = "chunk-{chunk_index:03d}/file-{file_index:03d}" if is_v3 else "0/e{episode_index:02d}"
    info = {
        "codebase_version": version,
        "fps": FPS,
        "chunks_size": 1000,
        "data_path": f"data/{name}.parquet",
        "video_path": f"videos/{{video_key}}/{name}.mp4",
        "features": {CAMERA: {"dtype": "video", "shape": [3, 16, 32]}},
    }
    (root / "meta/episodes/chunk-000").mkdir(parents=True)
    (root / "meta/info.json").write_text(json.dumps(info))
    episodes, per_file = [], 2 if is_v3 else 1
    for index, length in enumerate(lengths):
        first = starts[index - index % per_file]
        keys = {"chunk_index": 0, "file_index": index // per_file}
        episode = {"episode_index": index, "length": length}
        if index % per_file == 0:
            rows = ids[first : starts[min(index + per_file, len(lengths))]]
            path = root / info["data_path"].format(**keys, **episode)
            path.parent.mkdir(parents=True, exist_ok=True)
            pq.write_table(table.take(rows), path, row_group_size=6)
            write_video(root / info["video_path"].format(video_key=CAMERA, **keys, **episode), rows)
        if is_v3:
            episode |= {f"data/{key}": value for key, value in keys.items()}
            keys["from_timestamp"], keys["to_timestamp"] = (starts[index : index + 2] - first) / FPS
            episode |= {f"videos/{CAMERA}/{key}": value for key, value in keys.items()}
        episodes.append(episode)
    text_key = "__index_level_0__" if is_v3 else "task"
    tasks = [{"task_index": index, text_key: x} for index, x in enumerate(["lift", "push it"])]
    for file, records in [("episodes", episodes), ("tasks", tasks)]:
        if is_v3:
            stem = "episodes/chunk-000/file-000" if file == "episodes" else file
            pq.write_table(pa.Table.from_pylist(records), root / f"meta/{stem}.parquet")
        else:
            (root / f"meta/{file}.jsonl").write_text("\n".join(map(json.dumps, records)))
    return root
