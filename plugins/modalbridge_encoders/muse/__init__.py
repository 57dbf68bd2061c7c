"""The `muse` encoder."""

from collections.abc import Collection

from pydantic import Field

import modalbridge as mb

from ..config import MAX_MODALITIES, VariationalConfig, Weight, check_keys


class MUSEConfig(VariationalConfig):
    """MUSE: one VAE per modality, and a top-level product of experts over their codes."""

    code_dim: mb.Width = Field(default=32, description="Size of each modality-specific code.")
    code_dims: dict[str, mb.Width] = Field(default={}, description="`code_dim`, by modality.")
    top_hidden: mb.Layers = Field(
        default=[256, 256], description="Hidden widths of each MLP between a code and the latent."
    )
    gamma: Weight = Field(default=1, description="Weight of each code's reconstruction.")
    gammas: dict[str, Weight] = Field(default={}, description="`gamma`, by modality.")
    alpha: Weight = Field(default=0.1, description="Weight of the symmetric KL to each subset.")
    beta_top: Weight = Field(default=0.001, description="Weight of the latent's KL to the prior.")

    max_modalities = MAX_MODALITIES

    def check(self, modalities: Collection[str]) -> None:
        """Also validate the keys of `code_dims` and `gammas` against `modalities`."""
        super().check(modalities)
        check_keys("code_dims", self.code_dims, modalities)
        check_keys("gammas", self.gammas, modalities)


@mb.hookimpl
def register_encoders(register: mb.Register) -> None:
    """Register the `muse` encoder."""
    register("muse", MUSEConfig, f"{__name__}.encoder:MUSE")
