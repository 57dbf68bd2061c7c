"""Render Hyperhot in color for display."""

import numpy as np
from numpy.typing import NDArray

from ..canvas import pygame, to_rgb_array
from .rules import ABSENT, ENEMIES, ENEMY_Y, HEIGHT, SHIP_Y, WIDTH, Game, Integers
from .sensors import ENEMY_SPRITE, SHIP_SPRITE, SHOT_SPRITE

SHIP, ENEMY, SHOT, BULLET = (231, 76, 60), (241, 196, 15), (46, 204, 113), (52, 152, 219)


def render_frame(game: Game) -> NDArray[np.uint8]:
    """Render `game` as uint8 [HEIGHT, WIDTH, 3]."""
    screen = pygame.Surface((WIDTH, HEIGHT))

    def draw_sprite(sprite: Integers, color: tuple[int, int, int], x: int, y: int) -> None:
        for row, radius in enumerate(sprite.tolist(), start=int(y) - len(sprite) // 2):
            pygame.draw.line(screen, color, (int(x) - radius, row), (int(x) + radius - 1, row))

    draw_sprite(SHIP_SPRITE, SHIP, game["ship_x"], SHIP_Y)
    for enemy in range(ENEMIES):
        if game["enemy"][enemy] != ABSENT:
            draw_sprite(ENEMY_SPRITE, ENEMY, game["enemy_x"][enemy], ENEMY_Y)
        if game["bullet"][enemy] != ABSENT:
            draw_sprite(SHOT_SPRITE, BULLET, game["bullet_x"][enemy], game["bullet_y"][enemy])
    if game["shot"] != ABSENT:
        draw_sprite(SHOT_SPRITE, SHOT, game["shot_x"], game["shot_y"])
    return to_rgb_array(screen)
