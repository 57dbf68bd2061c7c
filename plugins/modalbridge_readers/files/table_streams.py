"""The columns of CSV files as streams: sensors, actions and episode markers."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import modalbridge as mb

from . import FilesConfig
from .csv_rows import normalize_name
from .csv_table import read_table

ACTIONS = "actions"
# Columns that describe a step, and must not leak into a sensor's vector.
_IGNORED_COLUMNS = {"reward", "rewards", "index", "frame", "step"}
_EMPTY, _NUMBERS, _TEXT = range(3)


class TableFile:
    """The schema and timestamps of the CSV file `path`. Its values are read again on demand."""

    def __init__(self, path: Path, config: FilesConfig) -> None:
        self.path, self._options = path, (config.decimal, config.day_first)
        table = read_table(path, *self._options)
        self.row_count, self.times = table.row_count, table.times
        self.kinds = {
            name: _TEXT if x.dtype.kind == "U" else _EMPTY if np.isnan(x).all() else _NUMBERS
            for name, x in table.columns.items()
        }
        numbers = {name: x for name, x in table.columns.items() if self.kinds[name] != _TEXT}
        self._integer_columns = {
            name for name, x in numbers.items() if np.array_equal(x, np.rint(x), equal_nan=True)
        }
        self._missing = {name: np.isnan(x) for name, x in numbers.items() if np.isnan(x).any()}

    def has_only_integers(self, columns: Sequence[str]) -> bool:
        """Return whether every value in `columns` is a whole number."""
        return self._integer_columns >= set(columns)

    def find_complete_rows(self, columns: Sequence[str]) -> NDArray[np.bool_] | None:
        """Return a mask of the rows that have all of `columns`, or None if all rows do."""
        masks = [self._missing[name] for name in columns if name in self._missing]
        return ~np.logical_or.reduce(masks) if masks else None

    def create_stream(self, columns: Sequence[str], is_scalar: bool, dtype: Any) -> mb.Stream:
        """Return `columns` as rows [len(columns)], or the only one as scalars if `is_scalar`."""
        for name in columns:
            if name not in self.kinds:
                raise mb.InputError(
                    f"{self.path} lacks the column {name!r}, which another episode has. Add it, "
                    "with empty cells if it was not recorded."
                )
            if self.kinds[name] == _TEXT and dtype is not str:
                raise mb.InputError(f"{self.path}: the column {name!r} is text. Write numbers.")

        def open_reader(_scratch_dir: Path | None) -> mb.RowReader:
            values = read_table(self.path, *self._options).columns
            rows: NDArray[Any] = np.stack([values[name] for name in columns], axis=1)
            rows = (np.nan_to_num(rows) if dtype is np.int64 else rows).astype(dtype)
            return (rows[:, 0] if is_scalar else rows).__getitem__

        shape = (self.row_count,) if is_scalar else (self.row_count, len(columns))
        labels = () if is_scalar else columns
        return mb.Stream(shape, np.dtype(dtype), open_reader, [self.path], labels=labels)


class TableSchema:
    """Assigns the columns of the table `name` to streams, alike in all its episodes' `files`.

    Attributes:
        streams: The columns, scalar flag and dtype of each stream, by its name.
        markers: The names of the streams that mark episode boundaries.
    """

    def __init__(
        self, name: str, files: Sequence[TableFile], sensors: Collection[str], splits: bool
    ) -> None:
        """If `splits`, list each group of columns as a sensor, instead of the whole table."""
        kinds: dict[str, set[int]] = {}
        for file in files:
            for column, kind in file.kinds.items():
                kinds.setdefault(column, set()).update({kind} - {_EMPTY})
        self.markers = [x for x in kinds if kinds[x] and mb.is_episode_marker(x)]
        numeric = [x for x in kinds if _NUMBERS in kinds[x] and x not in self.markers]
        texts = [x for x in kinds if kinds[x] == {_TEXT} and x not in self.markers]
        values = [x for x in numeric if x not in _IGNORED_COLUMNS]
        is_action_table = name.casefold() in ("action", ACTIONS)
        actions = [x for x in values if is_action_table or re.fullmatch(r"actions?([_\d].*)?", x)]
        values = [x for x in values if x not in actions]

        self.streams: dict[str, tuple[list[str], bool, Any]] = {
            x: ([x], True, np.float64 if _NUMBERS in kinds[x] else str) for x in self.markers
        }
        self.streams |= {f"{name}.{x}": ([x], True, str) for x in texts}
        if len(actions) == 1 and all(file.has_only_integers(actions) for file in files):
            self.streams[ACTIONS] = actions, True, np.int64
        elif actions:
            self.streams[ACTIONS] = actions, False, np.float64
        prefixes = dict.fromkeys(map(_get_group_name, values)) if splits and not sensors else {}
        listed = [f"{name}.{x}" for x in prefixes] if len(prefixes) > 1 else [name]
        for sensor in [*listed, *sensors]:
            stem, prefix = sensor[: len(name) + 1], normalize_name(sensor[len(name) + 1 :])
            if sensor.casefold() == name.casefold() and values:
                self.streams[sensor] = values, False, np.float64
            elif stem.casefold() == f"{name}.".casefold():
                group = [x for x in numeric if prefix in (x, _get_group_name(x))]
                if group := group or [x for x in numeric if x.startswith(f"{prefix}_")]:
                    self.streams[sensor] = group, False, np.float64


def _get_group_name(column: str) -> str:
    """Remove a component suffix, as in accel_x or joint3."""
    return re.sub(r"(?<=\w)(_[xyzw]|(?<![\d_])_?\d+)$", "", column)
