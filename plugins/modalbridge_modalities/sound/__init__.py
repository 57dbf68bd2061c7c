"""The `sound` modality."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field

import modalbridge as mb

MAX_BINS, DEFAULT_BANDS = 256, 48
# Wider integer dtypes usually hold 16-bit or 24-bit samples, so they imply no range.
_RANGES = {"uint8": (0, 2**8), "int8": (-(2**7), 2**7), "int16": (-(2**15), 2**15)}
_INT32_MAX = 2**31 - 1


class SoundConfig(mb.ModalityConfig):
    """Waveforms with any channel count and sample rate, as one spectrum per env step."""

    hidden: mb.Layers = Field(
        default=[512, 512, 512], description="Widths of the trunk's dense layers."
    )
    sample_rate: float | None = Field(
        default=None, gt=0, le=1e9, description="Sample rate in hertz, if the sensor declares none."
    )
    layout: Literal["CS", "SC"] = Field(
        default="CS", description="Axis order of a 2-D observation: channels, samples."
    )
    range: list[float] | None = Field(
        default=None,
        min_length=2,
        max_length=2,
        description="Minimum and maximum sample value; silence is the midpoint. Defaults to the "
        "sensor's bounds, or an 8-bit or 16-bit dtype's range.",
    )
    auto_range: bool = Field(
        default=True,
        description="Without `range`, fit the full scale of float and wider integer samples to the "
        "data. If false, unbounded floats span [-1, 1].",
    )
    max_frequency: float | None = Field(
        default=None,
        gt=0,
        description="In hertz. Defaults to the sensor's bandwidth, or half its sample rate.",
    )
    bands: int | None = Field(
        default=None,
        ge=1,
        le=MAX_BINS,
        description=f"Number of mel bands. Defaults to {DEFAULT_BANDS} above {MAX_BINS} DFT bins.",
    )
    phase: bool = Field(
        default=True, description="Include phase in the features, unless mel bands are used."
    )
    floor_db: float = Field(
        default=-80, ge=-200, le=0, description="Noise floor, in dB relative to full scale."
    )

    saved_defaults: ClassVar[Mapping[str, Any]] = {"auto_range": False}

    def check(self, sensor: mb.SensorSpec) -> None:
        """Raise SettingError if `sensor` is not a waveform that these settings can process."""
        if sensor.text or len(sensor.shape) not in (1, 2):
            raise mb.SettingError(
                "type", f"the sensor is {sensor}, not a waveform. Choose another type."
            )
        channels, samples = self.get_shape(sensor)
        lowest = self.get_sample_rate(sensor) / samples
        if channels > samples:
            raise mb.SettingError(
                "layout", f"{sensor} would have {channels:,} channels. Use the other layout."
            )
        if self.get_max_frequency(sensor) < lowest:
            raise mb.SettingError(
                "max_frequency", f"it excludes every DFT bin. Set at least {lowest + 0.5:.0f}."
            )
        self.get_range(sensor)

    def fits_range(self, sensor: mb.SensorSpec) -> bool:
        """Return whether the full scale of `sensor` is fitted to the data."""
        return self.auto_range and not self.range and sensor.dtype not in _RANGES

    def get_range(self, sensor: mb.SensorSpec) -> tuple[float, float] | None:
        """Return the minimum and maximum sample value, or None if only the data define them."""
        is_float = sensor.dtype.startswith("float")
        if self.range:
            low, high = self.range
            if low >= high:
                raise mb.SettingError("range", f"{self.range} must be in increasing order.")
            return low, high
        if sensor.low is not None and sensor.high is not None:
            # A Box with bounds at the limits of a wide integer dtype is unbounded.
            unbounded = not is_float and max(-sensor.low, sensor.high) >= _INT32_MAX
            if not unbounded:
                return sensor.low, sensor.high
        if self.fits_range(sensor):
            return None
        if is_float:
            return -1, 1
        if sensor.dtype not in _RANGES:
            raise mb.SettingError(
                "range",
                f"the full scale of {sensor} is unknown. Set this key, such as [-32768, 32767] "
                "for 16-bit samples.",
            )
        return _RANGES[sensor.dtype]

    def get_shape(self, sensor: mb.SensorSpec) -> tuple[int, int]:
        """Return the (channels, samples) of one observation of `sensor`."""
        first, *second = sensor.shape
        if not second:
            return 1, first
        return (first, second[0]) if self.layout == "CS" else (second[0], first)

    def get_sample_rate(self, sensor: mb.SensorSpec) -> float:
        """Return the sample rate in hertz, from `sensor` or else from `sample_rate`."""
        if (sample_rate := sensor.sample_rate or self.sample_rate) is None:
            raise mb.SettingError(
                "sample_rate", f"{sensor} has no sample rate. If it is a waveform, set this key."
            )
        if self.sample_rate not in (None, sample_rate):
            raise mb.SettingError("sample_rate", f"the sensor's is {sample_rate:g}. Remove it.")
        return sample_rate

    def get_max_frequency(self, sensor: mb.SensorSpec) -> float:
        """Return the highest frequency of `sensor` to keep, in hertz."""
        nyquist = self.get_sample_rate(sensor) / 2
        return min(self.max_frequency or sensor.bandwidth or nyquist, nyquist)

    def count_bins(self, sensor: mb.SensorSpec, samples: int) -> int:
        """Count the DFT bins of a window of `samples`, up to the maximum frequency."""
        return int(self.get_max_frequency(sensor) * samples / self.get_sample_rate(sensor)) + 1

    def get_band_count(self, sensor: mb.SensorSpec) -> int | None:
        """Return the number of mel bands for `sensor`, or None to use the DFT bins directly."""
        too_many_bins = self.count_bins(sensor, self.get_shape(sensor)[1]) > MAX_BINS
        return self.bands or (DEFAULT_BANDS if too_many_bins else None)


@mb.hookimpl
def register_modalities(register: mb.Register) -> None:
    """Register the `sound` modality."""
    register("sound", SoundConfig, f"{__name__}.modality:Sound")
