"""The configs and the hooks. Every command imports this module, so it leaves torch out."""

from collections.abc import Collection
from typing import ClassVar

from pydantic import Field

import modalbridge as mb

CAMERA_PIXELS = 20


class LidarConfig(mb.ModalityConfig):
    """A ring of ranges. A beam with no return reads 0 or less, or the maximum range or more."""

    max_range: float | None = Field(
        default=None, gt=0, description="In the sensor's unit. By default, its upper bound."
    )
    channels: mb.Layers = Field(default=[16, 16], description="Of each circular convolution.")

    network_keys: ClassVar[frozenset[str]] = mb.ModalityConfig.network_keys | {"channels"}

    def check(self, sensor: mb.SensorSpec) -> None:
        if len(sensor.shape) != 1 or sensor.shape[0] < 8 or sensor.sample_rate is not None:
            raise mb.SettingError(
                "type", f"the sensor gives {sensor}, not 8 or more beams. Choose another type."
            )
        if len(self.channels) >= sensor.shape[0].bit_length():
            raise mb.SettingError("channels", f"each layer halves {sensor}. Give fewer layers.")
        self.range_of(sensor)

    def range_of(self, sensor: mb.SensorSpec) -> float:
        if (limit := self.max_range or sensor.high) is None:
            raise mb.SettingError("max_range", f"the range of {sensor} is unknown. Set this key.")
        return limit


class VICRegConfig(mb.EncoderConfig):
    """Variance, invariance and covariance terms: alignment with no decoder and no negatives."""

    invariance: float = Field(default=10, ge=0, description="Pulls paired latents together.")
    variance: float = Field(default=25, ge=0, description="Keeps each dimension's spread at 1.")
    covariance: float = Field(default=5, ge=0, description="Makes the dimensions differ.")

    def check(self, modalities: Collection[str]) -> None:
        if len(modalities) < 2:
            raise mb.SettingError("type", "one modality has none to be matched with. Add another.")


class RoomConfig(mb.WorldConfig):
    """Drive a robot to the pillar in a round room. Sensors: camera, lidar."""

    beams: int = Field(default=48, ge=8, le=1024, description="Evenly spread around the robot.")
    max_range: float = Field(default=5, gt=0, description="In metres. The room is 6 across.")
    lost_returns: float = Field(default=0.05, ge=0, lt=1, description="Chance that a beam fails.")

    def spec(self) -> mb.WorldSpec:
        camera = mb.SensorSpec(shape=(CAMERA_PIXELS, CAMERA_PIXELS), dtype="uint8")
        lidar = mb.SensorSpec(shape=(self.beams,), dtype="float32", low=0, high=self.max_range)
        return mb.WorldSpec(
            sensors={"camera": camera, "lidar": lidar}, actions=mb.DiscreteActions(count=3)
        )


@mb.hookimpl
def register_modalities(register: mb.Register) -> None:
    register("lidar", LidarConfig, "modalbridge_lidar.lidar:Lidar")


@mb.hookimpl
def register_encoders(register: mb.Register) -> None:
    register("vicreg", VICRegConfig, "modalbridge_lidar.vicreg:VICReg")


@mb.hookimpl
def register_worlds(register: mb.Register) -> None:
    register("room", RoomConfig, "modalbridge_lidar.room:Room")
