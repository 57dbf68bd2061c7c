"""Sparse matmuls for resizing, which read uint8 input without a float copy."""

from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

type Matrix = NDArray[np.float32]


@njit(cache=True, nogil=True)
def resize_banded(
    row_filter: Matrix, column_filter: Matrix, planes: NDArray[np.uint8]
) -> NDArray[np.uint8]:
    """Resize `planes` [count, height, width * channels] to [count, channels, rows, columns].

    `row_filter` is [rows, height], and `column_filter` is [columns, width].
    """
    count, _, size = planes.shape
    rows, (columns, width) = len(row_filter), column_filter.shape
    channels = size // width
    row_taps = [np.nonzero(weights)[0] for weights in row_filter]
    column_taps = [np.nonzero(weights)[0] for weights in column_filter]
    # Each pass filters the first axis, so that its inner loop is contiguous.
    filtered, transposed = np.empty((rows, size), np.float32), np.empty((size, rows), np.float32)
    resized = np.empty((columns, channels * rows), np.float32)
    images = np.empty((count, channels * rows, columns), np.uint8)
    for index in range(count):
        _multiply_banded(row_filter, row_taps, planes[index], filtered)
        for x in range(size):
            for row in range(rows):
                transposed[x, row] = filtered[row, x]
        _multiply_banded(column_filter, column_taps, transposed.reshape(width, -1), resized)
        for row in range(channels * rows):
            for x in range(columns):
                images[index, row, x] = np.int32(np.rint(resized[x, row]))
    return images.reshape(count, channels, rows, columns)


@njit(cache=True, nogil=True, fastmath={"contract"})
def _multiply_banded(weights: Matrix, taps: Any, plane: NDArray[Any], product: Matrix) -> None:
    """Write `weights @ plane` to `product`. `taps` lists each row's nonzero columns."""
    width, product[:] = plane.shape[1], 0
    for row, columns in enumerate(taps):
        total, unrolled = product[row], len(columns) - len(columns) % 4
        # Four taps at a time load and store `total` less often, in the same order of sums.
        for i in range(0, unrolled, 4):
            a, b, c, d = columns[i], columns[i + 1], columns[i + 2], columns[i + 3]
            wa, wb, wc, wd = weights[row, a], weights[row, b], weights[row, c], weights[row, d]
            for x in range(width):
                value = total[x] + wa * np.float32(plane[a, x]) + wb * np.float32(plane[b, x])
                total[x] = value + wc * np.float32(plane[c, x]) + wd * np.float32(plane[d, x])
        for i in range(unrolled, len(columns)):
            weight, source = weights[row, columns[i]], plane[columns[i]]
            for x in range(width):
                total[x] += weight * np.float32(source[x])
