"""Render the pendulum and its microphones for display."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..canvas import pygame, to_rgb_array
from .sensors import ROD_RADIUS

SIZE, PIXELS_PER_LENGTH = 400, 80
ROD, MICROPHONE = (231, 76, 60), (52, 152, 219)


def render_frame(angle: float, microphones: Sequence[Sequence[float]]) -> NDArray[np.uint8]:
    """Render the rod at `angle` radians and the (up, left) `microphones` as uint8 RGB."""
    screen = pygame.Surface((SIZE, SIZE))

    def draw_circle(color: tuple[int, int, int], up: float, left: float) -> None:
        center = SIZE / 2 - left * PIXELS_PER_LENGTH, SIZE / 2 - up * PIXELS_PER_LENGTH
        pygame.draw.circle(screen, color, center, ROD_RADIUS * PIXELS_PER_LENGTH)

    for up, left in microphones:
        draw_circle(MICROPHONE, up, left)
    for fraction in np.linspace(0, 1, PIXELS_PER_LENGTH):
        draw_circle(ROD, fraction * math.cos(angle), fraction * math.sin(angle))
    return to_rgb_array(screen)
