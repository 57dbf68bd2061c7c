"""Drawing primitives over a Pillow image. Coordinates and sizes are in pixels."""

import math
import textwrap
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from .colors import BACKGROUND, TRACK, WHITE, Color, build_tint_palette

_OVERSAMPLING = 3
_MID_GRAYS, _TARGET_SPREAD, _MAX_GAIN = range(32, 224), 80, 8


class Box(NamedTuple):
    """An axis-aligned rectangle whose top left corner is (`x`, `y`)."""

    x: int
    y: int
    width: int
    height: int

    @property
    def right(self) -> int:
        """The x coordinate of the right edge, exclusive."""
        return self.x + self.width

    @property
    def bottom(self) -> int:
        """The y coordinate of the bottom edge, exclusive."""
        return self.y + self.height

    @property
    def center(self) -> tuple[int, int]:
        """The (x, y) coordinates of the center, rounded down."""
        return self.x + self.width // 2, self.y + self.height // 2

    def trim_margin(self, margin: int, top: int | None = None) -> Box:
        """Return the box without `margin` pixels on each side. `top` overrides the top margin."""
        top = margin if top is None else top
        height = self.height - top - margin
        return Box(self.x + margin, self.y + top, self.width - 2 * margin, height)

    def split_grid(self, columns: int, rows: int, gap: int = 0) -> list[Box]:
        """Return `rows` x `columns` equal cells, `gap` pixels apart, in row-major order."""
        x_stride, y_stride = (self.width + gap) // columns, (self.height + gap) // rows
        return [
            Box(self.x + column * x_stride, self.y + row * y_stride, x_stride - gap, y_stride - gap)
            for row in range(rows)
            for column in range(columns)
        ]


class Canvas:
    """An RGB `image` of `width` x `height` pixels, with drawing methods."""

    def __init__(self, width: int, height: int) -> None:
        self.image = Image.new("RGB", (width, height), BACKGROUND)
        self._draw = ImageDraw.Draw(self.image)

    def fill_box(self, box: Box, color: Color, radius: int = 0) -> None:
        """Fill `box` with `color`, rounding its corners by `radius`."""
        if box.width > 0 and box.height > 0:
            corners = box.x, box.y, box.right - 1, box.bottom - 1
            self._draw.rounded_rectangle(corners, radius, color)

    def draw_text(
        self, text: str, x: int, y: int, size: int, color: Color, align: float = 0, limit: int = 0
    ) -> int:
        """Draw one line of `text`, vertically centered on `y`, and return its right edge.

        Args:
            size: Font size.
            align: Fraction of the text's width that lies left of `x`.
            limit: Maximum width, or 0 for none. Wider text is shrunk, then cropped.
        """
        mask = _render_text_mask(text, size)
        while limit and mask.width > limit and size > 8:
            mask = _render_text_mask(text, size := size - 1)
        mask = mask.crop((0, 0, min(mask.width, limit or mask.width), mask.height))
        left = x - round(align * mask.width)
        self.image.paste(color, (left, y - mask.height // 2), mask)
        return left + mask.width

    def draw_paragraph(self, text: str, box: Box, size: int, color: Color) -> None:
        """Draw `text` at font `size`, wrapped and centered in `box`, and truncated if too long."""
        line_height, line_length = size * 4 // 3, max(2 * box.width // size - 1, 4)
        max_lines, (x, y) = max(box.height // line_height, 1), box.center
        lines = textwrap.wrap(text, line_length, max_lines=max_lines, placeholder="...")
        for index, line in enumerate(lines):
            offset = (2 * index + 1 - len(lines)) * line_height // 2
            self.draw_text(line, x, y + offset, size, color, 0.5, box.width)

    def draw_key(self, name: str, x: int, y: int, color: Color = WHITE) -> int:
        """Draw a keycap labeled `name`, starting at `x`, and return its right edge."""
        keycap = Box(x, y - 9, max(_render_text_mask(name, 12).width + 10, 18), 18)
        self.fill_box(keycap, TRACK, 4)
        self.draw_text(name, *keycap.center, 12, color, 0.5)
        return keycap.right

    def draw_image(
        self, pixels: NDArray[np.uint8], box: Box, tint: Color = WHITE, smooth: bool = False
    ) -> None:
        """Draw `pixels` [height, width] or [height, width, 3], scaled to fit `box`.

        A grayscale image is colored with `tint`. `smooth` selects bicubic resampling.
        """
        height, width = pixels.shape[:2]
        scale = min(box.width / width, box.height / height)
        size = max(round(width * scale), 1), max(round(height * scale), 1)
        sharp = Image.Resampling.NEAREST if scale >= 1 else Image.Resampling.BOX
        image = Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC if smooth else sharp)
        if pixels.ndim == 2:
            image.putpalette(build_tint_palette(tint))
        x, y = box.center
        self.image.paste(image, (x - size[0] // 2, y - size[1] // 2))

    def draw_bars(self, values: Tensor, box: Box, color: Color) -> None:
        """Draw `values` [rows, bars] in [0, 1] as bar charts, max-pooled to fit `box`."""
        shape = min(len(values), max(box.height // 8, 1)), min(values.shape[1], box.width // 2)
        pooled = F.adaptive_max_pool2d(values[None].nan_to_num().clamp(0, 1), shape)[0].tolist()
        stride = min(box.width // shape[1], 32)
        left, width = box.center[0] - stride * shape[1] // 2, stride - stride // 4
        for row, cell in zip(pooled, box.split_grid(1, len(pooled), gap=3), strict=True):
            for index, value in enumerate(row):
                x, top = left + index * stride, cell.bottom - math.ceil(value * (cell.height - 1))
                self._draw.rectangle((x, top - 1, x + width - 1, cell.bottom - 1), color)


def enhance_contrast(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Stretch low-contrast grayscale `pixels` [height, width] around their median.

    Color images, and images whose median is near black or white, are returned unchanged.
    """
    if pixels.ndim != 2:
        return pixels
    # Percentiles keep a few outlier pixels from reducing the gain.
    low, median, high = np.percentile(pixels, [10, 50, 90])
    if int(median) not in _MID_GRAYS:
        return pixels
    gain = np.clip(_TARGET_SPREAD / max(high - low, 1), 1, _MAX_GAIN)
    return np.asarray((median + gain * (pixels - median)).clip(0, 255), np.uint8)


_load_font = cache(ImageFont.load_default)


@lru_cache(maxsize=4096)
def _render_text_mask(text: str, size: int) -> Image.Image:
    """Return an alpha mask of `text`. Oversampling keeps letter spacing uniform in small fonts."""
    size *= _OVERSAMPLING
    font = _load_font(size)
    mask = Image.new("L", (math.ceil(font.getlength(text)) + 4, 2 * size))
    ImageDraw.Draw(mask).text((2, size), text, 255, font, anchor="lm", stroke_width=size / 70)
    return mask.reduce(_OVERSAMPLING)
