"""Tile a sequence of images into one PNG."""

import io
import math

import PIL.Image
from torch import Tensor

COLUMNS = 10
MIN_SIDE = 80
GAP, GAP_GRAY = 2, 128


def encode_image_grid(images: Tensor) -> bytes:
    """Encode uint8 `images`, [count, height, width] or RGB, as a row-major PNG grid.

    Images smaller than MIN_SIDE are upscaled with nearest-neighbor interpolation.
    """
    count, height, width = images.shape[:3]
    zoom = math.ceil(MIN_SIDE / max(height, width))
    size = width * zoom, height * zoom
    stride_x, stride_y = size[0] + GAP, size[1] + GAP
    grid_size = min(count, COLUMNS) * stride_x - GAP, math.ceil(count / COLUMNS) * stride_y - GAP
    grid = PIL.Image.new("RGB", grid_size, (GAP_GRAY,) * 3)
    for index, frame in enumerate(images.numpy()):
        row, column = divmod(index, COLUMNS)
        tile = PIL.Image.fromarray(frame).resize(size, PIL.Image.Resampling.NEAREST)
        grid.paste(tile, (column * stride_x, row * stride_y))
    file = io.BytesIO()
    grid.save(file, "PNG")
    return file.getvalue()
