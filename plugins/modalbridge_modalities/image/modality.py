"""Images, stored as resized frames."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import modalbridge as mb

from . import ImageConfig
from .augmentation import ColorJitter, RandomShift
from .continuous import ContinuousPixels

# The default loss weight scales every image modality to this many pixels.
REFERENCE_PIXELS = 800


def _build_filter(source: int, target: int) -> Tensor:
    """Build [source, target] triangle filter weights, which preserve subpixel positions."""
    identity = torch.eye(source)[None, None]
    return F.interpolate(identity, (source, target), mode="bilinear", antialias=True)[0, 0]


class Image(mb.Modality):
    """A modality of images, with an optionally convolutional trunk and decoder.

    Features are uint8 for a uint8 sensor or with `config.quantize`. Otherwise, `continuous` defines
    them.
    """

    config: ImageConfig

    def __init__(self, config: ImageConfig, sensor: mb.SensorSpec) -> None:
        super().__init__(config, sensor)
        frame, *conv_shapes = config.compute_shapes(sensor)
        channels, height, width = frame
        is_quantized = config.quantize or sensor.dtype == "uint8"
        self.continuous = None if is_quantized else ContinuousPixels(frame, sensor)
        self.white, self.black = config.get_white_level(sensor) or math.inf, 0.0
        if self.continuous and (sensor.low is not None or not config.white):
            self.black = -math.inf if sensor.low is None else min(sensor.low, 0)
        self._pixel_count = config.stack * math.prod(frame)
        channels += not is_quantized
        self.sizes = [(config.stack * channels, height, width), *conv_shapes]
        self.scaler = mb.Scaler((channels, height, width), robust=False)
        source = dict(zip(config.layout, sensor.shape, strict=True))
        filters = _build_filter(source["H"], height).T, _build_filter(source["W"], width)
        if self.continuous:
            # Weights must sum to 1 in the features' precision, or they distort a large offset.
            row_filter, column_filter = (x.to(self.continuous.dtype) for x in filters)
            filters = row_filter / row_filter.sum(1, True), column_filter / column_filter.sum(0)
        else:
            filters = filters[0] * (255 / self.white), filters[1]
        self.row_filter = nn.Buffer(filters[0].contiguous(), persistent=False)
        self.column_filter = nn.Buffer(filters[1], persistent=False)

    def is_finite(self, raw: Tensor) -> Tensor:
        """Return a mask [batch] that accepts NaN and infinity as holes, unless all pixels are."""
        if not (self.continuous and raw.is_floating_point()):
            return super().is_finite(raw)
        finite, is_masked = self._to_channels_first(raw).isfinite(), self.continuous.is_masked
        has_pixels = (finite & is_masked).flatten(1).any(dim=1)
        return has_pixels & (finite | is_masked).flatten(1).all(dim=1)

    def is_in_range(self, raw: Tensor) -> Tensor | None:
        """Return a mask [batch] of the images in `raw` that are in [black, white], except holes."""
        if raw.dtype == torch.uint8 and self.white >= 255:
            return None
        images = self._to_channels_first(raw)
        outside = (images < self.black) | (images > self.white)
        if self.continuous:
            outside = outside & (self.continuous.find_valid(images) | ~self.continuous.is_masked)
        return ~outside.flatten(1).any(dim=1)

    def check(self, raw: Tensor) -> None:
        """Raise InputError if `raw` has pixel values outside [black, white]."""
        if (in_range := self.is_in_range(raw)) is not None and not in_range.all():
            low, high = raw[raw.isfinite()].double().aminmax()
            raise mb.InputError(
                f"An image has pixel values in [{low:g}, {high:g}], outside [{self.black:g}, "
                f"white={self.white:g}]. Rescale it, or correct the sensor's bounds or the "
                "modality's `white`."
            )

    def count_sentinels(self, raw: Tensor) -> int:
        """Count the pixel values in `raw` that are masked as sentinels."""
        if not self.continuous:
            return 0
        return int(self.continuous.find_sentinels(self._to_channels_first(raw)).sum())

    def convert_logged(self, raw: Tensor) -> Tensor:
        """Reverse the channels of `raw` if `config.logged_bgr` differs from `config.bgr`."""
        if self.config.logged_bgr in (None, self.config.bgr):
            return raw
        return raw.flip(1 + self.config.layout.index("C"))

    def features(self, raw: Tensor) -> Tensor:
        """Resize `raw` to [batch, channels, height, width], in RGB order."""
        if self.continuous:
            images = self._to_channels_first(raw)
            images = images.flip(1) if self.config.bgr else images
            return self.continuous.resize(images, self.row_filter, self.column_filter)
        axis = 1 + self.config.layout.index("H")
        planes = raw.flatten(0, axis - 1).flatten(2)
        is_cpu_uint8 = raw.is_cpu and raw.dtype == torch.uint8
        # A single observation, as in `Policy.act`, does not justify importing numba.
        if not torch.compiler.is_exporting() and is_cpu_uint8 and len(raw) > 1:
            from .banded import resize_banded  # noqa: PLC0415

            filters = self.row_filter.numpy(), self.column_filter.T.contiguous().numpy()
            images = torch.from_numpy(resize_banded(*filters, planes.contiguous().numpy()))
            images = images.view(len(raw), -1, *images.shape[2:])
            return images.flip(1) if self.config.bgr else images
        planes = self.row_filter @ planes.float()
        images = planes.reshape(*raw.shape[:axis], len(self.row_filter), *raw.shape[axis + 1 :])
        images = self._to_channels_first(images)
        if self.config.bgr:
            images = images.flip(1)
        return (images @ self.column_filter).round().to(torch.uint8)

    def _to_channels_first(self, raw: Tensor) -> Tensor:
        """Convert `raw` to float [batch, channels, height, width]."""
        axis = self.config.layout.find("C")
        images = raw[:, None] if axis < 0 else raw.movedim(1 + axis, 1)
        return images.to(self.row_filter.dtype)

    def fit(self, features: Tensor) -> None:
        """Fit the per-pixel mean and standard deviation to `features`."""
        if self.continuous:
            self.continuous.fit(features, self.scaler)
        else:
            self.scaler.fit(features, floor=0.5)

    def scale(self, frames: Tensor) -> Tensor:
        """Normalize `frames` and merge the stack and channel axes."""
        if self.continuous:
            frames = self.continuous.normalize(frames, self.scaler.shift)
        elif not self.config.standardise:
            frames = frames / 255
        scaled: Tensor = self.scaler(frames) if self.config.standardise else frames
        return scaled.flatten(1, 2)

    def trunk(self) -> tuple[nn.Module, int]:
        """Build the convolutional and dense layers, and return them with their output width."""
        shift = self.config.random_shift
        layers: list[nn.Module] = [RandomShift(shift)] if shift else []
        if jitter := self.config.color_jitter:
            layers.append(ColorJitter(jitter, self.config.stack))
        for layer, (channels, _, _) in zip(self.config.convolutions, self.sizes, strict=False):
            conv = nn.Conv2d(channels, layer.channels, layer.kernel, layer.stride, layer.padding)
            norms = [nn.BatchNorm2d(layer.channels)] if layer.batch_norm else []
            layers += [conv, *norms, mb.ACTIVATIONS[self.config.activation]()]
        dense, width = self.dense_trunk(math.prod(self.sizes[-1]))
        return nn.Sequential(*layers, dense), width

    def decoder(self, latent_dim: int) -> nn.Module:
        """Build the mirror of the trunk, from `latent_dim` to pixel logits."""
        shape = self.sizes[-1]
        layers = [self.dense_decoder(latent_dim, math.prod(shape)), nn.Unflatten(1, shape)]
        mirrored = zip(self.config.convolutions, self.sizes, strict=False)
        for layer, (channels, height, width) in reversed(list(mirrored)):
            # output_padding restores the rows and columns that the stride discarded.
            h, w = ((n + 2 * layer.padding - layer.kernel) % layer.stride for n in (height, width))
            arguments = layer.kernel, layer.stride, layer.padding, (h, w)
            conv = nn.ConvTranspose2d(layer.channels, channels, *arguments)
            layers += [mb.ACTIVATIONS[self.config.activation](), conv]
        return nn.Sequential(*layers)

    def error(self, prediction: Tensor, frames: Tensor) -> Tensor:
        """Compute the binary cross-entropy of `prediction` against `frames`, summed to [batch]."""
        logits = self._compute_logits(prediction)
        target = (
            self.continuous.normalize(frames, 0).clamp(0, 1) if self.continuous else frames / 255
        )
        errors = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
        if self.continuous:
            errors = errors * self.continuous.get_weights(frames)
        return errors.flatten(1).sum(dim=1)

    def expected(self, prediction: Tensor) -> Tensor:
        """Convert `prediction` to features: in [0, 255] if quantized, else in sensor units."""
        normalized = self._compute_logits(prediction).sigmoid()
        return self.continuous.denormalize(normalized) if self.continuous else 255 * normalized

    def _compute_logits(self, prediction: Tensor) -> Tensor:
        """Add the mean image's logits to `prediction`, so that the decoder learns the residual."""
        mean = (self.scaler.shift if self.continuous else self.scaler.shift / 255).logit(eps=1e-3)
        return prediction.reshape(prediction.shape[0], self.config.stack, *mean.shape) + mean

    def to_file(self, features: Tensor) -> tuple[str, bytes]:
        """Encode the sequence `features` as a PNG grid."""
        from .image_grid import encode_image_grid  # noqa: PLC0415 (inference needs no Pillow)

        return ".png", encode_image_grid(self._to_images(features))

    def preview(self, feature: Tensor) -> Tensor:
        """Convert one `feature` to a uint8 image."""
        return self._to_images(feature[None])[0]

    def _to_images(self, features: Tensor) -> Tensor:
        """Convert `features` to uint8 [batch, height, width] or [batch, height, width, 3]."""
        brightness = self.continuous.to_brightness(features) if self.continuous else features
        pixels = brightness.round().clamp(0, 255).byte().movedim(1, -1)
        # A second or fourth channel is not necessarily alpha, so drop it.
        return pixels[..., :3] if pixels.shape[-1] >= 3 else pixels[..., 0]

    @property
    def error_weight(self) -> float:
        """The default loss weight, inversely proportional to the number of pixels."""
        return REFERENCE_PIXELS / self._pixel_count
