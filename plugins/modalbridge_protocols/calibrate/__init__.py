"""The `calibrate` protocol."""

from collections.abc import Collection

from pydantic import Field

import modalbridge as mb

from ..config import TransferConfig


class CalibrateConfig(TransferConfig):
    """Refit the modalities outside `train` on pairs collected by the policy. Not zero-shot."""

    pairs: int = Field(
        default=200_000, ge=100, le=10**9, description="On-policy env steps to record."
    )
    random_share: float = Field(
        default=0.1, ge=0, le=1, description="Fraction of random actions during recording."
    )
    steps: mb.Steps = Field(default=4_000, description="Gradient steps of the refit.")
    learning_rate: float = Field(
        default=5e-4, gt=0, le=1, description="Peak learning rate of the refit."
    )

    def check(self, modalities: Collection[str]) -> None:
        """Also require that one of `modalities` is outside `train`."""
        super().check(modalities)
        self.check_refit_targets(modalities)


@mb.hookimpl
def register_protocols(register: mb.Register) -> None:
    """Register the `calibrate` protocol."""
    register("calibrate", CalibrateConfig, f"{__name__}.protocol:Calibrate")
