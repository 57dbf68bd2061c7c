"""Minari's Arrow and Parquet storage: one directory per episode, with flattened arrays."""

from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

import modalbridge as mb

from ..arrow_arrays import ARROW_ERRORS, to_rows
from .episodes import build_recording

type Space = dict[str, Any]


def open_episode(
    metadata: Path, index: int, kind: str, space: Space, sensors: Collection[str]
) -> mb.Recording:
    """Return the episode `index` in the format `kind`, shaped by the observation `space`."""
    path = metadata.parent / str(index) / f"part-0.{kind}"
    with mb.wrap_read_errors(path, errors=ARROW_ERRORS):
        schema = pq.read_schema(path) if kind == "parquet" else pa.ipc.open_file(path).schema
        arrays = {
            "/".join(keys): partial(_describe_leaf, path, keys, shape)
            for field in schema
            for keys, shape in _iter_leaves(field, space if field.name == "observations" else {})
        }
    return build_recording(str(path), [metadata, path], arrays, sensors)


def _iter_leaves(field: Any, space: Space) -> Iterator[tuple[list[str], list[int] | None]]:
    """Yield the key path of each array under `field` in element order, and its `space` shape."""
    if not pa.types.is_struct(field.type):
        yield [field.name], space.get("shape")
        return
    subspaces = space.get("subspaces", {})
    if isinstance(subspaces, list):
        subspaces = {str(index): subspace for index, subspace in enumerate(subspaces)}
    children = list(field.type)
    if [child.name for child in children] != list(map(str, range(len(children)))):
        children.sort(key=lambda child: child.name)
    for child in children:
        for keys, shape in _iter_leaves(child, subspaces.get(child.name, {})):
            yield [field.name, *keys], shape


def _load_leaf(path: Path, keys: list[str]) -> Any:
    if path.suffix == ".parquet":
        with pq.ParquetFile(path) as file:
            column = file.read([".".join(keys)], use_threads=False)[keys[0]]
    else:
        column = pa.ipc.open_file(pa.memory_map(str(path))).read_all()[keys[0]]
    for key in keys[1:]:
        column = column.flatten()[column.type.get_field_index(key)]
    # Transition arrays are padded to the length of the observations.
    return column if keys[0] in ("observations", "infos") else column[:-1]


def _describe_leaf(path: Path, keys: list[str], shape: list[int] | None) -> mb.Stream:
    with mb.wrap_read_errors(path, "/".join(keys), ARROW_ERRORS):
        column = _load_leaf(path, keys)
        sample = to_rows(column[:1])
    row_shape = sample.shape[1:] if shape is None else tuple(shape)

    def open_reader(_: Path | None) -> mb.RowReader:
        values = _load_leaf(path, keys)

        def read_rows(rows: NDArray[np.int64]) -> NDArray[Any]:
            block = values[rows[0] : rows[-1] + 1].take(rows - rows[0])
            return to_rows(block).reshape(len(rows), *row_shape)

        return read_rows

    is_jpeg = pa.types.is_binary(column.type)
    return mb.Stream((len(column), *row_shape), sample.dtype, open_reader, lossy=is_jpeg)
