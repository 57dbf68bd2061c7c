"""The `mmvae` encoder."""

from pydantic import Field

import modalbridge as mb

from ..config import VariationalConfig


class MMVAEConfig(VariationalConfig):
    """Mixture-of-experts VAE: every modality is decoded from every modality's posterior."""

    samples: int = Field(default=1, ge=1, le=100, description="Importance samples per posterior.")


@mb.hookimpl
def register_encoders(register: mb.Register) -> None:
    """Register the `mmvae` encoder."""
    register("mmvae", MMVAEConfig, f"{__name__}.encoder:MMVAE")
