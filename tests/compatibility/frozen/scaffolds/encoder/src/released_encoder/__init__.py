"""The `released_encoder` encoder: its settings and its hook."""

from pydantic import Field

import modalbridge as mb


class ReleasedEncoderConfig(mb.EncoderConfig):
    """One autoencoder for each modality, with their codes pulled towards their mean."""

    pull: float = Field(default=1, ge=0, description="Weight of each code's distance to the mean.")
    noise: float = Field(default=0.1, ge=0, description="Added to codes, so that none can shrink.")


@mb.hookimpl
def register_encoders(register: mb.Register) -> None:
    target = f"{__name__}.encoder:ReleasedEncoderEncoder"
    register("released_encoder", ReleasedEncoderConfig, target)
