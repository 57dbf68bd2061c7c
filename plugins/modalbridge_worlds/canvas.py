"""Import pygame without its banner, and convert surfaces to arrays."""

import os

import numpy as np
from numpy.typing import NDArray

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
import pygame

__all__ = ["pygame", "to_rgb_array"]


def to_rgb_array(screen: pygame.Surface) -> NDArray[np.uint8]:
    """Copy `screen` to a uint8 array, [height, width, 3]."""
    return np.ascontiguousarray(pygame.surfarray.array3d(screen).swapaxes(0, 1), np.uint8)
