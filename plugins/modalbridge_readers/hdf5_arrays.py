"""HDF5 datasets as streams."""

from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

import modalbridge as mb

from .images import decode_images

_JFIF_HEADER = b"\xff\xd8\xff\xe0\x00\x10JFIF"


def list_dataset_keys(group: Any) -> list[str]:
    """Return the paths of the datasets under `group`, relative to it."""
    keys: list[str] = []
    group.visit(keys.append)
    return [key for key in keys if group.get(key, getclass=True) is h5py.Dataset]


def describe_dataset(path: Path, key: str) -> mb.Stream:
    """Return the dataset `key` of the file `path` as a stream, which decodes JPEG rows."""
    with h5py.File(path, "r") as file:
        dataset = file[key]
        shape, dtype = dataset.shape, dataset.dtype
        if is_jpeg := _has_jpeg_rows(dataset):
            sample = decode_images(dataset[:1])
            shape, dtype = (len(dataset), *sample.shape[1:]), sample.dtype
        elif h5py.check_string_dtype(dtype):
            dtype = np.dtype(bytes)
    return mb.Stream(shape, dtype, partial(_open_reader, path, key, dtype, is_jpeg), lossy=is_jpeg)


def _has_jpeg_rows(dataset: Any) -> bool:
    """Return whether the rows of `dataset` are JPEG files, which no flag may declare."""
    if not dataset.size:
        return False
    if dataset.dtype == np.uint8 and dataset.ndim == 2:
        return bool(dataset[0, : len(_JFIF_HEADER)].tobytes() == _JFIF_HEADER)
    return bool(h5py.check_vlen_dtype(dataset.dtype) == np.uint8 and dataset.ndim == 1)


def _open_reader(
    path: Path, key: str, dtype: np.dtype[Any], is_jpeg: bool, _: Path | None
) -> mb.RowReader:
    dataset = h5py.File(path, "r")[key]  # The file closes when the reader is freed.

    def read_rows(rows: NDArray[np.int64]) -> NDArray[Any]:
        is_contiguous = rows[-1] - rows[0] < len(rows)
        values = dataset[slice(rows[0], rows[-1] + 1) if is_contiguous else rows]
        return decode_images(values) if is_jpeg else np.asarray(values, dtype)

    return read_rows
