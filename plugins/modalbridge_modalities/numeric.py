"""Base class of real-valued modalities: MLPs and a squared-error loss."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

import modalbridge as mb

# The default loss weight scales every modality to this many standardized values.
REFERENCE_SIZE = 16


class Numeric(mb.Modality):
    """A modality with real-valued features of `shape`.

    The decoder predicts the first `predicted` entries along axis 0, or all if that is None. The
    scaler is robust only in that case: a spectrum's rare peaks are its signal.
    """

    def __init__(
        self,
        config: mb.ModalityConfig,
        sensor: mb.SensorSpec,
        shape: Sequence[int],
        predicted: int | None = None,
    ) -> None:
        super().__init__(config, sensor)
        self.scaler = mb.Scaler(shape, robust=predicted is None)
        self._predicted = predicted
        self._input_size = config.stack * math.prod(shape)
        self._output_size = self._input_size // shape[0] * (predicted or shape[0])

    def scale(self, frames: Tensor) -> Tensor:
        """Normalize `frames` with the fitted scaler."""
        scaled: Tensor = self.scaler(frames)
        return scaled

    def trunk(self) -> tuple[nn.Module, int]:
        """Build an MLP over the flattened frames, and return it with its output width."""
        return self.dense_trunk(self._input_size)

    def decoder(self, latent_dim: int) -> nn.Module:
        """Build an MLP from `latent_dim` to the predicted, normalized features."""
        return self.dense_decoder(latent_dim, self._output_size)

    def error(self, prediction: Tensor, frames: Tensor) -> Tensor:
        """Compute the squared error of `prediction` against normalized `frames`, as [batch]."""
        scaler, part = self.scaler, slice(self._predicted)
        if scaler.robust:
            target = scaler(frames)
        else:
            target = (frames[:, :, part] - scaler.shift[part]) / scaler.spread[part]
        residuals: Tensor = prediction.float() - target.flatten(1)
        if not scaler.is_affine:
            residuals = residuals.masked_fill(scaler.is_sentinel(frames).flatten(1), 0)
        return residuals.square().sum(dim=1)

    def expected(self, prediction: Tensor) -> Tensor:
        """Denormalize `prediction` to frames, with NaN for features that are not predicted."""
        shift, spread, part = self.scaler.shift, self.scaler.spread, slice(self._predicted)
        scaled = prediction.float().unflatten(1, (self.config.stack, *shift[part].shape))
        if self.scaler.robust:
            return self.scaler.invert(scaled)
        frames = shift.new_full((len(prediction), self.config.stack, *shift.shape), math.nan)
        frames[:, :, part] = scaled * spread[part] + shift[part]
        return frames

    @property
    def error_weight(self) -> float:
        """The default loss weight, inversely proportional to the number of predicted values."""
        return REFERENCE_SIZE / self._output_size
