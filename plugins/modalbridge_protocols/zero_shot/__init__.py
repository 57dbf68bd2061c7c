"""The `zero_shot` protocol."""

from pydantic import Field

import modalbridge as mb

from ..config import RefitConfig


class ZeroShotConfig(RefitConfig):
    """Train the policy on some modalities, and evaluate it on others without further training."""

    unaligned: bool = Field(
        default=False, description="Also evaluate a control encoder trained on unpaired data."
    )


@mb.hookimpl
def register_protocols(register: mb.Register) -> None:
    """Register the `zero_shot` protocol."""
    register("zero_shot", ZeroShotConfig, f"{__name__}.protocol:ZeroShot")
