"""Waveforms, stored as log-magnitude spectra with optional phase."""

import math

import torch
from torch import Tensor, nn

import modalbridge as mb

from ..numeric import Numeric
from . import SoundConfig
from .spectra import build_fourier_matrix, build_mel_filterbank
from .synthesis import encode_wav, synthesize_waveform

# With mel bands, a longer observation is split into windows with 50% overlap.
WINDOW = 512
# A fitted full scale is this quantile of the frames' spectral peaks.
PEAK_QUANTILE = 0.99
# Valid amplitudes reach this multiple of a declared full scale, or of a fitted one.
DECLARED_HEADROOM, FITTED_HEADROOM = 8, 1000


class Sound(Numeric):
    """A modality of audio spectra.

    The decoder predicts only the magnitude. Phase helps to separate sources, but its variation
    between env steps is shared with no other sensor, and would use up latent capacity.
    """

    config: SoundConfig

    def __init__(self, config: SoundConfig, sensor: mb.SensorSpec) -> None:
        config.check(sensor)
        (channels, samples), bands = config.get_shape(sensor), config.get_band_count(sensor)
        window = min(samples, WINDOW) if bands else samples
        bins = max(config.count_bins(sensor, window), 2)
        self.phase = config.phase and not bands
        super().__init__(config, sensor, (3 if self.phase else 1, channels, bands or bins), 1)

        bounds, self.fits_range = config.get_range(sensor), config.fits_range(sensor)
        low, high = bounds or (-1, 1)
        self.silence, self.full_scale = (low + high) / 2, (high - low) / 2
        self._is_bounded = bounds is not None
        self._has_sentinels = sensor.dtype not in ("uint8", "int8", "int16", "bool")
        self._dtype = (
            torch.float64 if sensor.dtype in ("float64", "int32", "int64") else torch.float32
        )
        if self.fits_range:
            self.log_full_scale = nn.Buffer(torch.zeros(()))
            self.max_amplitude = nn.Buffer(torch.tensor(torch.inf, dtype=torch.float64))
        self.sample_rate = config.get_sample_rate(sensor)
        self.samples, self.window = samples, window
        transform = build_fourier_matrix(window, bins) / (1 if self.fits_range else self.full_scale)
        self.transform = nn.Buffer(transform.float(), persistent=False)
        self.has_bands = bool(bands)
        if bands:
            starts = torch.linspace(0, samples - window, math.ceil(2 * samples / window) - 1).long()
            self.windows = nn.Buffer(starts[:, None] + torch.arange(window), persistent=False)
            filterbank = build_mel_filterbank(bins, (bins - 1) * self.sample_rate / window, bands)
            self.bands = nn.Buffer(filterbank, persistent=False)

    def is_in_range(self, raw: Tensor) -> Tensor | None:
        """Return a mask [batch] of the waveforms in `raw` that are not far above full scale."""
        if not (self._has_sentinels or self.config.range):
            return None
        wave = self._center_samples(raw)
        exceeds = wave.abs() > (
            DECLARED_HEADROOM * self.full_scale if self._is_bounded else torch.inf
        )
        if self.fits_range:
            exceeds = exceeds | (_remove_offset(wave).abs() > self.max_amplitude)
        return ~exceeds.flatten(1).any(dim=1)

    def check(self, raw: Tensor) -> None:
        """Raise InputError if `raw` is far above full scale, which suggests other units."""
        if (in_range := self.is_in_range(raw)) is not None and not in_range.all():
            full_scale = self.full_scale if self._is_bounded else self.log_full_scale.exp()
            raise mb.InputError(
                f"An audio sample reaches {raw.abs().max():g}, but full scale is "
                f"{full_scale:g}. Rescale it, or set the modality's `range`."
            )

    def count_sentinels(self, raw: Tensor) -> int:
        """Count the samples in `raw` that are masked as sentinels."""
        return int(self._find_sentinels(self._to_waves(raw)).sum()) if self._has_sentinels else 0

    def features(self, raw: Tensor) -> Tensor:
        """Convert `raw` to [batch, (log magnitude, cos, sin), channels, bins or bands].

        They are float16, unless full scale is fitted: then magnitudes are in the sensor's units.
        """
        wave = self._center_samples(raw)
        if not self.fits_range:
            return self._compute_spectra(wave.float()).half()
        wave = _remove_offset(wave)
        peak = wave.abs().amax(dim=(1, 2), keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
        spectra = self._compute_spectra((wave / peak).float())
        return torch.cat([spectra[:, :1] + peak.log().float()[:, None], spectra[:, 1:]], dim=1)

    def _compute_spectra(self, wave: Tensor) -> Tensor:
        if self.has_bands:
            wave = wave[:, :, self.windows]
        real, imaginary = (wave @ self.transform).chunk(2, dim=-1)
        power = real.square() + imaginary.square()
        if self.has_bands:
            power = power.mean(dim=2) @ self.bands
        magnitude = (power + 10 ** (self.config.floor_db / 10)).sqrt()
        phase = [real / magnitude, imaginary / magnitude] if self.phase else []
        return torch.stack([magnitude.log(), *phase], dim=1)

    def fit(self, features: Tensor) -> None:
        """Fit the per-bin mean and standard deviation to `features`."""
        if self.fits_range:
            peaks = features[:, 0].amax(dim=(1, 2))
            # Digital silence has no scale.
            audible = peaks[peaks > math.log(torch.finfo(torch.float32).tiny)]
            if len(audible):
                self.log_full_scale.copy_(audible.quantile(PEAK_QUANTILE))
                self.max_amplitude.copy_(FITTED_HEADROOM * audible.max().double().exp())
        self.scaler.fit(self._apply_noise_floor(features), floor=0.1)

    def scale(self, frames: Tensor) -> Tensor:
        """Normalize `frames` with the fitted scaler."""
        return super().scale(self._apply_noise_floor(frames))

    def error(self, prediction: Tensor, frames: Tensor) -> Tensor:
        """Compute the squared error of `prediction` against normalized `frames`, as [batch]."""
        return super().error(prediction, self._apply_noise_floor(frames))

    def _apply_noise_floor(self, features: Tensor) -> Tensor:
        """Raise the log magnitudes of `features` to `floor_db` below a fitted full scale."""
        if not self.fits_range:
            return features
        floor = self.log_full_scale + self.config.floor_db * math.log(10) / 20
        return torch.cat([features[..., :1, :, :].maximum(floor), features[..., 1:, :, :]], dim=-3)

    def _get_relative_magnitudes(self, features: Tensor) -> Tensor:
        """Return the log magnitudes of `features`, relative to full scale."""
        return features[..., 0, :, :] - (self.log_full_scale if self.fits_range else 0)

    def to_file(self, features: Tensor) -> tuple[str, bytes]:
        """Synthesize a WAV file from the sequence `features`."""
        power = (2 * self._get_relative_magnitudes(features)).exp()
        power = (power - 10 ** (self.config.floor_db / 10)).clamp(min=0)
        if self.has_bands:
            power = power @ (self.bands / self.bands.sum(dim=1, keepdim=True)).nan_to_num().T
        wave = synthesize_waveform(power.sqrt(), self.samples, self.window)
        return ".wav", encode_wav(wave, round(self.sample_rate))

    def preview(self, feature: Tensor) -> Tensor:
        """Return each channel's spectrum in `feature`, from 0 at `floor_db` to 1 at full scale."""
        decibels = self._get_relative_magnitudes(feature) * (20 / math.log(10))
        return (1 - decibels / min(self.config.floor_db, -1)).clamp(0, 1)

    def waveform(self, raw: Tensor) -> tuple[Tensor, float]:
        """Return `raw` as float [batch, channels, samples] in [-1, 1], and its sample rate."""
        wave = self._center_samples(raw)
        if self.fits_range and not self._is_bounded:
            wave = (_remove_offset(wave) / self.log_full_scale.exp()).clamp(-1, 1)
        return (wave / self.full_scale).float(), self.sample_rate

    def _to_waves(self, raw: Tensor) -> Tensor:
        """Convert `raw` to float [batch, channels, samples]."""
        wave = raw.movedim(1, -1) if self.config.layout == "SC" else raw
        return wave.reshape(raw.shape[0], -1, self.samples).to(self._dtype)

    def _find_sentinels(self, wave: Tensor) -> Tensor:
        """Return a mask of the sentinels in `wave`. A sample within declared bounds is valid."""
        sentinels = mb.find_sentinels(wave, wave.isfinite())
        if self._is_bounded:
            return sentinels & ((wave - self.silence).abs() > self.full_scale)
        return sentinels

    def _center_samples(self, raw: Tensor) -> Tensor:
        """Convert `raw` to float waves with `silence` at 0, and the mean in place of sentinels."""
        wave = self._to_waves(raw)
        centered = wave - self.silence if self.silence else wave
        if not self._has_sentinels:
            return centered
        valid = ~self._find_sentinels(wave)
        count = valid.to(wave.dtype).sum(dim=2, keepdim=True).clamp(min=1)
        return centered.where(valid, centered.where(valid, 0).sum(dim=2, keepdim=True) / count)


def _remove_offset(wave: Tensor) -> Tensor:
    """Subtract the mean of `wave` [..., samples]. A constant wave becomes exactly 0."""
    wave = wave - wave[..., :1]
    return wave - wave.mean(dim=-1, keepdim=True)
