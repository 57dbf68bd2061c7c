"""The `released_modality` modality: its settings and its hook."""

from pydantic import Field

import modalbridge as mb


class ReleasedModalityConfig(mb.ModalityConfig):
    """A vector whose values span orders of magnitude, read on a logarithmic scale."""

    knee: float = Field(default=1, gt=0, description="Below this size, values stay linear.")

    def check(self, sensor: mb.SensorSpec) -> None:
        if len(sensor.shape) != 1:
            raise mb.SettingError(
                "type", f"the sensor gives {sensor}, which is no vector. Choose another type."
            )


@mb.hookimpl
def register_modalities(register: mb.Register) -> None:
    target = f"{__name__}.modality:ReleasedModalityModality"
    register("released_modality", ReleasedModalityConfig, target)
