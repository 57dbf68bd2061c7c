"""Conversion of Arrow columns to NumPy rows."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .images import decode_images

ARROW_ERRORS = (pa.ArrowException,)


def to_rows(column: Any) -> NDArray[Any]:
    """Convert a `column` of numbers, text, nested lists or image files to [rows, *shape]."""
    values = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    values = values.storage if isinstance(values, pa.ExtensionArray) else values
    shape = [len(values)]
    while isinstance(values, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        if values.null_count or len(lengths := values.value_lengths().unique()) > 1:
            raise ValueError("its rows differ in length")
        shape.append(lengths[0].as_py())
        values = values.flatten()
    if isinstance(values, pa.StructArray):  # Hugging Face's image feature: {bytes, path}.
        values = values.field("bytes")
    if values.null_count and not pa.types.is_floating(values.type):
        raise ValueError("it has null values")
    if isinstance(values, pa.BinaryArray | pa.LargeBinaryArray):
        return decode_images(values.to_pylist())
    rows = values.to_numpy(zero_copy_only=False)
    return np.asarray(rows.astype(str) if rows.dtype.hasobject else rows).reshape(shape)
