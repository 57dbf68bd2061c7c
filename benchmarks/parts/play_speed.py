"""Offscreen frame time of the viewer: inference, audio, rendering and the display flip."""

import os
import time

import numpy as np

from modalbridge.viewer.loading import load_game
from modalbridge.viewer.sensor_schedule import select_remaining_modalities
from modalbridge.viewer.window import Window

from ..options import Options

WARM_UP, FRAMES = 60, 900


def time_frame(window: Window) -> float:
    """Return the milliseconds that `window` takes to process one frame."""
    start = time.perf_counter()
    window.process_frame()
    return 1000 * (time.perf_counter() - start)


def main(options: Options) -> None:
    """Print frame time percentiles with all sensors enabled, and with only the test sensors."""
    os.environ.update(SDL_VIDEODRIVER="dummy", SDL_AUDIODRIVER="dummy")
    with load_game(options.run) as game:
        window = Window(game)
        print(f"Frame budget: {1000 / game.frames_per_second:.1f} ms.")
        for sensors in (game.inspector.enabled, select_remaining_modalities(game)):
            game.inspector.set_enabled(sensors)
            times = [time_frame(window) for _ in range(WARM_UP + options.scale_count(FRAMES))]
            median, p99, maximum = np.percentile(times[WARM_UP:], [50, 99, 100])
            print(
                f"{' and '.join(sensors):16} median {median:.1f} ms, "
                f"99th percentile {p99:.1f} ms, max {maximum:.1f} ms"
            )
