"""Numba kernels that compute Hyperhot's image, sound and state observations."""

import math
from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from . import IMAGE_SIZE, SAMPLE_RATE, SAMPLES, STATE_SIZE
from .rules import ABSENT, ENEMIES, ENEMY_Y, HEIGHT, SHIP_Y, TIME_LIMIT, WIDTH, Games, Integers

# A sprite is centered on its position, and lists the half-width of each of its rows.
SHIP_SPRITE = np.full(8, 12)
SHOT_SPRITE = np.array([1, 2, 3, 3, 2, 1])
ENEMY_SPRITE = np.array([2, 4, 5, 6, 7, 7, 8, 8, 8, 8, 7, 7, 6, 5, 4, 2])
CAMERA_TOP = 30

# The four notes, in order: enemies 0 and 1, enemies 2 and 3, bullets, the shot.
SQUARE_PERIODS = (169, 134, 112, 95)
SINE_HERTZ = (261, 329, 392, 466)
BULLET_NOTE, SHOT_NOTE = 2, 3
DECAY_PER_PIXEL = 0.025

Waves = NDArray[np.float32]


@njit(cache=True)
def _draw_sprite(image: NDArray[np.uint8], sprite: Integers, x: int, y: int) -> None:
    """Draw `sprite` at screen position (x, y), sampling every second row and column."""
    top = y - len(sprite) // 2 - CAMERA_TOP
    for line, half in enumerate(sprite):
        row = top + line
        if row % 2 == 0 and 0 <= row < 2 * IMAGE_SIZE:
            for column in range(max((x - half + 1) // 2, 0), min((x + half + 1) // 2, IMAGE_SIZE)):
                image[row // 2, column] = 255


@njit(cache=True, nogil=True)
def render_images(games: Games, env_indices: Integers) -> NDArray[np.uint8]:
    """Render the `games` at `env_indices` as binary uint8 [n, IMAGE_SIZE, IMAGE_SIZE]."""
    images = np.zeros((len(env_indices), IMAGE_SIZE, IMAGE_SIZE), np.uint8)
    for i, env_index in enumerate(env_indices):
        game = games[env_index]
        _draw_sprite(images[i], SHIP_SPRITE, game.ship_x, SHIP_Y)
        if game.shot != ABSENT:
            _draw_sprite(images[i], SHOT_SPRITE, game.shot_x, game.shot_y)
        for enemy in range(ENEMIES):
            if game.enemy[enemy] != ABSENT:
                _draw_sprite(images[i], ENEMY_SPRITE, game.enemy_x[enemy], ENEMY_Y)
            if game.bullet[enemy] != ABSENT:
                _draw_sprite(images[i], SHOT_SPRITE, game.bullet_x[enemy], game.bullet_y[enemy])
    return images


def build_wavetables(wave: str) -> tuple[Waves, Integers]:
    """Return each note's samples for the waveform `wave`, and its period in samples.

    Each table is long enough to read SAMPLES values from any offset within the period.
    """
    time = np.arange(SAMPLE_RATE + SAMPLES)
    if wave == "sine":
        tables = np.sin(2 * np.pi * np.outer(SINE_HERTZ, time) / SAMPLE_RATE)
        periods = np.full(len(SINE_HERTZ), SAMPLE_RATE)  # Integer frequencies repeat every second.
    else:
        periods = np.array(SQUARE_PERIODS)
        tables = np.where(2 * (time % periods[:, None]) < periods[:, None], 1.0, -1.0)
    return tables.astype(np.float32), periods


@njit(cache=True, fastmath=True)
def _add_emitter(mix: Waves, table: Waves, period: int, block: int, dx: float, dy: float) -> float:
    """Add block `block` of a note at offset (dx, dy) to `mix`, and return its amplitude."""
    amplitude = np.float32(math.exp(-DECAY_PER_PIXEL * math.sqrt(dx * dx + dy * dy)))
    samples = table[block * SAMPLES % period :]
    for i in range(SAMPLES):
        mix[i] += amplitude * samples[i]
    return float(amplitude)


@njit(cache=True, fastmath=True)
def _quantize_mix(mix: Waves, amplitude_sum: float, out: NDArray[np.int16]) -> None:
    scale, shift = 1.0, 0.0
    if amplitude_sum > 1:  # Otherwise the mix is already within [-1, 1].
        low, high = mix.min(), mix.max()
        scale = (min(high, 1.0) - max(low, -1.0)) / (high - low)  # type: ignore[operator]
        shift = max(low, -1.0) - low * scale
    gain, offset = np.float32(32767 * scale), np.float32(32767 * shift)
    for i in range(SAMPLES):
        out[i] = np.int32(mix[i] * gain + offset)


@njit(cache=True, nogil=True)
def render_sounds(
    games: Games, indices: Integers, microphones: NDArray[Any], tables: Waves, periods: Integers
) -> NDArray[np.int16]:
    """Synthesize the audio of the `games` at `indices`, int16 [n, microphones, SAMPLES].

    `microphones` has rows (x, y, on_ship); if on_ship, x and y are relative to the ship's center.
    `tables` and `periods` come from `build_wavetables`.
    """
    mic_count = len(microphones)
    sounds = np.empty((len(indices), mic_count, SAMPLES), np.int16)
    mix = np.empty(SAMPLES, np.float32)
    for i, env_index in enumerate(indices):
        game = games[env_index]
        emitters = []  # (note, age, x, y)
        for enemy in range(ENEMIES):
            if game.enemy[enemy] != ABSENT:
                emitters.append((enemy // 2, game.frame, game.enemy_x[enemy], ENEMY_Y))
            if game.bullet[enemy] != ABSENT:
                age = game.frame - game.bullet_born[enemy]
                emitters.append((BULLET_NOTE, age, game.bullet_x[enemy], game.bullet_y[enemy]))
        if game.shot != ABSENT:
            emitters.append((SHOT_NOTE, game.frame - game.shot_born, game.shot_x, game.shot_y))
        for m in range(mic_count):
            mic_x = microphones[m, 0] + microphones[m, 2] * game.ship_x
            mic_y = microphones[m, 1] + microphones[m, 2] * SHIP_Y
            mix[:] = 0
            amplitude_sum = 0.0
            for note, age, x, y in emitters:
                block, dx, dy = age * mic_count + m, x - mic_x, y - mic_y
                amplitude_sum += _add_emitter(mix, tables[note], periods[note], block, dx, dy)
            _quantize_mix(mix, amplitude_sum, sounds[i, m])
    return sounds


@njit(cache=True)
def _write_entity(out: NDArray[np.float32], status: int, x: int, y: int) -> None:
    if status != ABSENT:
        out[0], out[1], out[2] = 1, 2 * x / WIDTH - 1, y / HEIGHT - 0.5


@njit(cache=True)
def compute_states(games: Games, env_indices: Integers) -> NDArray[np.float32]:
    """Return the state vectors of the `games` at `env_indices`, float32 [n, STATE_SIZE].

    The layout is ship x, movement, enemy direction and time, then (present, x, y) for the shot,
    each enemy and each bullet.
    """
    states = np.zeros((len(env_indices), STATE_SIZE), np.float32)
    for i, env_index in enumerate(env_indices):
        game, out = games[env_index], states[i]
        out[0], out[1] = 2 * game.ship_x / WIDTH - 1, game.movement
        out[2], out[3] = game.direction, game.frame / TIME_LIMIT
        _write_entity(out[4:], game.shot, game.shot_x, game.shot_y)
        for enemy in range(ENEMIES):
            _write_entity(out[7 + 3 * enemy :], game.enemy[enemy], game.enemy_x[enemy], ENEMY_Y)
            x, y = game.bullet_x[enemy], game.bullet_y[enemy]
            _write_entity(out[19 + 3 * enemy :], game.bullet[enemy], x, y)
    return states
