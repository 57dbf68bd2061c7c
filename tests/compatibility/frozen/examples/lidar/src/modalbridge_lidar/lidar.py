"""A ring of range readings, some of which never came back."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import modalbridge as mb

from . import LidarConfig


class Lidar(mb.Modality):
    config: LidarConfig

    def __init__(self, config: LidarConfig, sensor: mb.SensorSpec) -> None:
        super().__init__(config, sensor)
        self.max_range = config.range_of(sensor)
        self.beams = sensor.shape[0]
        self.scaler = mb.Scaler([2, self.beams])

    def features(self, raw: Tensor) -> Tensor:
        """[rows, (nearness, returned), beams]. A lost beam must not look like a wall at 0."""
        returned = (raw > 0) & (raw < self.max_range)
        nearness = torch.where(returned, 1 - raw / self.max_range, 0)
        return torch.stack([nearness, returned], dim=1).half()

    def fit(self, features: Tensor) -> None:
        """All beams share their statistics, so that a shape looks alike at every bearing."""
        spread, mean = torch.std_mean(features.float(), dim=(0, 2), correction=0)
        self.scaler.shift.copy_(mean[:, None])
        self.scaler.spread.copy_(spread[:, None].clamp(min=0.1))

    def scale(self, frames: Tensor) -> Tensor:
        scaled: Tensor = self.scaler(frames)
        return scaled.flatten(1, 2)

    def trunk(self) -> tuple[nn.Module, int]:
        """Circular padding makes the last beam the first one's neighbour."""
        layers: list[nn.Module] = []
        channels, length = 2 * self.config.stack, self.beams
        for wider in self.config.channels:
            ring = nn.Conv1d(channels, wider, 5, stride=2, padding=2, padding_mode="circular")
            layers += [ring, mb.ACTIVATIONS[self.config.activation]()]
            channels, length = wider, (length + 1) // 2
        dense, width = self.dense_trunk(channels * length)
        return nn.Sequential(*layers, dense), width

    def decoder(self, latent_dim: int) -> nn.Module:
        """For each beam: its nearness if it returns, and the logit that it does."""
        shape = self.config.stack, 2, self.beams
        dense = self.dense_decoder(latent_dim, self.config.stack * 2 * self.beams)
        return nn.Sequential(dense, nn.Unflatten(1, shape))

    def error(self, prediction: Tensor, frames: Tensor) -> Tensor:
        """A beam with no return says nothing of the range, so only its silence is scored."""
        guess, logit = prediction.float().unbind(dim=2)
        nearness, returned = frames.float().unbind(dim=2)
        ranging = returned * ((guess - nearness) / self.scaler.spread[0]).square()
        returning = F.binary_cross_entropy_with_logits(logit, returned, reduction="none")
        return (ranging + returning).sum(dim=(1, 2))

    def expected(self, prediction: Tensor) -> Tensor:
        guess, logit = prediction.float().unbind(dim=2)
        return torch.stack([guess * logit.sigmoid(), logit.sigmoid()], dim=2)

    @property
    def error_weight(self) -> float:
        """As much as 16 standardised numbers, like the built-in modalities."""
        return 16 / (self.config.stack * self.beams)
