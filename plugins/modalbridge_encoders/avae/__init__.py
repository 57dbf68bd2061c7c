"""The `avae` encoder."""

from pydantic import Field

import modalbridge as mb

from ..config import VariationalConfig, Weight


class AVAEConfig(VariationalConfig):
    """Associative VAE: one VAE per modality, with posteriors aligned by symmetric KL."""

    alpha: Weight = Field(default=0.03, description="Weight of each pair's symmetric KL.")


@mb.hookimpl
def register_encoders(register: mb.Register) -> None:
    """Register the `avae` encoder."""
    register("avae", AVAEConfig, f"{__name__}.encoder:AVAE")
