"""The streams of LeRobot episodes: table columns, video clips and the task text."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import modalbridge as mb

from ..video import Video
from .metadata import Clip, Episode, Metadata
from .tables import GroupCache, Index, Table

# The metadata defines the episodes, so columns such as `next.done` are not boundaries.
_METADATA = ("timestamp", "action", "actions")
_BOOKKEEPING = ("episode_index", "frame_index", "index", "task_index")
# Clip boundaries are sums of rounded durations, so they may miss a frame's time slightly.
_CLIP_TOLERANCE_SECONDS = 2e-3


class Dataset:
    """The LeRobot data set at `root`, with its `metadata`."""

    def __init__(self, root: Path) -> None:
        self._root, self.metadata = root, Metadata(root)
        groups: GroupCache = {}
        self._open_table = cache(partial(Table, cache=groups))
        self._episode_column: tuple[Table, Index] | None = None
        self._frame_shapes: dict[str, tuple[int, ...]] = {}

    def list_unreferenced_tables(self) -> list[str]:
        """Return the relative paths of the tables that belong to no listed episode."""
        tables = {*self._root.glob("data/*/[!.]*.parquet")}
        tables -= {episode.table for episode in self.metadata.episodes}
        return sorted(table.relative_to(self._root).as_posix() for table in tables)

    def open_episode(self, episode: Episode) -> mb.Recording:
        """List the streams of `episode`, and check the length of its table."""
        table = self._open_table(episode.table)
        rows = self._find_rows(table, episode)
        if len(rows) < episode.row_count:
            raise mb.InputError(
                f"{table.path} has {len(rows):,} rows of episode {episode.index}, but "
                f"{episode.index_file} declares {episode.row_count:,}. Download it again."
            )
        streams: dict[str, Callable[[], mb.Stream]] = {
            name: partial(table.describe_column, name, rows)
            for name in table.names
            if name not in _BOOKKEEPING
        }
        for name, clip in episode.clips.items():
            streams[name] = partial(self._describe_clip, name, clip, table, rows)
        if "task_index" in table.names and self.metadata.tasks:
            streams.setdefault("task", partial(self._describe_task, table, rows))
        files = [self.metadata.info_file, episode.index_file, table.path]
        return mb.Recording(f"{self._root} (episode {episode.index})", streams, files, _METADATA)

    def _find_rows(self, table: Table, episode: Episode) -> Index:
        if not (self.metadata.shares_files and table.row_count):
            return np.arange(table.row_count)
        if self._episode_column is None or self._episode_column[0] is not table:
            indices = table.read_rows("episode_index", np.arange(table.row_count))
            self._episode_column = table, indices.ravel()
        return np.flatnonzero(self._episode_column[1] == episode.index)

    def _describe_task(self, table: Table, rows: Index) -> mb.Stream:
        tasks, file = self.metadata.tasks, self.metadata.task_file
        indices, inverse = np.unique(table.read_rows("task_index", rows), return_inverse=True)
        if unknown := [index for index in indices.tolist() if index not in tasks]:
            raise mb.InputError(f"{file} lacks task_index {unknown[0]}. Download it again.")
        texts, codes = np.array([tasks[index] for index in indices.tolist()]), inverse.ravel()
        return mb.Stream((len(rows),), texts.dtype, lambda _: lambda x: texts[codes[x]], [file])

    def _describe_clip(self, name: str, clip: Clip, table: Table, rows: Index) -> mb.Stream:
        if not clip.path.exists():
            blank = np.broadcast_to(np.uint8(0), (len(rows), *self._find_frame_shape(name)))
            return mb.Stream.from_array(blank, present=np.zeros(len(rows), bool))
        video = Video.scan(clip.path)
        bounds = np.array([clip.start, clip.end]) - _CLIP_TOLERANCE_SECONDS
        frames = np.arange(*np.searchsorted(video.times, bounds))
        if len(frames) < len(rows):
            raise mb.InputError(
                f"{clip.path} has {len(frames):,} frames from {clip.start:g} s, but the episode "
                f"has {len(rows):,} rows in {table.path}. Download or encode it again."
            )
        # With equal counts, each row has its own frame, even if its timestamps have an offset.
        if len(frames) > len(rows):
            times = clip.start + table.read_rows("timestamp", rows).ravel().astype(np.float64)
            frames = frames[_find_nearest_frames(video.times[frames], times, clip.path)]
        return video.to_stream(frames)

    def _find_frame_shape(self, name: str) -> tuple[int, ...]:
        """Return the frame shape of any video of the feature `name`, or else the declared one."""
        if name not in self._frame_shapes:
            paths = (episode.clips[name].path for episode in self.metadata.episodes)
            shapes = (Video.scan(path).frame_shape for path in paths if path.exists())
            self._frame_shapes[name] = next(shapes, self.metadata.frame_shapes[name])
        return self._frame_shapes[name]


def _find_nearest_frames(
    frame_times: NDArray[np.float64], times: NDArray[np.float64], path: Path
) -> Index:
    """Return the index in `frame_times` nearest to each of `times`, within the video `path`."""
    period = np.diff(frame_times).max()
    if not (frame_times[0] - period <= times.min() and times.max() <= frame_times[-1] + period):
        raise mb.InputError(
            f"{path} has frames from {frame_times[0]:g} to {frame_times[-1]:g} s, but its rows "
            f"need {times.min():g} to {times.max():g} s. Correct the timestamp column."
        )
    return np.searchsorted((frame_times[:-1] + frame_times[1:]) / 2, times)
