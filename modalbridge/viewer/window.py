"""The interactive pygame window: video and audio playback, modality toggles and manual control."""

import logging
import os
import time
from collections import deque
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..config.registry import Registry
from ..utils.errors import InputError
from .game import BLACKOUT_KEY, Game
from .loading import load_game
from .screen import HEIGHT, KEY_HINTS_HEIGHT, WIDTH, draw_screen
from .stereo import SAMPLE_RATE, StereoSamples, has_audio, mix_stereo

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
import pygame

logger = logging.getLogger(__name__)

# If the audio lags the video by more frames than this, the oldest samples are dropped.
MAX_PENDING_FRAMES = 3
_HEADLESS_DRIVERS = ("dummy", "offscreen", "evdev")
_HINT = "Pass --record FILE.gif to record instead, or --record FILE.mp4 to include audio."


def play_run(
    folder: str | Path | None = None,
    *,
    sensors: Collection[str] | None = None,
    seed: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    registry: Registry | None = None,
) -> None:
    """Play a run's policy in a window, and block until the window is closed.

    Args:
        folder: The run directory, or None for the bundled demo run.
        sensors: The modalities that are initially enabled. Defaults to all.
        seed: The seed whose policy is loaded. Defaults to the run's first seed.
        overrides: Recipe overrides by dotted key, under `world` or `tasks`.
        registry: The plugin registry used to load the recipe.
    """
    # Read before building the env, which may set this variable if it finds no display.
    requested_driver = os.environ.get("SDL_VIDEODRIVER")
    with load_game(folder, seed, sensors, overrides, registry) as game:
        try:
            _init_display(requested_driver)
            Window(game).run_event_loop()
        finally:
            pygame.quit()


def _init_display(requested_driver: str | None) -> None:
    try:
        pygame.display.init()
    except pygame.error as error:
        raise InputError(f"Cannot open a window: no display ({error}). {_HINT}") from None
    # Without a display, SDL silently falls back to a headless driver.
    if (driver := pygame.display.get_driver()) in _HEADLESS_DRIVERS:
        if driver != requested_driver:
            raise InputError(f"Cannot open a window: no display is available. {_HINT}")
        logger.warning("SDL_VIDEODRIVER is %s, so no window is displayed. %s", driver, _HINT)


class AudioOutput:
    """A stereo output stream. Without an audio device it logs a warning and discards samples."""

    def __init__(self) -> None:
        self._pending: deque[StereoSamples] = deque(maxlen=MAX_PENDING_FRAMES)
        self._channel = None
        pygame.mixer.quit()  # An env may have initialized the mixer at another sample rate.
        try:
            pygame.mixer.init(SAMPLE_RATE, -16, 2, buffer=512, allowedchanges=0)
        except pygame.error as error:
            hint = "Pass --record FILE.mp4 to record the audio."
            logger.warning("Playback is muted: no audio device (%s). %s", error, hint)
        else:
            self._channel = pygame.mixer.Channel(0)

    def queue_samples(self, samples: StereoSamples) -> None:
        """Queue one video frame's `samples` [samples, 2] for playback, without blocking."""
        if self._channel is None:
            return
        self._pending.append(samples)
        if not self._channel.get_busy():
            # Buffer one frame of silence so that a late frame causes no underrun.
            self._channel.play(pygame.mixer.Sound(buffer=np.zeros_like(samples).tobytes()))
        if self._channel.get_queue() is None:  # A channel queues only one sound.
            self._channel.queue(pygame.mixer.Sound(buffer=np.concatenate(self._pending).tobytes()))
            self._pending.clear()


class Window:
    """Displays `game`, plays its audio and forwards keyboard input to it."""

    def __init__(self, game: Game) -> None:
        self.game, self.is_open = game, True
        self.surface = pygame.display.set_mode((WIDTH, HEIGHT + KEY_HINTS_HEIGHT))
        pygame.display.set_caption("modalbridge")
        self._audio = AudioOutput() if has_audio(game) else None
        self._pressed_keys: set[str] = set()

    def run_event_loop(self) -> None:
        """Process frames at `game.frames_per_second` until the window is closed."""
        # `pygame.time.Clock` truncates to milliseconds, so the video would run ahead of the audio.
        deadline = time.perf_counter()
        while self.is_open:
            self.process_frame()
            now = time.perf_counter()
            deadline = max(deadline + 1 / self.game.frames_per_second, now)
            time.sleep(deadline - now)

    def process_frame(self) -> None:
        """Handle pending events, step the game, queue its audio and redraw the window."""
        new_keys = set()  # A key that is pressed and released within one frame still counts.
        for event in pygame.event.get():
            if event.type == pygame.QUIT:
                self.is_open = False
            elif event.type == pygame.KEYUP:
                self._pressed_keys.discard(pygame.key.name(event.key))
            elif event.type == pygame.KEYDOWN:
                self._pressed_keys.add(key := pygame.key.name(event.key))
                new_keys.add(key)
                self._handle_key(key)
        self.game.step(self._pressed_keys | new_keys)
        if self._audio:
            self._audio.queue_samples(mix_stereo(self.game))
        image = draw_screen(self.game, show_keys=True)
        self.surface.blit(pygame.image.frombuffer(image.tobytes(), image.size, "RGB"))
        pygame.display.flip()

    def _handle_key(self, key: str) -> None:
        game, inspector = self.game, self.game.inspector
        modality_by_digit = dict(zip("123456789", inspector.modalities, strict=False))
        match key.strip("[]"):  # pygame names the keypad digits [1], [2] and so on.
            case digit if digit in modality_by_digit:
                inspector.set_enabled(set(inspector.enabled) ^ {modality_by_digit[digit]})
            case letter if letter == BLACKOUT_KEY and game.has_blackout_key:
                inspector.set_blacked_out(
                    [] if inspector.blacked_out else inspector.image_modalities
                )
            case "return" | "enter":
                game.is_manual = not game.is_manual
            case "0":
                game.force_render = not game.force_render
            case "tab":
                game.is_paused = not game.is_paused
            case "backspace":
                game.start_episode()
            case "escape":
                self.is_open = False
