"""Numeric arrays."""

from typing import Any

import torch
from torch import Tensor, nn

import modalbridge as mb

from ..numeric import Numeric
from . import VectorConfig


class Vector(Numeric):
    """A modality that uses the observation's values as features.

    As in ROS, a range sensor reports inf for no return, and -inf for an object that is too close.
    """

    config: VectorConfig

    def __init__(self, config: VectorConfig, sensor: mb.SensorSpec) -> None:
        super().__init__(config, sensor, sensor.shape or (1,))
        is_signed_and_bounded = (sensor.low or 0) < 0 and sensor.high is not None
        self._may_be_range = not is_signed_and_bounded
        self.accepts_infinity = nn.Buffer(torch.zeros_like(self.scaler.shift, dtype=torch.bool))
        self.register_load_state_dict_pre_hook(Vector._prepare_load)  # type: ignore[no-untyped-call]

    def is_finite(self, raw: Tensor) -> Tensor:
        """Return a mask [batch] that accepts infinity where `fit` found a possible range."""
        values = raw.reshape(raw.shape[0], -1)
        magnitudes = values.abs()  # Comparing them takes fewer operations than `isfinite`.
        is_accepted = (magnitudes == torch.inf) & self.accepts_infinity.flatten()
        return ((magnitudes < torch.inf) | is_accepted).all(dim=1)

    def is_recordable(self, raw: Tensor) -> Tensor:
        """Return a mask [batch] that accepts infinity if the sensor's bounds allow a range."""
        values = raw.reshape(raw.shape[0], -1)
        return (~values.isnan() if self._may_be_range else values.isfinite()).all(dim=1)

    def features(self, raw: Tensor) -> Tensor:
        """Return `raw` at full precision. A boolean or float16 sensor is cast to float32."""
        values = raw.reshape(raw.shape[0], *self.scaler.shift.shape)
        return values.float() if values.dtype in (torch.bool, torch.float16) else values

    def fit(self, features: Tensor) -> None:
        """Fit the scaler to `features`, and find the elements that can be a range."""
        self.scaler.fit(features, self.config.scaling, pooled_axes=self.config.pooled_axes)
        is_negative = ((features < 0) & ~self.scaler.is_sentinel(features)).any(dim=0)
        is_range = features.isinf().any(dim=0) | ~is_negative
        self.accepts_infinity.copy_(is_range & self._may_be_range)

    def _prepare_load(self, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        """Add the buffer that format-1 files lack. Their policies mask infinity."""
        state.setdefault(f"{prefix}accepts_infinity", torch.zeros_like(self.accepts_infinity))

    def preview(self, feature: Tensor) -> Tensor:
        """Map one `feature` to bar heights in [0, 1], with shape [1, size]."""
        scaled = self.scale(feature).reshape(1, -1)
        return scaled.clamp(0, 1) if self.config.scaling == "minmax" else scaled.sigmoid()
