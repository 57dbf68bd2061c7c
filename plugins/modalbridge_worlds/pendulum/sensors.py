"""Pendulum's image and sound observations. Positions are (up, left), in rod lengths."""

import math

import numpy as np
from numba import njit
from numpy.typing import NDArray

from . import IMAGE_SIZE

PIXEL_SIZE, ROD_RADIUS = 0.044, 0.1
CENTER = (IMAGE_SIZE - 1) / 2
NOTE_HERTZ, SPEED_OF_SOUND = 440.0, 20.0

Floats = NDArray[np.float64]


@njit(cache=True)
def _get_pixel_range(tip: float) -> range:
    """Return the pixel indices along one axis that a rod ending at `tip` can cover."""
    first = CENTER - (max(tip, 0.0) + ROD_RADIUS) / PIXEL_SIZE
    last = CENTER - (min(tip, 0.0) - ROD_RADIUS) / PIXEL_SIZE
    return range(int(first), int(last) + 1)


@njit(cache=True, nogil=True)
def render_images(angles: Floats) -> NDArray[np.uint8]:
    """Render a rod at each of `angles`, in radians, as uint8 [n, IMAGE_SIZE, IMAGE_SIZE]."""
    images = np.zeros((len(angles), IMAGE_SIZE, IMAGE_SIZE), np.uint8)
    for n, angle in enumerate(angles):
        tip_up, tip_left = math.cos(angle), math.sin(angle)
        for i in _get_pixel_range(tip_up):
            for j in _get_pixel_range(tip_left):
                up, left = (CENTER - i) * PIXEL_SIZE, (CENTER - j) * PIXEL_SIZE
                t = min(max(up * tip_up + left * tip_left, 0.0), 1.0)
                if (up - t * tip_up) ** 2 + (left - t * tip_left) ** 2 <= ROD_RADIUS**2:
                    images[n, i, j] = 255
    return images


def compute_sounds(angles: Floats, speeds: Floats, microphones: Floats) -> NDArray[np.float32]:
    """Compute the Doppler-shifted frequency and inverse-square amplitude at each microphone.

    `angles` (radians) and `speeds` (radians per second) are [n], and `microphones` is [m, 2].
    Returns [n, m, (frequency, amplitude)].
    """
    cos, sin = np.cos(angles)[:, None], np.sin(angles)[:, None]
    up, left = microphones[:, 0] - cos, microphones[:, 1] - sin
    squared_distance = up**2 + left**2
    radial_speed = speeds[:, None] * (left * cos - up * sin) / np.sqrt(squared_distance)
    frequency = NOTE_HERTZ * SPEED_OF_SOUND / (SPEED_OF_SOUND - radial_speed)
    return np.stack([frequency, 1 / squared_distance], axis=-1).astype(np.float32)
