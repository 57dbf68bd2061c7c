"""Contract rules for data set readers."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

import modalbridge as mb

from ..config.registry import ConfiguredPlugin
from ..data.logs.discovery import find_recordings
from .assertions import require
from .rules import Case, Contract, Report, Skipped

MAX_RECORDINGS, MAX_ROWS = 2, 32


@dataclass
class ReaderCase(Case):
    """A reader, and the `path` of a data set in its format, if there is one."""

    path: Path | None

    def get_arguments(self) -> tuple[Any, ...]:
        """Return the path that the reader is constructed with."""
        return (self.path or Path(),)

    @cached_property
    def recordings(self) -> list[mb.Recording]:
        """The first recordings under `path`."""
        if self.path is None:
            raise Skipped("needs a data set: pass --data PATH")
        return find_recordings(self.path, (), [self.configured]).recordings[:MAX_RECORDINGS]

    def iter_streams(self) -> Iterator[tuple[str, mb.Stream, NDArray[np.int64]]]:
        """Yield the name, the stream and the first present rows of each stream that has any."""
        for recording in self.recordings:
            for name in recording.streams:
                if (stream := recording.get_stream(name)).shape:
                    present = np.ones(stream.shape[0]) if stream.present is None else stream.present
                    if len(rows := np.flatnonzero(present)[:MAX_ROWS]):
                        yield name, stream, rows


CONTRACT = Contract[ReaderCase]()


def run_contract(configured: ConfiguredPlugin[Any], data: str | Path | None) -> Report:
    """Run the rules on the data set at `data`, or else at the config's `sample_path`."""
    path = Path(data) if data else configured.config.sample_path
    return CONTRACT.run_rules([ReaderCase(str(path or "no data set"), configured, path)])


@CONTRACT.add_rule(
    "ignores-other-formats",
    "detect_format() sees every path under every data.path. Match only this format.",
)
def _check_detection(case: ReaderCase) -> None:
    with TemporaryDirectory() as directory:
        (file := Path(directory, "LICENSE")).write_text("MIT")
        for path, label in [(file, "a LICENSE file"), (file.parent, "a directory without data")]:
            require(not case.configured.config.detect_format(path), f"it detects {label}")


@CONTRACT.add_blocking_rule(
    "lists-streams",
    "With no `sensors`, list every stream, with one timestamp and presence flag per row, if any.",
)
def _check_listing(case: ReaderCase) -> None:
    for recording in case.recordings:
        require(recording.streams, f"{recording.location} has no streams")
        for name in recording.streams:
            stream = recording.get_stream(name)
            for key in ("timestamps", "present"):
                shape = np.shape(values := getattr(stream, key))
                problem = f"{name!r} has the shape {stream.shape}, but its `{key}` has {shape}"
                require(values is None or shape == stream.shape[:1], problem)


@CONTRACT.add_rule(
    "lists-its-files",
    "The cache is keyed by the `files` of recordings and streams. List each file that is read.",
)
def _check_files(case: ReaderCase) -> None:
    for recording in case.recordings:
        for name in recording.streams:
            files = [*recording.files, *recording.get_stream(name).files]
            require(files and all(map(Path.is_file, files)), f"{name!r} has the files {files}")


@CONTRACT.add_blocking_rule(
    "rows-match-the-stream", "Return one row per index, in the stream's shape and dtype."
)
def _check_rows(case: ReaderCase) -> None:
    for name, stream, rows in case.iter_streams():
        values, shape = stream.open(None)(rows), (len(rows), *stream.shape[1:])
        require(values.shape == shape, f"{name!r} returns the shape {values.shape}, not {shape}")
        # The length of a string dtype may vary.
        is_same_text = values.dtype.kind == stream.dtype.kind and stream.dtype.kind in "US"
        problem = f"{name!r} returns {values.dtype}, not {stream.dtype}"
        require(values.dtype == stream.dtype or is_same_text, problem)


@CONTRACT.add_rule(
    "reads-any-block",
    "A call may skip rows, or return to earlier ones. Seek or reopen, and never reuse an array.",
)
def _check_blocks(case: ReaderCase) -> None:
    for name, stream, rows in case.iter_streams():
        expected, read = stream.open(None)(rows).copy(), stream.open(None)
        middle = len(rows) // 2
        blocks = [x for x in np.s_[1:middle:2, middle:, :1] if len(rows[x])]
        for block, values in [(x, read(rows[x])) for x in blocks]:
            is_equal = np.array_equal(values, expected[block], equal_nan=values.dtype.kind == "f")
            require(is_equal, f"rows {rows[block].tolist()} of {name!r} differ from a single read")
