"""Decoding of image files, and of images that are embedded in a table or a message."""

import io
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError


def decode_images(contents: Iterable[bytes]) -> NDArray[Any]:
    """Decode the JPEG or PNG files `contents` to [count, height, width] or [..., channels]."""
    return np.stack([_decode_image(content) for content in contents])


def decode_camera_image(content: bytes) -> NDArray[Any]:
    """Decode to RGB [height, width, 3], or to one channel [height, width] at its full depth."""
    image = _open_image(content)
    if image.mode not in ("L", "RGB", "F") and not image.mode.startswith("I"):
        return np.asarray(image.convert("L" if image.mode in ("1", "LA") else "RGB"))
    pixels = np.asarray(image)
    return pixels.astype(pixels.dtype.newbyteorder("="), copy=False)


def _decode_image(content: bytes) -> NDArray[Any]:
    image = _open_image(content)
    return np.asarray(image.convert("RGB") if image.mode == "P" else image)


def _open_image(content: bytes) -> Image.Image:
    try:
        # For some other formats, Pillow runs an external program.
        return Image.open(io.BytesIO(content), formats=["JPEG", "PNG", "BMP", "TIFF", "PPM"])
    except UnidentifiedImageError, Image.DecompressionBombError:
        raise ValueError("an image is not a valid JPEG, PNG, BMP, TIFF or PPM") from None
