"""The `gmc` encoder."""

from pydantic import Field

import modalbridge as mb

from ..config import ContrastConfig, Temperature


class GMCConfig(ContrastConfig):
    """Geometric multimodal contrast: aligns each modality's latent with a joint encoder's."""

    temperature: Temperature = 0.3
    common_dim: mb.Width = Field(default=64, description="Output size of each base encoder.")
    head_hidden: mb.Layers = Field(default=[128], description="Hidden widths of the shared head.")


@mb.hookimpl
def register_encoders(register: mb.Register) -> None:
    """Register the `gmc` encoder."""
    register("gmc", GMCConfig, f"{__name__}.encoder:GMC")
