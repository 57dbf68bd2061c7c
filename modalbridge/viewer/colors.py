"""The viewer's RGB colors and palettes."""

from functools import cache
from itertools import chain

import numpy as np

Color = tuple[int, int, int]

BLACK, BACKGROUND, CARD, TRACK = (0, 0, 0), (12, 16, 24), (24, 32, 44), (44, 56, 72)
WHITE, GRAY, DIM = (240, 244, 248), (148, 160, 180), (92, 104, 128)
BLUE, AMBER, GREEN, RED = (72, 200, 252), (252, 188, 72), (72, 220, 140), (252, 104, 96)
_SHADE_COUNT = 16


@cache
def build_tint_palette(tint: Color) -> bytes:
    """Return a 256-entry palette from black through `tint` to white, quantized to shrink GIFs."""
    shades = np.array(_interpolate_colors([BLACK, tint, WHITE], _SHADE_COUNT), np.uint8)
    # Downsampling dims small objects, so gamma correction brightens the low intensities.
    return bytes(shades[(_SHADE_COUNT * (np.arange(256) / 256) ** 0.65 - 0.5).astype(int)])


def list_screen_colors() -> list[Color]:
    """Return the colors that the screen uses, including those of antialiased text."""
    tints = [_interpolate_colors([BLACK, tint, WHITE], _SHADE_COUNT) for tint in (BLUE, GREEN)]
    text_edges = [_interpolate_colors([CARD, color], 8) for color in (WHITE, GRAY, AMBER, RED)]
    return [BACKGROUND, TRACK, DIM, BLUE, GREEN, *chain(*tints, *text_edges)]


def _interpolate_colors(stops: list[Color], count: int) -> list[Color]:
    positions = np.linspace(0, len(stops) - 1, count)
    channels = (np.interp(positions, range(len(stops)), channel) for channel in np.array(stops).T)
    return [(int(r), int(g), int(b)) for r, g, b in zip(*channels, strict=True)]
