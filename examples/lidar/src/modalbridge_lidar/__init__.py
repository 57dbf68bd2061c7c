"""Configs and registration hooks. Every command imports this module, so it avoids torch."""

from collections.abc import Collection
from typing import ClassVar

from pydantic import Field

import modalbridge as mb

CAMERA_PIXELS = 20


class LidarConfig(mb.ModalityConfig):
    """A 360-degree range scan. A value <= 0 or >= `max_range` means that a beam has no return."""

    max_range: float | None = Field(
        default=None, gt=0, description="Maximum range in sensor units. Default: sensor's `high`."
    )
    channels: mb.Layers = Field(default=[16, 16], description="Output channels per convolution.")

    network_keys: ClassVar[frozenset[str]] = mb.ModalityConfig.network_keys | {"channels"}

    def check(self, sensor: mb.SensorSpec) -> None:
        """Raise SettingError unless `sensor` is a bounded scan with enough beams."""
        if len(sensor.shape) != 1 or sensor.shape[0] < 8 or sensor.sample_rate is not None:
            raise mb.SettingError(
                "type", f"expected a vector of at least 8 beams, got {sensor}. Use another type."
            )
        if len(self.channels) >= sensor.shape[0].bit_length():
            raise mb.SettingError("channels", f"too many stride-2 layers for {sensor}. Use fewer.")
        self.get_max_range(sensor)

    def get_max_range(self, sensor: mb.SensorSpec) -> float:
        """Return `max_range`, or the upper bound of `sensor` if it is unset."""
        if (limit := self.max_range or sensor.high) is None:
            raise mb.SettingError("max_range", f"{sensor} has no upper bound. Set max_range.")
        return limit


class VICRegConfig(mb.EncoderConfig):
    """Alignment by variance, invariance and covariance losses, without decoders or negatives."""

    invariance: float = Field(default=10, ge=0, description="Weight of the invariance loss.")
    variance: float = Field(default=25, ge=0, description="Weight of the variance loss.")
    covariance: float = Field(default=5, ge=0, description="Weight of the covariance loss.")

    def check(self, modalities: Collection[str]) -> None:
        """Raise SettingError if there are fewer than two `modalities`."""
        if len(modalities) < 2:
            raise mb.SettingError("type", "vicreg requires at least 2 modalities. Add another.")


class RoomConfig(mb.WorldConfig):
    """Drive a robot to the pillar in a circular room 6 m in diameter. Sensors: camera, lidar."""

    beams: int = Field(default=48, ge=8, le=1024, description="Number of evenly spaced beams.")
    max_range: float = Field(default=5, gt=0, description="Lidar range in meters.")
    lost_returns: float = Field(default=0.05, ge=0, lt=1, description="Beam dropout probability.")

    def spec(self) -> mb.WorldSpec:
        """Return the camera and lidar specs, and three discrete actions."""
        camera = mb.SensorSpec(shape=(CAMERA_PIXELS, CAMERA_PIXELS), dtype="uint8")
        lidar = mb.SensorSpec(shape=(self.beams,), dtype="float32", low=0, high=self.max_range)
        return mb.WorldSpec(
            sensors={"camera": camera, "lidar": lidar}, actions=mb.DiscreteActions(count=3)
        )


@mb.hookimpl
def register_modalities(register: mb.Register) -> None:
    """Register the `lidar` modality."""
    register("lidar", LidarConfig, "modalbridge_lidar.lidar:Lidar")


@mb.hookimpl
def register_encoders(register: mb.Register) -> None:
    """Register the `vicreg` encoder."""
    register("vicreg", VICRegConfig, "modalbridge_lidar.vicreg:VICReg")


@mb.hookimpl
def register_worlds(register: mb.Register) -> None:
    """Register the `room` world."""
    register("room", RoomConfig, "modalbridge_lidar.room:Room")
