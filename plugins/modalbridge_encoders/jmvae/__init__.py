"""The `jmvae` encoder."""

from pydantic import Field

import modalbridge as mb

from ..config import VariationalConfig, Weight


class JMVAEConfig(VariationalConfig):
    """Joint multimodal VAE: fits each unimodal posterior to a joint encoder's posterior."""

    alpha: Weight = Field(default=0.1, description="Weight of each KL(joint || unimodal).")
    joint_hidden: mb.Layers = Field(default=[256], description="Hidden widths of the joint head.")


@mb.hookimpl
def register_encoders(register: mb.Register) -> None:
    """Register the `jmvae` encoder."""
    register("jmvae", JMVAEConfig, f"{__name__}.encoder:JMVAE")
