"""The `meta` directory of a LeRobot data set, in one form for all format versions."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

import modalbridge as mb

from ..arrow_arrays import ARROW_ERRORS

VERSIONS = ("v2.0", "v2.1", "v3.0")


@dataclass(frozen=True)
class Clip:
    """The part of the video `path` from `start` up to `end`, in seconds."""

    path: Path
    start: float = 0
    end: float = math.inf


@dataclass(frozen=True)
class Episode:
    """One episode: the `index_file` that lists it, its `table`, and its `clips` by feature."""

    index: int
    row_count: int
    index_file: Path
    table: Path
    clips: dict[str, Clip]


class Metadata:
    """The metadata of the data set at `root`.

    Attributes:
        shares_files: Whether a table or video holds several episodes, as in v3.0.
        frame_shapes: The declared (height, width, 3) of each video feature.
        episodes: The episodes, in index order. The totals in `info.json` are often wrong.
        tasks: The text of each task, by index.
    """

    def __init__(self, root: Path) -> None:
        self._root, self.info_file = root, root / "meta/info.json"
        with mb.wrap_read_errors(self.info_file):
            info = self._info = json.loads(self.info_file.read_bytes())
            if (version := info.get("codebase_version")) not in VERSIONS:
                raise mb.InputError(
                    f"{self.info_file} has codebase_version={version!r}. Convert the data set to "
                    f"one of {', '.join(VERSIONS)}."
                )
            self.shares_files = version == "v3.0"
            self.frame_shapes = {
                name: _get_frame_shape(feature["shape"])
                for name, feature in info["features"].items()
                if feature["dtype"] == "video"
            }
        self.episodes = sorted(self._iter_episodes(), key=lambda episode: episode.index)
        if not self.episodes:
            raise mb.InputError(f"{root / 'meta'} lists no episodes. Download all its files.")
        self.task_file = root / f"meta/tasks.{'parquet' if self.shares_files else 'jsonl'}"
        with mb.wrap_read_errors(self.task_file, errors=ARROW_ERRORS):
            self.tasks: dict[int, str] = {
                x["task_index"]: x["task"] if "task" in x else x["__index_level_0__"]
                for x in (_read_records(self.task_file) if self.task_file.exists() else [])
            }

    def _iter_episodes(self) -> Iterator[Episode]:
        files = self._root.glob("meta/episodes/*/[!.]*.parquet")
        for file in files if self.shares_files else [self._root / "meta/episodes.jsonl"]:
            with mb.wrap_read_errors(file, errors=ARROW_ERRORS):
                for record in _read_records(file):
                    table = self._format_path("data_path", record, "data")
                    clips = {name: self._find_clip(record, name) for name in self.frame_shapes}
                    yield Episode(record["episode_index"], record["length"], file, table, clips)

    def _find_clip(self, record: dict[str, Any], name: str) -> Clip:
        prefix = f"videos/{name}"
        path = self._format_path("video_path", record, prefix, video_key=name)
        if not self.shares_files:
            return Clip(path)
        return Clip(path, record[f"{prefix}/from_timestamp"], record[f"{prefix}/to_timestamp"])

    def _format_path(self, template: str, record: dict[str, Any], prefix: str, **keys: Any) -> Path:
        index = keys["episode_index"] = record["episode_index"]
        if self.shares_files:
            keys |= {key: record[f"{prefix}/{key}"] for key in ("chunk_index", "file_index")}
        with mb.wrap_read_errors(self.info_file):
            keys["episode_chunk"] = index // (self._info.get("chunks_size") or 1000)
            return self._root / str(self._info[template].format(**keys))


def _read_records(file: Path) -> list[dict[str, Any]]:
    if file.suffix == ".jsonl":
        return [json.loads(line) for line in file.read_bytes().splitlines() if line.strip()]
    with pq.ParquetFile(file) as table:
        names = [name for name in table.schema_arrow.names if not name.startswith("stats/")]
        return list(table.read(names).to_pylist())


def _get_frame_shape(shape: list[int]) -> tuple[int, int, int]:
    """Return the decoded shape of a video, whose declared `shape` may have channels first."""
    height, width = shape[1:] if shape[0] <= 4 < shape[-1] else shape[:2]
    return height, width, 3
