"""The `mopoe` encoder."""

import modalbridge as mb

from ..config import MAX_MODALITIES, VariationalConfig


class MoPoEConfig(VariationalConfig):
    """Mixture of products of experts: every modality is decoded from every subset."""

    max_modalities = MAX_MODALITIES


@mb.hookimpl
def register_encoders(register: mb.Register) -> None:
    """Register the `mopoe` encoder."""
    register("mopoe", MoPoEConfig, f"{__name__}.encoder:MoPoE")
