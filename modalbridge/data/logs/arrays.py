"""The validated view of a reader's recordings: the arrays that a recipe uses, and their roles."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ...config.specs import find_shape_error
from ...utils.errors import InputError
from .names import ArrayNames
from .reader import Recording, RowReader, Stream, format_location, wrap_read_errors

Index = NDArray[np.int64]

MAX_ROWS = 10**8
MAX_METADATA_BYTES = 2 * 10**9


@dataclass(frozen=True)
class LoggedArray:
    """The `stream` called `name`. `file` locates it in error messages."""

    file: str
    name: str
    stream: Stream

    def __post_init__(self) -> None:
        if not self.shape:
            raise self.make_error("is a scalar. Save one row per observation.")
        if not 0 <= self.shape[0] <= MAX_ROWS:
            raise self.make_error(
                f"has {self.shape[0]:,} rows; the limit is {MAX_ROWS:,}. Split it."
            )
        text_shape = [max(self.dtype.itemsize // self.dtype.alignment, 1)] if self.is_text else []
        if problem := find_shape_error((*self.shape[1:], *text_shape)):
            raise self.make_error(f"is {self}, so a row {problem}. Save one observation per row.")

    def __len__(self) -> int:
        return self.shape[0]

    def __str__(self) -> str:
        return f"{self.dtype.name} {list(self.shape)}"

    @property
    def shape(self) -> tuple[int, ...]:
        """The row count, followed by the shape of one row."""
        return self.stream.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the rows."""
        return self.stream.dtype

    @property
    def is_text(self) -> bool:
        """Whether the dtype is a Unicode or byte string."""
        return self.dtype.kind in "US"

    def make_error(self, problem: str) -> InputError:
        """Return an InputError that prefixes `problem` with the file and array names."""
        return InputError(f"{format_location(self.file, self.name)} {problem}")

    def open_reader(self, scratch_dir: Path | None) -> RowReader:
        """Open the array, and return a function from any row indices to their rows.

        It retains the last rows, which the next frames may share, so that the stream is only read
        forward. A corrupt file raises InputError.
        """
        with wrap_read_errors(self.file, self.name):
            read = self.stream.open(scratch_dir)
        last_indices, last_rows = np.zeros(0, np.int64), np.zeros((0, *self.shape[1:]), self.dtype)

        def read_new_rows(indices: Index) -> NDArray[Any]:
            with wrap_read_errors(self.file, self.name):
                rows = read(indices)
            if rows.shape != (expected := (len(indices), *self.shape[1:])):
                raise self.make_error(f"has rows of shape {rows.shape}, not {expected}.")
            return rows

        def read_rows(requested: Index) -> NDArray[Any]:
            nonlocal last_indices, last_rows
            if len(requested) and (np.diff(np.append(last_indices[-1:], requested)) > 0).all():
                last_indices, last_rows = requested, read_new_rows(requested)
                return last_rows
            indices, inverse = np.unique(requested, return_inverse=True)
            is_retained = np.isin(indices, last_indices)
            rows = last_rows[np.searchsorted(last_indices, indices[is_retained])]
            if not is_retained.all():
                order = np.argsort(np.argsort(~is_retained, kind="stable"))
                rows = np.concatenate([rows, read_new_rows(indices[~is_retained])])[order]
            last_indices, last_rows = indices, rows
            return np.asarray(rows[inverse])

        return read_rows

    def check_size(self) -> None:
        """Raise InputError if the array is too large to load into memory at once."""
        if (size := math.prod(self.shape) * self.dtype.itemsize) > MAX_METADATA_BYTES:
            raise self.make_error(
                f"is {size / 1e9:,.1f} GB; the limit for timestamps, flags or actions is "
                f"{MAX_METADATA_BYTES / 1e9:g} GB. Split it into several files."
            )

    def read_all(self, scratch_dir: Path | None) -> NDArray[Any]:
        """Load every row. Intended for timestamps, flags and actions, whose rows are small."""
        return self.open_reader(scratch_dir)(np.arange(len(self)))


@dataclass(frozen=True)
class LoggedRecording:
    """One log file or episode. `names` lists all its arrays; `arrays` has the requested ones.

    `roles` has the names of the metadata arrays among those, by role. `files` hold them all.
    """

    file: str
    names: list[str]
    arrays: Mapping[str, LoggedArray]
    roles: Mapping[str, list[str]]
    files: list[Path]

    @classmethod
    def select_arrays(cls, recording: Recording, names: ArrayNames) -> Self:
        """Read the headers of the streams of `recording` that `names` selects."""
        allowed = recording.streams if recording.metadata is None else recording.metadata
        selected = names.select_names(
            [x for x in recording.streams if x in names.sensors or x in allowed]
        )
        clock = [x for x in recording.streams if x == names.clock and x not in selected]
        arrays: dict[str, LoggedArray] = {}
        files = list(recording.files)
        for name in [*selected, *clock]:
            stream = recording.get_stream(name)
            # Scalar metadata, such as one `episode_id`, describes a whole file.
            is_used = name in names.sensors or (bool(stream.shape) and name not in clock)
            streams = {name: stream} if is_used else {}
            for suffix, values in [("time", stream.timestamps), ("present", stream.present)]:
                if values is not None:
                    streams[f"{name}_{suffix}"] = Stream.from_array(values)
            file = str(stream.files[0]) if len(stream.files) == 1 else recording.location
            arrays |= {key: LoggedArray(file, key, x) for key, x in streams.items()}
            files += stream.files if streams else []
        roles = names.group_by_role(arrays)
        return cls(recording.location, sorted(recording.streams), arrays, roles, files)
