"""Reconstruct audio from magnitude spectra."""

import io
import wave

import torch
from torch import Tensor

OVERLAP = 4
ITERATIONS = 50


def synthesize_waveform(magnitudes: Tensor, samples: int, n_fft: int) -> Tensor:
    """Reconstruct a waveform by Griffin and Lim (1984), from a fixed initial phase.

    Args:
        magnitudes: [frames, channels, bins], where 1 is a full-scale sine.
        samples: Output samples per frame.
        n_fft: The window length that defines the bins.

    Returns:
        [channels, frames * samples].
    """
    length, hop = len(magnitudes) * samples, max(n_fft // OVERLAP, 1)
    window = torch.hann_window(n_fft)

    def compute_stft(signal: Tensor) -> Tensor:
        options = {"window": window, "pad_mode": "constant", "return_complex": True}
        return torch.stft(signal, n_fft, hop, **options)  # type: ignore[arg-type]

    _, channels, bins = magnitudes.shape
    signal = torch.randn(channels, length, generator=torch.Generator().manual_seed(0))
    target = torch.zeros(compute_stft(signal).shape)
    indices = (torch.arange(target.shape[-1]) * hop // samples).clamp(max=len(magnitudes) - 1)
    target[:, :bins] = magnitudes[indices].permute(1, 2, 0) * window.sum() / 2
    for _ in range(ITERATIONS):
        spectrum = target * compute_stft(signal).sgn()
        signal = torch.istft(spectrum, n_fft, hop, window=window, length=length)
    return signal


def encode_wav(signal: Tensor, sample_rate: int) -> bytes:
    """Encode `signal`, [channels, samples], as a 16-bit WAV, attenuated if it would clip."""
    scaled = signal / signal.abs().max().clamp(min=1) * 32767
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((len(signal), 2, sample_rate, 0, "NONE", ""))
        writer.writeframes(scaled.T.round().short().numpy().tobytes())
    return file.getvalue()
