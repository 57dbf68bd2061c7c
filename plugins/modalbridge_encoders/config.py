"""Config base classes and validation shared by the encoders."""

from collections.abc import Collection
from typing import Annotated, ClassVar

from pydantic import Field

import modalbridge as mb

Weight = Annotated[float, Field(ge=0, le=1e9)]
_TEMPERATURE_DESCRIPTION = "Softmax temperature. Lower values emphasize hard negatives."
Temperature = Annotated[float, Field(ge=0.001, le=100, description=_TEMPERATURE_DESCRIPTION)]

# The limit for encoders that compute the product of experts of every subset.
MAX_MODALITIES = 10


class VariationalConfig(mb.EncoderConfig):
    """Settings shared by the VAE encoders."""

    beta: Weight = Field(default=0.001, description="Weight of each posterior's KL to the prior.")
    ramp: float = Field(
        default=0,
        ge=0,
        le=1,
        description="Fraction of training over which the latent's KL to the prior is annealed in.",
    )
    weights: dict[str, Weight] = Field(
        default={},
        description="Reconstruction loss weight by modality. The default normalizes for size.",
    )

    max_modalities: ClassVar[int | None] = None
    """The limit of an encoder that enumerates all subsets of the modalities."""

    def check(self, modalities: Collection[str]) -> None:
        """Raise SettingError for unknown keys of `weights`, or over `max_modalities`."""
        check_keys("weights", self.weights, modalities)
        if (limit := self.max_modalities) and (count := len(modalities)) > limit:
            raise mb.SettingError(
                "type",
                f"this encoder enumerates all {2**count - 1:,} subsets of {count} modalities. Use "
                f'at most {limit} modalities, or "mvae" or "gmc", whose cost is linear.',
            )


class ContrastConfig(mb.EncoderConfig):
    """Settings shared by the contrastive encoders."""

    batch_size: int = Field(
        default=256, ge=2, le=16_384, description="Samples per step, each a negative for the rest."
    )
    temperature: Temperature = 0.1


def check_keys(key: str, names: Collection[str], modalities: Collection[str]) -> None:
    """Raise SettingError under recipe key `key` if any of `names` is not in `modalities`."""
    for name in names:
        if name not in modalities:
            hint = mb.suggest_name(name, modalities)
            raise mb.SettingError(f"{key}.{name}", f"unknown modality. {hint}")
