"""The `mvae` encoder."""

from pydantic import Field

import modalbridge as mb

from ..config import VariationalConfig


class MVAEConfig(VariationalConfig):
    """Multimodal VAE: a product of experts, trained on all modalities and on each alone."""

    random_subsets: int = Field(
        default=0, ge=0, le=64, description="Extra subsets of intermediate size per sample."
    )


@mb.hookimpl
def register_encoders(register: mb.Register) -> None:
    """Register the `mvae` encoder."""
    register("mvae", MVAEConfig, f"{__name__}.encoder:MVAE")
