"""A minimal valid reader, and one subclass that breaks each contract rule."""

from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np

import modalbridge as mb

ROWS = np.arange(8)


class SampleConfig(mb.ReaderConfig):
    sample_path = Path(__file__)


class Reader(mb.DatasetReader):
    config: SampleConfig

    def get_changes(self):
        return {}

    def list_recordings(self, sensors):
        stream = replace(mb.Stream.from_array(ROWS, files=[self.path]), **self.get_changes())
        return [mb.Recording("sample", {"a": stream})]


class GreedyConfig(SampleConfig):
    def detect_format(self, path):
        return path.is_dir()


class DetectsAnyDirectory(Reader):
    config: GreedyConfig


class LacksTimestamp(Reader):
    def get_changes(self):
        return {"timestamps": ROWS[1:]}


class ListsNoFiles(Reader):
    def get_changes(self):
        return {"files": []}


class DeclaresWrongDtype(Reader):
    def get_changes(self):
        return {"dtype": np.dtype(np.uint8)}


class IgnoresIndices(Reader):
    def get_changes(self):
        def open_reader(_):
            values = count()
            return lambda rows: np.array([next(values) for _ in rows])

        return {"open": open_reader}


FAULTY_READERS = [
    (DetectsAnyDirectory, "ignores-other-formats", "a directory without data"),
    (LacksTimestamp, "lists-streams", r"`timestamps` has \(7,\)"),
    (ListsNoFiles, "lists-its-files", r"has the files \[\]"),
    (DeclaresWrongDtype, "rows-match-the-stream", "returns int64, not uint8"),
    (IgnoresIndices, "reads-any-block", r"rows \[1, 3\]"),
]
