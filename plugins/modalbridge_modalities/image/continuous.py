"""Pixels of any dtype and range, at full precision and with holes masked."""

import torch
from torch import Tensor, nn

import modalbridge as mb

# Statistics are fitted on at most about this many values.
MAX_FIT_ELEMENTS = 2**24
# An outlier frame's amplitude exceeds this multiple of this quantile of the amplitudes.
OUTLIER_RATIO, AMPLITUDE_QUANTILE = 25, 0.9
# Resizing a constant image yields a range of up to this many machine epsilons.
ROUNDING_EPSILONS = 8
# Normalized pixels, which span [0, 1] in training, are clamped to this magnitude.
MAX_NORMALIZED = 10
# Sparse holes are not amplified beyond this standard deviation of the coverage.
MIN_COVERAGE_SPREAD = 0.25


class ContinuousPixels(nn.Module):
    """Finds the holes of raw images, and maps resized ones to [0, 1] by their training range.

    Features are [..., channels + 1, height, width]: the mean of each resized pixel's valid source
    pixels, and then its coverage, which is their fraction. Coverage is a network input and target,
    so a silhouette against a background of holes is not lost.
    """

    def __init__(self, frame: tuple[int, int, int], sensor: mb.SensorSpec) -> None:
        super().__init__()
        channels = frame[0]
        is_color = channels == 3
        self.masks_zero = not is_color and (sensor.low or 0) >= 0
        self.hole_codes = [] if is_color else _list_hole_codes(sensor)
        # A hole covers all channels of a color image, but only the depth channel of RGB-D.
        self.first_masked = 0 if is_color else channels - 1
        is_masked = (torch.arange(channels) >= self.first_masked)[:, None, None]
        self.is_masked = nn.Buffer(is_masked, persistent=False)
        is_small = max(abs(sensor.low or 0), abs(sensor.high or torch.inf)) <= 2**24
        is_wide = sensor.dtype in ("int32", "int64") and not (is_small and sensor.low is not None)
        self.dtype = torch.float64 if is_wide or sensor.dtype == "float64" else torch.float32
        self.low = nn.Buffer(torch.zeros(frame, dtype=torch.float64))
        self.span = nn.Buffer(torch.ones(channels, 1, 1, dtype=torch.float64))

    def find_sentinels(self, images: Tensor) -> Tensor:
        """Return a mask of the sentinels in the maskable channels of `images` [batch, C, H, W]."""
        values = images[:, self.first_masked :]
        rows = values.flatten(1)
        return mb.find_sentinels(rows, rows.isfinite(), self.hole_codes).reshape(values.shape)

    def find_valid(self, images: Tensor) -> Tensor:
        """Return a mask [batch, 1, H, W] of the pixels of `images` that are not holes."""
        values = images[:, self.first_masked :]
        valid = values.isfinite() & ~self.find_sentinels(images)
        return (valid & (values != 0) if self.masks_zero else valid).all(dim=1, keepdim=True)

    def resize(self, images: Tensor, row_filter: Tensor, column_filter: Tensor) -> Tensor:
        """Convert `images` [batch, C, H, W] to features, averaging only valid pixels."""
        valid = self.find_valid(images)
        planes = torch.cat([images.where(valid | ~self.is_masked, 0), valid.to(self.dtype)], dim=1)
        planes = row_filter @ planes @ column_filter
        coverage = planes[:, -1:]
        weights = coverage.where(self.is_masked & (coverage > 0), 1)
        return torch.cat([planes[:, :-1] / weights, coverage], dim=1)

    def fit(self, features: Tensor, scaler: mb.Scaler) -> None:
        """Fit the range to `features`, and then `scaler` to the normalized features."""
        features = features[:: features.numel() // MAX_FIT_ELEMENTS + 1]
        values = features[:, :-1].where(self.get_weights(features)[:, :-1] > 0, torch.nan)
        inliers = ~_find_outlier_frames(values)
        features, values = features[inliers], values[inliers]
        low, high = values.nan_to_num(torch.inf).amin(0), values.nan_to_num(-torch.inf).amax(0)
        is_seen = low <= high
        # A per-pixel minimum removes a static background, which would reduce the contrast.
        span = (high - low).where(is_seen, 0).amax(dim=(1, 2), keepdim=True)
        size = high.abs().where(is_seen, 0).amax(dim=(1, 2), keepdim=True)
        low = low.where(is_seen, low.amin(dim=(1, 2), keepdim=True)).nan_to_num(posinf=0)
        varies = span > ROUNDING_EPSILONS * torch.finfo(values.dtype).eps * size
        self.span.copy_(span.where(varies, size.where(size > 0, 1)))
        self.low.copy_(low.where(varies, low - size))

        normalized = self.normalize(features, torch.nan)
        means = normalized.nanmean(dim=0).nan_to_num(0.5)
        normalized = normalized.where(~normalized.isnan(), means)
        pixel_scaler = mb.Scaler(self.low.shape, robust=False)
        pixel_scaler.fit(normalized[:, :-1] * varies, floor=0.5)
        spread = normalized[:, -1:].std(dim=0, correction=0).clamp(min=MIN_COVERAGE_SPREAD)
        # The networks cannot interpret coverage unless it varied in training.
        has_holes = (normalized[:, -1:] - means[-1:]).abs().max() > 1e-4
        scaler.shift.copy_(means)
        pixel_spread = pixel_scaler.spread.where(varies, 1)
        scaler.spread.copy_(torch.cat([pixel_spread, spread.where(has_holes, torch.inf)]))

    def get_weights(self, frames: Tensor) -> Tensor:
        """Return the loss weight of each feature of `frames`: its coverage if maskable, else 1."""
        coverage = frames[..., -1:, :, :].float()
        return torch.cat([coverage.where(self.is_masked, 1), torch.ones_like(coverage)], dim=-3)

    def normalize(self, frames: Tensor, fill: Tensor | float) -> Tensor:
        """Map `frames` to float32, in [0, 1] for the training data, with `fill` at holes."""
        low, span = self.low.to(frames.dtype), self.span.to(frames.dtype)
        values = ((frames[..., :-1, :, :] - low) / span).clamp(-MAX_NORMALIZED, MAX_NORMALIZED)
        normalized = torch.cat([values, frames[..., -1:, :, :]], dim=-3).float()
        return normalized.where(self.get_weights(frames) > 0, fill)

    def denormalize(self, normalized: Tensor) -> Tensor:
        """Invert `normalize`, into float32. A pixel with under 1% coverage is a hole."""
        values = (normalized[..., :-1, :, :] * self.span + self.low).float()
        frames = torch.cat([values, normalized[..., -1:, :, :]], dim=-3)
        return frames.where(self.get_weights(normalized) > 0.01, 0)

    def to_brightness(self, features: Tensor) -> Tensor:
        """Map `features` to pixels [..., channels, height, width] in [0, 255], with black holes."""
        low = self.low.amin(dim=(1, 2), keepdim=True)
        high = self.low.amax(dim=(1, 2), keepdim=True) + self.span
        brightness = ((features[..., :-1, :, :] - low) / (high - low)).clamp(0, 1)
        return 255 * brightness * self.get_weights(features)[..., :-1, :, :]


def _list_hole_codes(sensor: mb.SensorSpec) -> list[float]:
    """Return the bounds of a depth `sensor` that can mean no return: -1, and its maximum range.

    An upper bound up to 255 is more likely a brightness or a label.
    """
    low, high = sensor.low, sensor.high
    if low is None or low < -1 or (high is not None and high <= 1):
        return []
    return [-1.0] * (low == -1) + ([high] if high is not None and high > 255 else [])


def _find_outlier_frames(values: Tensor) -> Tensor:
    """Return a mask [frames] of the `values` [frames, C, H, W] that would dominate the range."""
    amplitudes = (values - values.nanmedian(dim=0).values).abs().nan_to_num().amax(dim=(2, 3))
    nonzero = amplitudes.where(amplitudes > 0, torch.nan)
    typical = nonzero.nanquantile(AMPLITUDE_QUANTILE, dim=0, interpolation="lower")
    return (amplitudes > OUTLIER_RATIO * typical).any(dim=1)
