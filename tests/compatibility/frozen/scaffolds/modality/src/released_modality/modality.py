"""Raw readings become stored features, and stacks of those, the frames, go to the networks."""

import torch
from torch import Tensor, nn

import modalbridge as mb

from . import ReleasedModalityConfig


class ReleasedModalityModality(mb.Modality):
    config: ReleasedModalityConfig

    def __init__(self, config: ReleasedModalityConfig, sensor: mb.SensorSpec) -> None:
        super().__init__(config, sensor)
        self.scaler = mb.Scaler(sensor.shape)
        self.frames_shape = torch.Size([config.stack, *sensor.shape])

    def features(self, raw: Tensor) -> Tensor:
        return torch.asinh(raw.float() / self.config.knee)

    def fit(self, features: Tensor) -> None:
        self.scaler.fit(features)

    def scale(self, frames: Tensor) -> Tensor:
        return self.scaler(frames)

    def trunk(self) -> tuple[nn.Module, int]:
        return self.dense_trunk(self.frames_shape.numel())

    def decoder(self, latent_dim: int) -> nn.Module:
        return self.dense_decoder(latent_dim, self.frames_shape.numel())

    def error(self, prediction: Tensor, frames: Tensor) -> Tensor:
        return (prediction.float() - self.scale(frames).flatten(1)).square().sum(dim=1)

    def expected(self, prediction: Tensor) -> Tensor:
        scaled = prediction.float().unflatten(1, self.frames_shape)
        return scaled * self.scaler.spread + self.scaler.shift

    @property
    def error_weight(self) -> float:
        """As much as 16 standardised numbers, like the built-in modalities."""
        return 16 / self.frames_shape.numel()
