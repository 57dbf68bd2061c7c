"""Conversion of Image and CompressedImage messages to RGB or single-channel arrays."""

import re
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..images import decode_camera_image
from .message_types import ConversionError

# The RGB channels of each color order. Alpha is dropped.
_COLOR_CHANNELS = {"rgb": [0, 1, 2], "bgr": [2, 1, 0]}
# The offsets of Y, U and V in the four bytes of two pixels.
_YUV_OFFSETS = {"yuv422": (1, 0, 2), "uyvy": (1, 0, 2), "yuv422_yuy2": (0, 1, 3), "yuyv": (0, 1, 3)}
# ITU-R BT.601 with limited range, as in OpenCV. The rows are Y, U and V.
_YUV_TO_RGB = np.array([[1.164, 1.164, 1.164], [0, -0.391, 2.018], [1.596, -0.813, 0]], np.float32)
# compressedDepth's prefix: a format code, and the two parameters of its inverse depth.
_DEPTH_PREFIX = struct.Struct("<iff")


def convert_image(message: Any) -> NDArray[Any]:
    """Return the pixels of an Image in native byte order. Depth keeps its dtype and unit."""
    encoding = message.encoding.casefold()
    if encoding in _YUV_OFFSETS:
        return _convert_yuv(_read_pixels(message, "u1", 2), *_YUV_OFFSETS[encoding])
    if match := re.fullmatch(r"(rgb|bgr)(a?)(8|16)", encoding):
        pixels = _read_pixels(message, f"u{int(match[3]) // 8}", 4 if match[2] else 3)
        return pixels[..., _COLOR_CHANNELS[match[1]]]
    if match := re.fullmatch(r"(?:mono|bayer_[rgb]{4})(8|16)", encoding):
        return _read_pixels(message, f"u{int(match[1]) // 8}", 1)[..., 0]
    if match := re.fullmatch(r"(8[us]|16[us]|32[sf]|64f)c([1-4]?)", encoding):
        kind, bit_count = match[1][-1].replace("s", "i"), int(match[1][:-1])
        pixels = _read_pixels(message, f"{kind}{bit_count // 8}", int(match[2] or 1))
        return pixels[..., 0] if pixels.shape[2] == 1 else pixels
    raise ConversionError(
        f"has the unsupported image encoding {message.encoding!r}. Record it as rgb8 or mono8."
    )


def convert_compressed_image(message: Any) -> NDArray[Any]:
    """Return the pixels of a CompressedImage: JPEG, PNG or compressedDepth."""
    data, description = message.data.tobytes(), message.format.casefold()
    if re.search(r"\b(rvl|h26[45])\b", description):
        raise ConversionError(f"has the unsupported format {message.format!r}. Use JPEG or PNG.")
    if "compresseddepth" not in description:
        return decode_camera_image(data)
    pixels = decode_camera_image(data[_DEPTH_PREFIX.size :])
    if not description.startswith("32f"):
        return pixels
    _, scale, offset = _DEPTH_PREFIX.unpack_from(data)
    return np.asarray(scale / (np.where(pixels > 0, pixels, np.nan) - offset), np.float32)


def _read_pixels(message: Any, dtype_code: str, channel_count: int) -> NDArray[Any]:
    """Return [height, width, channel_count], without the padding at the end of each row."""
    dtype = np.dtype(dtype_code).newbyteorder(">" if message.is_bigendian else "<")
    height, width, step = message.height, message.width, message.step
    row_bytes = width * channel_count * dtype.itemsize
    if step < row_bytes or len(message.data) != height * step:
        raise ConversionError(
            f"has {len(message.data):,} bytes with step={step}, which is not a {width} x {height} "
            f"image in {message.encoding}. Fix its publisher."
        )
    rows = np.ascontiguousarray(message.data.reshape(height, step)[:, :row_bytes])
    return rows.view(dtype).reshape(height, width, channel_count).astype(dtype_code, copy=False)


def _convert_yuv(pixels: NDArray[Any], y: int, u: int, v: int) -> NDArray[np.uint8]:
    pairs = pixels.reshape(len(pixels), -1, 4).astype(np.float32)
    chroma = pairs[..., [u, v]].repeat(2, axis=1) - 128
    yuv = np.dstack([pixels[..., y].astype(np.float32) - 16, chroma])
    return np.asarray(np.rint(yuv @ _YUV_TO_RGB).clip(0, 255), np.uint8)
