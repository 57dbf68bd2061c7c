"""Video files as streams of RGB frames, which are decoded only as they are read."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Self

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

import modalbridge as mb

# Seeking restarts at a keyframe, so it is slower than decoding a few unwanted frames.
MAX_SKIPPED_FRAMES = 64
# PyAV converts into an existing frame only if its width is a multiple of this.
_REFORMAT_ALIGNMENT = 16
# The last packet may have no duration.
_DURATION_TOLERANCE_SECONDS = 0.25
_ERRORS = (av.FFmpegError,)


@dataclass(frozen=True)
class Video:
    """The first video track of `path`: its `frame_shape`, and its ascending presentation times.

    `pts` is in units of `time_base` seconds.
    """

    path: Path
    frame_shape: tuple[int, int, int]
    pts: NDArray[np.int64]
    time_base: float

    @classmethod
    def scan(cls, path: Path) -> Self:
        """List the frames of `path` without decoding. Raises `InputError` if it is truncated."""
        with mb.wrap_read_errors(path, errors=_ERRORS):
            status = path.stat()
            return cls(path, *_scan_packets(path, (status.st_size, status.st_ctime_ns)))

    @property
    def times(self) -> NDArray[np.float64]:
        """Each frame's time in seconds."""
        return self.pts.astype(np.float64) * self.time_base

    def to_stream(self, frames: NDArray[np.int64] | None = None, **fields: Any) -> mb.Stream:
        """Return a stream with `fields`, whose rows are the frame indices `frames`, or all."""
        indices = np.arange(len(self.pts)) if frames is None else frames
        shape = (len(indices), *self.frame_shape)
        opener = partial(_FrameReader, self, indices)
        return mb.Stream(shape, np.dtype(np.uint8), opener, [self.path], **fields)


@lru_cache(maxsize=2**14)
def _scan_packets(
    path: Path, version: tuple[int, int]
) -> tuple[tuple[int, int, int], NDArray[np.int64], float]:
    """Return the frame shape, pts and time base of `path`. `version` is only a cache key."""
    with path.open("rb") as file, av.open(file, "r") as container:
        if not container.streams.video:
            raise ValueError("it has no video track")
        track, pts, packet_count = container.streams.video[0], [], 0
        for packet in container.demux(track):
            if packet.is_corrupt and not track.frames:  # A fragmented MP4 declares no count.
                raise ValueError(f"frame {packet_count:,} is incomplete")
            if packet.size and not packet.is_corrupt:
                packet_count += 1
                # An edit list discards frames that only serve to decode later ones.
                pts += [] if packet.is_discard else [packet.pts]
        if not pts or packet_count < track.frames:
            raise ValueError(f"it holds {packet_count:,} frames, but declares {track.frames:,}")
        if not track.frames and container.duration:  # Matroska declares only a duration.
            _check_duration(path, container.duration / av.time_base)
        shape = (track.codec_context.height, track.codec_context.width, 3)
        return shape, np.sort(np.array(pts, np.int64)), float(track.time_base or 0)


def _check_duration(path: Path, declared: float) -> None:
    """Raise `ValueError` if all tracks of `path` end before `declared` seconds."""
    with path.open("rb") as file, av.open(file, "r") as container:
        packets = (x for x in container.demux() if x.pts is not None)
        end = max(float(((x.pts or 0) + (x.duration or 0)) * x.time_base) for x in packets)
    if end < declared - _DURATION_TOLERANCE_SECONDS:
        raise ValueError(f"it ends at {end:g} s, but declares {declared:g} s")


class _FrameReader:
    """Reads the frames `indices[rows]` of `video`, continuing to decode after the last call."""

    def __init__(self, video: Video, indices: NDArray[np.int64], _: Path | None) -> None:
        self._video, self._frame_indices = video, indices
        self._frames: Iterator[av.VideoFrame] = iter(())
        self._position: int | None = None
        # Both are reused, because for small frames their setup takes longer than a conversion.
        self._reformatter = VideoReformatter()
        self._rgb_frame = av.VideoFrame(video.frame_shape[1], video.frame_shape[0], "rgb24")

    def __call__(self, rows: NDArray[np.int64]) -> NDArray[np.uint8]:
        images = np.empty((len(rows), *self._video.frame_shape), np.uint8)
        pixels = self._rgb_frame.to_ndarray()  # A view.
        with mb.wrap_read_errors(self._video.path, errors=_ERRORS):
            for image, index in zip(images, self._frame_indices[rows].tolist(), strict=True):
                frame = self._decode_frame(index)
                if self._rgb_frame.width % _REFORMAT_ALIGNMENT:
                    pixels = self._reformatter.reformat(frame, format="rgb24").to_ndarray()
                else:
                    self._reformatter.reformat_to(frame, self._rgb_frame, threads=1)
                image[:] = pixels
        return images

    def _decode_frame(self, index: int) -> av.VideoFrame:
        pts = int(self._video.pts[index])
        if self._position is None or not 0 < index - self._position <= MAX_SKIPPED_FRAMES:
            self._frames = _iter_frames(self._video.path, pts if index else None)
        self._position = index
        for frame in self._frames:
            if frame.pts == pts and not frame.is_corrupt:
                return frame
            if frame.pts is None or frame.pts >= pts:
                break
        raise ValueError(f"frame {index:,} cannot be decoded")


def _iter_frames(path: Path, start_pts: int | None) -> Iterator[av.VideoFrame]:
    """Yield the frames of `path`, from the start or from a keyframe at or before `start_pts`."""
    with path.open("rb") as file, av.open(file, "r") as container:
        track = container.streams.video[0]
        if start_pts is not None:
            container.seek(start_pts, stream=track)
        yield from container.decode(track)
