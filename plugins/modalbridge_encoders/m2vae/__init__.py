"""The `m2vae` encoder."""

from typing import Literal

from pydantic import Field

import modalbridge as mb

from ..config import VariationalConfig, Weight


class M2VAEConfig(VariationalConfig):
    """M²VAE: one posterior per subset of modalities, with a KL to each next-smaller subset."""

    alpha: Weight = Field(default=0.1, description="Weight of each KL to a smaller subset.")
    joint_hidden: mb.Layers = Field(
        default=[], description="Hidden widths of each multimodal head."
    )
    subset_weights: Literal["bound", "equal"] = Field(
        default="bound",
        description="`bound` follows the recursive likelihood bound; `equal` weights subsets by 1.",
    )

    max_modalities = 5


@mb.hookimpl
def register_encoders(register: mb.Register) -> None:
    """Register the `m2vae` encoder."""
    register("m2vae", M2VAEConfig, f"{__name__}.encoder:M2VAE")
