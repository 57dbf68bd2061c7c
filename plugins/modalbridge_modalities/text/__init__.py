"""The `text` modality."""

from pydantic import Field

import modalbridge as mb


class TextConfig(mb.ModalityConfig):
    """Short texts such as missions, split into words; the vocabulary is fitted on the data."""

    stack: int = Field(default=1, ge=1, le=64, description="Number of consecutive frames stacked.")
    hidden: mb.Layers = Field(default=[128], description="Widths of the trunk's dense layers.")
    words: int = Field(default=24, ge=1, le=1024, description="Maximum words per text.")
    vocabulary: int = Field(
        default=64, ge=1, le=65_536, description="Vocabulary size. Rarer words share one token."
    )

    network_keys = mb.ModalityConfig.network_keys | {"vocabulary"}

    def check(self, sensor: mb.SensorSpec) -> None:
        """Raise SettingError if `sensor` is not a text sensor."""
        if not (sensor.text and sensor.shape):
            raise mb.SettingError("type", f"the sensor is {sensor}, not text. Choose another type.")


@mb.hookimpl
def register_modalities(register: mb.Register) -> None:
    """Register the `text` modality."""
    register("text", TextConfig, f"{__name__}.modality:Text")
