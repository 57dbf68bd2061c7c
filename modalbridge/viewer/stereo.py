"""Stereo mixing of the enabled waveform modalities."""

import numpy as np
from numpy.typing import NDArray

from .game import Game

SAMPLE_RATE = 44_100
VOLUME = 0.7

StereoSamples = NDArray[np.int16]
"""PCM audio [samples, 2], with the left channel first."""


def has_audio(game: Game) -> bool:
    """Return whether any modality of `game` provides a waveform."""
    inspector, modalities = game.inspector, game.inspector.modalities.items()
    return any(modality.waveform(inspector.get_observation(name)) for name, modality in modalities)


def get_samples_per_frame(game: Game) -> int:
    """Return the number of audio samples in one video frame of `game`."""
    return round(SAMPLE_RATE / game.frames_per_second)


def mix_stereo(game: Game) -> StereoSamples:
    """Return the current frame's audio. Channels alternate left and right; mono goes to both."""
    inspector, count, channels = game.inspector, get_samples_per_frame(game), []
    # An observation ends at the current time, and can be longer or shorter than a frame.
    times = np.arange(-count, 0) / SAMPLE_RATE
    # Sorting by slice keeps the sensor's channel order when each microphone is its own modality.
    modalities = sorted(inspector.modalities.items(), key=lambda item: item[1].config.slice or "")
    for name, modality in modalities:
        if audio := modality.waveform(inspector.get_observation(name)):
            waveforms, rate = audio[0][0].numpy(), audio[1]
            source_times = np.arange(-waveforms.shape[-1], 0) / rate
            gain = VOLUME * (game.has_new_observation and name in inspector.enabled)
            channels += [gain * np.interp(times, source_times, x, left=0) for x in waveforms]
    channels = channels or [np.zeros(count)]
    stereo = [np.mean(side, axis=0) for side in (channels[::2], channels[1::2] or channels)]
    return np.asarray(np.stack(stereo, axis=1).clip(-1, 1) * 32767, np.int16)
