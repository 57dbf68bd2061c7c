"""The base class of modality plugins."""

import io
from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor, nn

from ..config.models import ModalityConfig
from ..config.slices import parse_index
from ..config.specs import SensorSpec
from ..nn.layers import MLP
from ..utils.errors import InputError, PluginError


class Modality(nn.Module, ABC):
    """Preprocesses one sensor's observations, and builds networks that encode and decode them.

    raw [batch, *sensor] -> `features` -> stacked into frames [batch, stack, *feature]
        -> `scale` -> `trunk()` -> an encoder's latent -> `decoder()` -> `error` against frames,
        or `expected` frames -> `to_file`

    Register fitted statistics and constant tensors as buffers, so that they move with the module
    to a GPU. The networks that it builds belong to the caller, usually the encoder.
    """

    def __init__(self, config: ModalityConfig, sensor: SensorSpec) -> None:
        super().__init__()
        config.check(sensor)
        self.config = config
        self.sensor = sensor

    def check(self, raw: Tensor) -> None:
        """Raise InputError if `raw` [batch, *sensor] has invalid values, such as a wrong scale."""

    def is_finite(self, raw: Tensor) -> Tensor:
        """Return a mask [batch] of the observations in `raw` that have no NaN or infinity.

        Override it to accept non-finite values that have a meaning, which `features` then
        receives. It is exported to ONNX, so it must not branch on values.
        """
        values = raw.reshape(raw.shape[0], -1)
        # Integers are always finite, and scanning a large image for nothing is slow.
        return (values if raw.is_floating_point() else values[:, :1]).isfinite().all(dim=1)

    def is_recordable(self, raw: Tensor) -> Tensor:
        """Return the mask [batch] that replaces `is_finite` for pairs, which precede `fit`.

        Override it if `fit` decides which non-finite values have a meaning.
        """
        return self.is_finite(raw)

    def is_in_range(self, raw: Tensor) -> Tensor | None:
        """Return a mask [batch] of the observations that `check` accepts, or None for no limit.

        A policy masks the others. It is exported to ONNX, so it must not branch on values.
        """
        return None

    def count_sentinels(self, raw: Tensor) -> int:
        """Count the sentinel values in `raw` that `features` or `is_finite` masks, for a warning.

        Sentinels that remain in the features are masked and counted through `Scaler` instead.
        """
        return 0

    def convert_logged(self, raw: Tensor) -> Tensor:
        """Convert logged observations `raw` to the live sensor's conventions. By default, as is."""
        return raw

    @abstractmethod
    def features(self, raw: Tensor) -> Tensor:
        """Map `raw` [batch, *sensor] to [batch, *feature], with a fixed function of each sample.

        Datasets and replay buffers store the result, so keep it small.
        """

    @abstractmethod
    def fit(self, features: Tensor) -> None:
        """Fit the statistics that `scale` uses to the training `features`, [samples, *feature]."""

    @abstractmethod
    def scale(self, frames: Tensor) -> Tensor:
        """Normalize `frames` [batch, stack, *feature] into the trunk's float input."""

    @abstractmethod
    def trunk(self) -> tuple[nn.Module, int]:
        """Build a network from scaled frames to [batch, width], and return it with `width`."""

    @abstractmethod
    def decoder(self, latent_dim: int) -> nn.Module:
        """Build a network from [batch, latent_dim] to the `prediction` that `error` takes."""

    @abstractmethod
    def error(self, prediction: Tensor, frames: Tensor) -> Tensor:
        """Return the negative log-likelihood of the unscaled `frames` under `prediction`.

        The result is float32 [batch]: summed over features, and defined up to a constant.
        """

    @abstractmethod
    def expected(self, prediction: Tensor) -> Tensor:
        """Convert a decoder's `prediction` to unscaled frames: float32 [batch, stack, *feature].

        A feature that the decoder does not predict is NaN.
        """

    def to_file(self, features: Tensor) -> tuple[str, bytes]:
        """Serialize float `features` [frames, *feature] for viewing, as (suffix, content)."""
        file = io.BytesIO()
        np.savetxt(file, features.reshape(len(features), -1).numpy(), "%.7g", delimiter=",")
        return ".csv", file.getvalue()

    def preview(self, feature: Tensor) -> Tensor | str:
        """Convert one frame's float features, observed or generated, for display in the viewer.

        Returns:
            An image, uint8 [height, width] or [height, width, 3]; bar charts, float [rows, bars]
            in [0, 1]; or a string.
        """
        shifted = feature.nan_to_num() - feature.nan_to_num().min().clamp(max=0)
        return (shifted / shifted.max().clamp(min=1)).reshape(1, -1)

    def waveform(self, raw: Tensor) -> tuple[Tensor, float] | None:
        """Convert `raw` to audio for playback, or return None if the sensor has no audio.

        Returns:
            Float samples [batch, channels, samples] in [-1, 1], and the sample rate in Hz.
        """
        return None

    @property
    def error_weight(self) -> float:
        """The default loss weight of `error`, which balances sensors of different sizes."""
        return 1.0

    def sensor_name(self, own_name: str) -> str:
        """Return the name of the sensor that this modality reads, by default `own_name`."""
        return self.config.sensor_name(own_name)

    def part_of(self, readings: Tensor) -> Tensor:
        """Apply `config.slice` to full observations [batch, ...], for `check` and `features`."""
        index = parse_index(self.config.slice)
        part = readings[slice(None), *index] if index else readings
        if part.shape[1:] != self.sensor.shape:
            raise InputError(
                f"{type(self).__name__} was built for {self.sensor}, but got the shape "
                f"{list(part.shape[1:])}. Build it with config.part_of(sensor_spec)."
            )
        return part.contiguous()

    def require_finite(self, raw: Tensor, name: str, recording: bool = False) -> None:
        """Raise PluginError for `name` unless `is_finite`, or `is_recordable`, accepts `raw`."""
        is_accepted = self.is_recordable if recording else self.is_finite
        if raw.is_floating_point() and not is_accepted(raw).all():
            raise PluginError(
                f"The world returned NaN or infinity for the sensor {self.sensor_name(name)!r}, "
                f"which the modality {name!r} does not accept. Fix the env."
            )

    @property
    def raw_dtype(self) -> torch.dtype:
        """The sensor's dtype, as a torch dtype."""
        dtype: torch.dtype = getattr(torch, self.sensor.dtype)
        return dtype

    def blank_feature(self) -> Tensor:
        """Return the CPU features of an all-zero observation, as a shape and dtype template."""
        raw = torch.zeros(1, *self.sensor.shape, dtype=self.raw_dtype)
        reference = next(self.buffers(), raw)
        return self.features(raw.to(reference.device))[0].cpu()

    def compute_scaled_shape(self) -> torch.Size:
        """Return the shape of one sample's frame stack after `scale`."""
        template = self.blank_feature().to(next(self.buffers(), torch.empty(0)).device)
        return self.scale(template.expand(1, self.config.stack, *template.shape)).shape[1:]

    def dense_trunk(self, inputs: int) -> tuple[nn.Module, int]:
        """Build the `config.hidden` MLP on `inputs` flattened values. Return it and its width."""
        config = self.config
        network = MLP(inputs, config.hidden, norm=config.norm, activation=config.activation)
        return nn.Sequential(nn.Flatten(), network), network.width

    def dense_decoder(self, latent_dim: int, outputs: int) -> nn.Module:
        """Build the `config.decoder_hidden` MLP from `latent_dim` to `outputs` values."""
        config, hidden = self.config, self.config.decoder_hidden
        return MLP(latent_dim, hidden, outputs, norm=config.norm, activation=config.activation)
