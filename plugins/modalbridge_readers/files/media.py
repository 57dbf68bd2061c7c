"""Streams of video files, image sequences and WAV files."""

import struct
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import modalbridge as mb

from ..images import decode_camera_image
from .timestamps import NANOSECONDS, Times, parse_image_times, split_image_name

# Samples per row of audio. A short chunk keeps the latest one close to each frame's time.
CHUNK_SAMPLES = 256
_MAX_ROUNDING = np.timedelta64(1, "ms")

type TimedStream = tuple[mb.Stream, Times | None]


def open_video(path: Path) -> TimedStream:
    """Return the frames of the video `path`, timed from its first frame."""
    mb.require_extra("files", "av")
    from ..video import Video  # noqa: PLC0415 (needs the extra)

    video = Video.scan(path)
    return video.to_stream(), _to_elapsed_times(video.times - video.times[0])


def open_images(files: Sequence[Path], rate: float | None) -> TimedStream:
    """Return the naturally sorted image `files`, timed by their names or else at `rate` hertz."""
    with mb.wrap_read_errors(files[0].parent):
        times = parse_image_times([file.stem for file in files])
    if times is not None:
        order = np.argsort(times.values, kind="stable")
        files, times = [files[index] for index in order], Times(times.values[order], times.clock)
    elif rate:
        # The numbers in the names, rather than the positions, so that a lost image is a gap.
        numbers = np.array([int(split_image_name(file.stem)[1] or 0) for file in files])
        step = np.gcd.reduce(np.diff(numbers)) or 1
        times = _to_elapsed_times((numbers - numbers[0]) / step / rate)
    first = _read_image(files[0])
    shape, dtype = first.shape, first.dtype

    def read_image(file: Path) -> NDArray[Any]:
        if ((image := _read_image(file)).shape, image.dtype) != (shape, dtype):
            raise mb.InputError(
                f"{file} is {image.dtype} {list(image.shape)}, but {files[0].name} is {dtype} "
                f"{list(shape)}. Save all images of a sensor in one size and color mode."
            )
        return image

    def read_rows(indices: NDArray[np.int64]) -> NDArray[Any]:
        return np.stack([read_image(files[index]) for index in indices])

    return mb.Stream((len(files), *shape), dtype, lambda _: read_rows, files), times


def open_audio(path: Path) -> TimedStream:
    """Return the WAV file `path` as rows [channels, CHUNK_SAMPLES], each timed at its end."""
    rate, chunks = _read_audio_chunks(path)
    stream = mb.Stream(
        chunks.shape,
        chunks.dtype,
        lambda _: _read_audio_chunks(path)[1].__getitem__,
        [path],
        spec_fields={"sample_rate": rate},
    )
    return stream, _to_elapsed_times(np.arange(1, len(chunks) + 1) * CHUNK_SAMPLES / rate)


def snap_frame_times(stream: mb.Stream, table_times: Sequence[NDArray[Any] | None]) -> mb.Stream:
    """Give each frame of `stream` the time of a table row that differs from it only by rounding.

    Otherwise a row at 0.033 s would precede the frame at 1 / 30 s, and get the previous frame.
    """
    # Integers have a unit that only the recipe knows.
    references = [x for x in table_times if x is not None and x.dtype.kind in "fm"]
    times = stream.timestamps
    if times is None or times.dtype.kind != "m" or len(times) < 2 or not references:
        return stream
    parts = [x if x.dtype.kind == "m" else _to_elapsed_times(x).values for x in references]
    rows = np.unique(np.concatenate(parts))
    nearest = rows[np.searchsorted(rows[:-1] + np.diff(rows) // 2, times)]
    is_rounded = abs(nearest - times) < min(_MAX_ROUNDING, np.median(np.diff(times)) // 2)
    return replace(stream, timestamps=np.where(is_rounded, nearest, times))


def _read_image(path: Path) -> NDArray[Any]:
    with mb.wrap_read_errors(path):
        return decode_camera_image(path.read_bytes())


def _read_audio_chunks(path: Path) -> tuple[int, NDArray[Any]]:
    from scipy.io import wavfile  # noqa: PLC0415 (slow to import)

    errors = wavfile.WavFileWarning, struct.error, ZeroDivisionError, UnboundLocalError
    with mb.wrap_read_errors(path, errors=errors), warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("error", "Reached EOF prematurely")
        try:
            rate, samples = wavfile.read(path, mmap=True)
        except ValueError:  # 24-bit samples cannot be memory-mapped.
            rate, samples = wavfile.read(path)
        if not rate or not (count := len(samples) // CHUNK_SAMPLES):
            raise ValueError(f"it has {len(samples)} samples at {rate} Hz")
    chunks = np.asarray(samples[: count * CHUNK_SAMPLES]).reshape(count, CHUNK_SAMPLES, -1)
    return rate, chunks.swapaxes(1, 2)


def _to_elapsed_times(seconds: NDArray[np.float64]) -> Times:
    values = np.rint(seconds * NANOSECONDS["s"]).astype(np.int64)
    return Times(values.view("timedelta64[ns]"), "elapsed time")
