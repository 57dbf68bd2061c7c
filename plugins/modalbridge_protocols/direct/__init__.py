"""The `direct` protocol."""

from typing import ClassVar

import modalbridge as mb


class DirectConfig(mb.ProtocolConfig):
    """Baseline without a shared latent: train and evaluate on the same raw modalities."""

    uses_encoder: ClassVar[bool | None] = False


@mb.hookimpl
def register_protocols(register: mb.Register) -> None:
    """Register the `direct` protocol."""
    register("direct", DirectConfig, f"{__name__}.protocol:Direct")
