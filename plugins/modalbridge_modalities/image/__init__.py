"""The `image` modality."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, field_validator

import modalbridge as mb

Side = Annotated[int, Field(ge=1, le=4096)]


class Convolution(mb.Config):
    """Settings of one convolutional layer."""

    channels: mb.Width = Field(description="Number of output channels.")
    kernel: int = Field(ge=1, le=64, description="Side of the square kernel.")
    stride: int = Field(default=1, ge=1, le=64, description="Stride, in pixels.")
    padding: int = Field(default=0, ge=0, le=64, description="Zero padding on each side.")
    batch_norm: bool = Field(default=False, description="Add batch normalization in the trunk.")

    def compute_output_size(self, size: int) -> int:
        """Return the output length along an axis of `size` input pixels."""
        return (size + 2 * self.padding - self.kernel) // self.stride + 1


class ImageConfig(mb.ModalityConfig):
    """Color, depth or thermal images of any dtype and range, resized with antialiasing."""

    hidden: mb.Layers = Field(default=[512, 256], description="Widths of the trunk's dense layers.")
    decoder_hidden: mb.Layers = Field(
        default=[256, 512], description="Widths of the decoder's dense layers."
    )
    size: Side | tuple[Side, Side] = Field(
        default=20, description="Maximum length of the longer side, or [height, width]."
    )
    layout: Literal["HW", "HWC", "CHW"] = Field(
        default="HW", description="Axis order of an observation: height, width, channels."
    )
    bgr: bool = Field(default=False, description="The channel order is blue, green, red.")
    logged_bgr: bool | None = Field(
        default=None, description="`bgr` for the images in `data.path`, if it differs."
    )
    white: float | None = Field(
        default=None,
        gt=0,
        description="Maximum valid pixel value. Defaults to the sensor's upper bound, if any.",
    )
    quantize: bool = Field(
        default=False,
        description="Store 8 bits from 0 to `white`, as for uint8: smaller, but masks no holes.",
    )
    standardise: bool = Field(
        default=True, description="Standardize each pixel. If false, scale pixels to [0, 1]."
    )
    convolutions: list[Convolution] = Field(
        default=[], max_length=16, description="Before the dense layers; mirrored in the decoder."
    )
    random_shift: int = Field(
        default=0,
        ge=0,
        le=64,
        description="In training, shift the resized image by up to this many pixels.",
    )

    color_jitter: float = Field(
        default=0,
        ge=0,
        le=1,
        description="In training, the standard deviation of random changes to contrast and to "
        "each channel's level, relative to the image's contrast.",
    )

    network_keys = mb.ModalityConfig.network_keys | {"convolutions", "standardise"}
    network_keys |= {"random_shift", "color_jitter"}
    saved_defaults: ClassVar[Mapping[str, Any]] = {"quantize": True}

    @field_validator("size", mode="wrap")
    @classmethod
    def _validate_size(cls, value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(tuple(value) if isinstance(value, list) else value)
        except ValidationError:
            raise ValueError("must be an integer from 1 to 4096, or a list of two") from None

    def check(self, sensor: mb.SensorSpec) -> None:
        """Raise SettingError if `sensor` is not an image that these settings can process."""
        if sensor.sample_rate is not None or len(sensor.shape) not in (2, 3):
            raise mb.SettingError(
                "type", f"the sensor is {sensor}, not an image. Choose another type."
            )
        if len(sensor.shape) != len(self.layout):
            layouts = '"HW"' if len(sensor.shape) == 2 else '"HWC" or "CHW"'
            raise mb.SettingError("layout", f"the sensor is {sensor}. Set this key to {layouts}.")
        channels = self.compute_shapes(sensor)[0][0]
        for key in ["layout"] * (channels > 4) + ["bgr", "logged_bgr"] * (channels != 3):
            if getattr(self, key):
                raise mb.SettingError(
                    key, f"{sensor} would have {channels} channel(s). Fix this key."
                )
        if self.quantize and self.get_white_level(sensor) is None:
            raise mb.SettingError("white", f"`quantize` needs the range of {sensor}. Set this key.")
        for index, (_, *sides) in enumerate(self.compute_shapes(sensor)[1:]):
            if min(sides) < 1:
                raise mb.SettingError(
                    f"convolutions.{index}",
                    "the kernel is larger than its input. Lower `kernel`, or raise `size`.",
                )

    def find_batch_norm_key(self) -> str | None:
        """Return the first key that adds batch normalization to the trunk, or None."""
        keys = (
            f"convolutions.{i}.batch_norm" for i, x in enumerate(self.convolutions) if x.batch_norm
        )
        return next(keys, super().find_batch_norm_key())

    def get_white_level(self, sensor: mb.SensorSpec) -> float | None:
        """Return the maximum pixel value, from `white` or else from `sensor`, or None."""
        return self.white or sensor.high or (255 if sensor.dtype == "uint8" else None)

    def compute_shapes(self, sensor: mb.SensorSpec) -> list[tuple[int, int, int]]:
        """List (channels, height, width) of `sensor` after resizing and after each convolution."""
        axes = dict(zip(self.layout, sensor.shape, strict=True))
        if isinstance(self.size, int):
            scale = min(self.size / max(axes["H"], axes["W"]), 1)
            height, width = (max(round(axes[side] * scale), 1) for side in "HW")
        else:
            height, width = min(self.size[0], axes["H"]), min(self.size[1], axes["W"])
        sizes = [(axes.get("C", 1), height, width)]
        for layer in self.convolutions:
            height, width = layer.compute_output_size(height), layer.compute_output_size(width)
            sizes.append((layer.channels, height, width))
        return sizes


@mb.hookimpl
def register_modalities(register: mb.Register) -> None:
    """Register the `image` modality."""
    register("image", ImageConfig, f"{__name__}.modality:Image")
