"""The interface of data set readers: recordings of named streams, whose rows are read lazily."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ...config.models import ReaderConfig
from ...utils.errors import InputError
from ...utils.formats import CORRUPT_FILE_ERRORS

type RowReader = Callable[[NDArray[np.int64]], NDArray[Any]]
"""Returns the rows at distinct, ascending indices, of which there is at least one."""

_READ_ERRORS = (*CORRUPT_FILE_ERRORS, EOFError, RuntimeError, OverflowError, SyntaxError)
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


@dataclass(frozen=True)
class Stream:
    """One sensor's observations in a recording, or its actions or flags. No row is loaded yet.

    Attributes:
        shape: The row count, followed by the shape of one row.
        dtype: A numeric or string dtype.
        open: Takes a directory for temporary files, or None, and returns a `RowReader`. Each call
            of that asks for later rows, unless the rows are out of time order.
        files: The files that hold the rows, if they are not among the recording's `files`.
        timestamps: Each row's own time: `datetime64`, `timedelta64` or numbers in `data.time_unit`.
        present: False for each row that is masked. Such a row is never read.
        spec_fields: `SensorSpec` fields that the format declares, such as `sample_rate`.
        lossy: Whether to warn that the rows are stored as lossy JPEG.
        labels: The name of each element of a row, if any. They must match in all recordings.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    open: Callable[[Path | None], RowReader]
    files: Sequence[Path] = ()
    timestamps: NDArray[Any] | None = None
    present: NDArray[np.bool_] | None = None
    spec_fields: Mapping[str, Any] = field(default_factory=dict)
    lossy: bool = False
    labels: Sequence[str] = ()

    @classmethod
    def from_array(cls, rows: NDArray[Any], **fields: Any) -> Self:
        """Return a stream of the loaded `rows`, with the other attributes in `fields`."""
        return cls(rows.shape, rows.dtype, lambda _: rows.__getitem__, **fields)


@dataclass(frozen=True)
class Recording:
    """One episode, or several if its streams mark their boundaries.

    Attributes:
        location: Names it in error messages, such as "demos.hdf5 (demo_3)".
        streams: Each stream by name, or a function that returns it, called only if it is used.
        files: The files that it depends on, whichever streams are used. They key the cache.
        metadata: The streams that are timestamps, flags or actions if they have a standard name,
            such as `time`, `done` or `actions`. If None, any stream may be.
    """

    location: str
    streams: Mapping[str, Stream | Callable[[], Stream]]
    files: Sequence[Path] = ()
    metadata: Collection[str] | None = None

    def get_stream(self, name: str) -> Stream:
        """Return the stream `name`, or raise `InputError` if its header cannot be read."""
        with wrap_read_errors(self.location, name):
            stream = self.streams[name]
            return stream if isinstance(stream, Stream) else stream()


class DatasetReader(ABC):
    """Base class of a data set reader, for the file or directory `path`.

    Attributes:
        skipped: The files of its format that `list_recordings` did not use, relative to `path`.
    """

    def __init__(self, config: ReaderConfig, path: Path) -> None:
        self.config, self.path = config, path
        self.skipped: list[str] = []

    @abstractmethod
    def list_recordings(self, sensors: Collection[str]) -> Sequence[Recording]:
        """Return the recordings in order, without decoding any image or sound.

        Other streams than the `sensors` that will be read may be listed too. If `sensors` is
        empty, all must be.
        """


def list_entries(directory: Path) -> list[Path]:
    """Return the entries of `directory` in natural order (run2, run10), except hidden ones."""

    def get_sort_key(path: Path) -> tuple[str, str]:
        return re.sub(r"\d+", lambda number: number[0].zfill(32), path.name), path.name

    # macOS creates a hidden ._NAME next to each file.
    return sorted((x for x in directory.iterdir() if x.name[0] != "."), key=get_sort_key)


def format_location(file: str | Path, name: str | None = None) -> str:
    """Format `file`, and the array `name` if given, as the subject of an error message."""
    return str(file) if name is None else f"{file}: the array {name!r}"


@contextmanager
def wrap_read_errors(
    file: str | Path, name: str | None = None, errors: tuple[type[Exception], ...] = ()
) -> Iterator[None]:
    """Convert built-in read errors and `errors` to an `InputError` that names `file` and `name`."""
    caught: tuple[type[Exception], ...] = (*_READ_ERRORS, *errors)
    try:
        yield
    except InputError:
        raise
    except caught as error:
        if _is_lfs_pointer(Path(file)):
            raise InputError(
                f"{file} is a Git LFS pointer, not the data. Download it with `git lfs pull`."
            ) from None
        raise InputError(
            f"{format_location(file, name)} cannot be read ({error}). If the file is truncated "
            "or corrupt, copy or save it again."
        ) from None


def _is_lfs_pointer(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(_LFS_POINTER)) == _LFS_POINTER
    except OSError:
        return False
