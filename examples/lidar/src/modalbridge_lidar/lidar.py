"""A modality for 360-degree range scans with missing returns."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import modalbridge as mb

from . import LidarConfig


class Lidar(mb.Modality):
    """Encodes each beam as a proximity in [0, 1] and a flag for a valid return."""

    config: LidarConfig

    def __init__(self, config: LidarConfig, sensor: mb.SensorSpec) -> None:
        super().__init__(config, sensor)
        self.max_range = config.get_max_range(sensor)
        self.beams = sensor.shape[0]
        self.scaler = mb.Scaler([2, self.beams])

    def features(self, raw: Tensor) -> Tensor:
        """Return [batch, (proximity, returned), beams]. The flag marks missing returns."""
        returned = (raw > 0) & (raw < self.max_range)
        proximity = torch.where(returned, 1 - raw / self.max_range, 0)
        return torch.stack([proximity, returned], dim=1).half()

    def fit(self, features: Tensor) -> None:
        """Fit statistics shared by all beams of `features`, to keep rotation equivariance."""
        std, mean = torch.std_mean(features.float(), dim=(0, 2), correction=0)
        self.scaler.shift.copy_(mean[:, None])
        self.scaler.spread.copy_(std[:, None].clamp(min=0.1))

    def scale(self, frames: Tensor) -> Tensor:
        """Standardize `frames`, and merge stack and channels into [batch, 2 * stack, beams]."""
        scaled: Tensor = self.scaler(frames)
        return scaled.flatten(1, 2)

    def trunk(self) -> tuple[nn.Module, int]:
        """Build a CNN whose circular padding makes the first and last beams adjacent."""
        layers: list[nn.Module] = []
        channels, length = 2 * self.config.stack, self.beams
        for filters in self.config.channels:
            conv = nn.Conv1d(channels, filters, 5, stride=2, padding=2, padding_mode="circular")
            layers += [conv, mb.ACTIVATIONS[self.config.activation]()]
            channels, length = filters, (length + 1) // 2
        dense, width = self.dense_trunk(channels * length)
        return nn.Sequential(*layers, dense), width

    def decoder(self, latent_dim: int) -> nn.Module:
        """Build an MLP from [batch, latent_dim] to [batch, stack, (proximity, logit), beams]."""
        shape = self.config.stack, 2, self.beams
        dense = self.dense_decoder(latent_dim, self.config.stack * 2 * self.beams)
        return nn.Sequential(dense, nn.Unflatten(1, shape))

    def error(self, prediction: Tensor, frames: Tensor) -> Tensor:
        """Return the loss per sample, [batch]. Beams with no return have no range loss."""
        predicted, logit = prediction.float().unbind(dim=2)
        proximity, returned = frames.float().unbind(dim=2)
        range_loss = returned * ((predicted - proximity) / self.scaler.spread[0]).square()
        return_loss = F.binary_cross_entropy_with_logits(logit, returned, reduction="none")
        return (range_loss + return_loss).sum(dim=(1, 2))

    def expected(self, prediction: Tensor) -> Tensor:
        """Convert `prediction` to expected features, [batch, stack, 2, beams]."""
        predicted, logit = prediction.float().unbind(dim=2)
        return torch.stack([predicted * logit.sigmoid(), logit.sigmoid()], dim=2)

    @property
    def error_weight(self) -> float:
        """Loss weight equivalent to 16 standardized features, as in the built-in modalities."""
        return 16 / (self.config.stack * self.beams)
