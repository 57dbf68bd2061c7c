"""Parquet tables, read one row group of one column at a time."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

import modalbridge as mb

from ..arrow_arrays import ARROW_ERRORS, to_rows

type Index = NDArray[np.int64]
type Layout = tuple[tuple[int, ...], np.dtype[Any]]
type GroupCache = dict[str, tuple[tuple[Path, int], Any]]


@dataclass(frozen=True)
class _Header:
    """Column `names`, the `offsets` that bound row groups, and known row `layouts` by column."""

    names: list[str]
    offsets: Index
    layouts: dict[str, Layout]


@lru_cache(maxsize=2**14)
def _read_header(path: Path, version: tuple[int, int]) -> _Header:
    """Read the header of `path`, which a run needs several times. `version` is a cache key."""
    with pq.ParquetFile(pa.OSFile(str(path))) as file:
        sizes = [file.metadata.row_group(x).num_rows for x in range(file.num_row_groups)]
        schema = file.schema_arrow
    layouts = {x.name: layout for x in schema if (layout := _find_fixed_layout(x.type))}
    return _Header(schema.names, np.cumsum([0, *sizes]), layouts)


def _find_fixed_layout(kind: Any) -> Layout | None:
    """Return the row layout of the Arrow type `kind`, or None if it depends on the data."""
    shape = []
    while pa.types.is_fixed_size_list(kind):
        shape.append(kind.list_size)
        kind = kind.value_type
    return (tuple(shape), np.dtype(kind.to_pandas_dtype())) if pa.types.is_floating(kind) else None


class Table:
    """The Parquet file `path`, with its column `names` and `row_count`.

    `cache` holds each column's last row group, in which the next episode may lie too. All tables
    share it, so that memory does not grow with their number.
    """

    def __init__(self, path: Path, cache: GroupCache) -> None:
        self.path, self._cache = path, cache
        with mb.wrap_read_errors(path, errors=ARROW_ERRORS):
            status = path.stat()
            self._header = _read_header(path, (status.st_size, status.st_ctime_ns))
        self.names, self.row_count = self._header.names, int(self._header.offsets[-1])

    def describe_column(self, name: str, rows: Index) -> mb.Stream:
        """Return the `rows` of the column `name`. A variable shape is that of its first row."""
        if name not in (layouts := self._header.layouts):
            sample = self.read_rows(name, np.zeros(1, np.int64))
            layouts[name] = sample.shape[1:], sample.dtype
        shape, dtype = layouts[name]

        def read_rows(indices: Index) -> NDArray[Any]:
            return self.read_rows(name, rows[indices])

        return mb.Stream((len(rows), *shape), dtype, lambda _: read_rows, [self.path])

    def read_rows(self, name: str, rows: Index) -> NDArray[Any]:
        """Return the ascending `rows` of the column `name`."""
        offsets, parts = self._header.offsets, []
        groups = offsets.searchsorted(rows, side="right") - 1
        with mb.wrap_read_errors(self.path, name, ARROW_ERRORS):
            for group in dict.fromkeys(groups.tolist()):
                column = self._read_group(name, group)
                indices = rows[groups == group] - offsets[group]
                is_decoded = isinstance(column, np.ndarray)
                parts.append(column[indices] if is_decoded else to_rows(column.take(indices)))
            return np.concatenate(parts)

    def _read_group(self, name: str, group: int) -> Any:
        """Return a row group of the column `name` as NumPy rows, or as Arrow if it has images."""
        if name not in self._cache or self._cache[name][0] != (self.path, group):
            with pq.ParquetFile(pa.OSFile(str(self.path)), pre_buffer=False) as file:
                column = file.read_row_group(group, [name], use_threads=False)[name]
            is_encoded = pa.types.is_struct(column.type) or pa.types.is_binary(column.type)
            self._cache[name] = (self.path, group), column if is_encoded else to_rows(column)
        return self._cache[name][1]
