"""The `grid` modality."""

import math

from pydantic import Field

import modalbridge as mb

MAX_CATEGORIES, MAX_INPUTS = 4096, 1_000_000


class GridConfig(mb.ModalityConfig):
    """Integer category codes of any shape, including scalars, one-hot encoded."""

    categories: int | None = Field(
        default=None,
        ge=2,
        le=MAX_CATEGORIES,
        description="Number of codes, from the sensor's lower bound. Defaults to its range.",
    )

    def check(self, sensor: mb.SensorSpec) -> None:
        """Raise SettingError unless `sensor` has integer codes and at most MAX_INPUTS inputs."""
        if sensor.dtype.startswith("float") or sensor.text or sensor.sample_rate:
            raise mb.SettingError(
                "type", f"the sensor is {sensor}, not integer codes. Choose another type."
            )
        if (inputs := len(self.get_codes(sensor)) * math.prod(sensor.shape)) > MAX_INPUTS:
            raise mb.SettingError(
                "categories",
                f"{sensor} needs {inputs:,} one-hot inputs, over the limit of {MAX_INPUTS:,}. "
                "Lower this key, or set `slice`.",
            )

    def get_codes(self, sensor: mb.SensorSpec) -> range:
        """Return the range of valid codes, from `categories` or the bounds of `sensor`."""
        low = int(sensor.low or 0)
        high = 1 if sensor.dtype == "bool" else sensor.high
        if self.categories is None and (high is None or high - low >= MAX_CATEGORIES):
            raise mb.SettingError("categories", f"{sensor} has too wide a range. Set this key.")
        return range(low, low + self.categories if self.categories else int(high or 0) + 1)


@mb.hookimpl
def register_modalities(register: mb.Register) -> None:
    """Register the `grid` modality."""
    register("grid", GridConfig, f"{__name__}.modality:Grid")
