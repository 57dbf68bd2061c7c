"""The `vector` modality."""

from typing import Literal

from pydantic import Field

import modalbridge as mb


class VectorConfig(mb.ModalityConfig):
    """Numeric arrays of any shape, normalized per element; squared-error loss."""

    scaling: Literal["standard", "minmax"] = Field(
        default="standard",
        description="Scale the training data to mean 0 and variance 1, or to the range [0, 1].",
    )
    pooled_axes: int = Field(
        default=0, ge=0, description="Number of leading observation axes that share statistics."
    )

    network_keys = mb.ModalityConfig.network_keys | {"scaling", "pooled_axes"}

    def check(self, sensor: mb.SensorSpec) -> None:
        """Raise SettingError if `pooled_axes` exceeds the number of axes of `sensor`."""
        if self.pooled_axes > len(sensor.shape):
            raise mb.SettingError(
                "pooled_axes", f"the sensor is {sensor}. Set at most {len(sensor.shape)}."
            )


@mb.hookimpl
def register_modalities(register: mb.Register) -> None:
    """Register the `vector` modality."""
    register("vector", VectorConfig, f"{__name__}.modality:Vector")
