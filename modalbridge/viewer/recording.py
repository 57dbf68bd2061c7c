"""Headless recording of a run's policy to a GIF or MP4 file, or as a clip for the report."""

import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ..config.registry import Registry
from ..pipeline.saved_run import SavedRun
from ..utils.errors import InputError
from ..utils.extras import require_extra
from ..utils.files import write_atomically
from .game import RenderUnavailableError
from .loading import load_game, open_game
from .sensor_schedule import iter_recording_frames
from .video import encode_gif, encode_mp4, render_gif_frames

DEFAULT_SECONDS = 12
# Pillow keeps every frame of a GIF in memory.
MAX_SECONDS = {".gif": 60, ".mp4": 3600}
MAX_CLIP_BYTES = 1_500_000


def record_run(
    folder: str | Path | None,
    file: str | Path,
    *,
    seconds: float = DEFAULT_SECONDS,
    sensors: Collection[str] | None = None,
    seed: int | None = None,
    overwrite: bool = False,
    overrides: Mapping[str, Any] | None = None,
    registry: Registry | None = None,
) -> Path:
    """Record a run's policy to `file` and return its path. Needs no display or audio device.

    Args:
        folder: The run directory, or None for the bundled demo run.
        file: A .gif path, or an .mp4 path to include audio.
        seconds: Duration of the recording.
        sensors: The modalities that are enabled throughout. By default all start enabled, and
            the training modalities go black or are disabled mid-episode.
        seed: The seed whose policy is loaded. Defaults to the run's first seed.
        overwrite: Whether to replace an existing `file`.
        overrides: Recipe overrides by dotted key, under `world` or `tasks`.
        registry: The plugin registry used to load the recipe.
    """
    path = Path(file).expanduser()
    if (suffix := path.suffix.lower()) not in MAX_SECONDS:
        raise InputError(f"{path} has an unsupported extension. Use .gif, or .mp4 for audio.")
    if not 0 < seconds <= MAX_SECONDS[suffix]:
        raise InputError(f"seconds={seconds:g} must be in (0, {MAX_SECONDS[suffix]}] for {suffix}.")
    if path.exists() and not overwrite:
        raise InputError(f"{path} already exists. Pass --overwrite, or another path.")
    if suffix == ".mp4":
        require_extra("video", "imageio_ffmpeg")

    with load_game(folder, seed, sensors, overrides, registry) as game:
        frame_count = math.ceil(seconds * game.frames_per_second)
        states = iter_recording_frames(game, frame_count, disable_sensors=sensors is None)
        if suffix == ".gif":
            content = encode_gif(render_gif_frames(states, game.frames_per_second))
        else:
            content = encode_mp4(states, game)
    try:
        write_atomically(path, content)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Pass another path.") from None
    return path


def record_clip(run: SavedRun, seed: int, max_frames: int = 150) -> bytes | None:
    """Record the first `max_frames` frames of `play --record` for the policy of `seed`.

    Returns:
        A GIF truncated to `MAX_CLIP_BYTES`, or None if the env cannot render.
    """
    try:
        with open_game(run, seed) as game:
            states = iter_recording_frames(game, max_frames)
            frames = list(render_gif_frames(states, game.frames_per_second))
    except RenderUnavailableError:
        return None
    while len(content := encode_gif(frames)) > MAX_CLIP_BYTES:
        del frames[len(frames) * MAX_CLIP_BYTES * 9 // (10 * len(content)) :]
    return content
