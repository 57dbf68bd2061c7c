"""Encoding of the viewer's screen as a GIF, or as an MP4 with H.264 video and AAC audio."""

import io
import math
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain, islice, product
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

from .colors import list_screen_colors
from .game import Game
from .screen import HEIGHT, WIDTH, draw_screen
from .stereo import SAMPLE_RATE, get_samples_per_frame, mix_stereo

MAX_GIF_FPS = 20
# Pillow uses the remaining palette index for pixels that are unchanged since the previous frame.
PALETTE_SIZE = 255


def render_gif_frames(states: Iterable[Game], frames_per_second: float) -> Iterator[Image.Image]:
    """Yield the screens of `states`, subsampled to at most `MAX_GIF_FPS`.

    All frames share one palette, so unchanged pixels are stored once.
    """
    stride = math.ceil(frames_per_second / MAX_GIF_FPS)
    period = 100 * stride / frames_per_second  # In centiseconds, the GIF time unit.
    for index, game in enumerate(islice(states, 0, None, stride)):
        if index == 0:
            palette = _build_palette(Image.fromarray(game.image))
        frame = draw_screen(game).quantize(palette=palette, dither=Image.Dither.NONE)
        frame.info["duration"] = 10 * (round((index + 1) * period) - round(index * period))
        yield frame


def encode_gif(frames: Iterable[Image.Image]) -> bytes:
    """Encode `frames` as a looping GIF."""
    iterator, file = iter(frames), io.BytesIO()
    next(iterator).save(file, "GIF", save_all=True, append_images=iterator, loop=0)
    return file.getvalue()


def _build_palette(render: Image.Image) -> Image.Image:
    """Combine the screen colors, a coarse RGB grid for later frames, and `render`'s colors."""
    colors = [*list_screen_colors(), *product((0, 85, 170, 255), repeat=3)]
    adaptive = render.quantize(PALETTE_SIZE - len(colors), Image.Quantize.FASTOCTREE).getpalette()
    palette = Image.new("P", (1, 1))
    palette.putpalette([*chain(*colors, adaptive or [])][: 3 * PALETTE_SIZE])
    return palette


def encode_mp4(states: Iterable[Game], game: Game) -> bytes:
    """Encode one video frame and its audio for each of `states`, at the frame rate of `game`."""
    import imageio_ffmpeg  # noqa: PLC0415 (requires the video extra)

    with TemporaryDirectory() as directory:
        video, audio, output = (Path(directory, name) for name in ("a.mp4", "b.pcm", "c.mp4"))
        # A frame lasts an integer number of samples, so audio and video stay synchronized.
        fps = SAMPLE_RATE / get_samples_per_frame(game)
        writer = imageio_ffmpeg.write_frames(
            str(video), (WIDTH, HEIGHT), fps=fps, quality=6, output_params=["-preset", "veryfast"]
        )
        with closing(writer), audio.open("wb") as audio_file:
            writer.send(None)
            for state in states:
                writer.send(draw_screen(state).tobytes())
                audio_file.write(mix_stereo(state).astype("<i2").tobytes())
        # Mux in a second pass: `write_frames` needs the complete audio before the first frame.
        inputs = ["-i", str(video), *f"-f s16le -ar {SAMPLE_RATE} -ac 2 -i".split(), str(audio)]
        options = ["-c:v", "copy", "-c:a", "aac", "-movflags", "+faststart"]
        ffmpeg = [imageio_ffmpeg.get_ffmpeg_exe(), "-nostdin", "-v", "error"]
        subprocess.run([*ffmpeg, *inputs, *options, str(output)], check=True)
        return output.read_bytes()
