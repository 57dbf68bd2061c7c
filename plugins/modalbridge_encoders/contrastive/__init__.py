"""The `contrastive` encoder."""

from collections.abc import Collection

import modalbridge as mb

from ..config import ContrastConfig


class ContrastiveConfig(ContrastConfig):
    """InfoNCE between the L2-normalized latents of every pair of modalities."""

    def check(self, modalities: Collection[str]) -> None:
        """Raise SettingError if there are fewer than two `modalities`."""
        if len(modalities) < 2:
            raise mb.SettingError("type", "this encoder needs 2 or more modalities. Add one.")


@mb.hookimpl
def register_encoders(register: mb.Register) -> None:
    """Register the `contrastive` encoder."""
    register("contrastive", ContrastiveConfig, f"{__name__}.encoder:Contrastive")
