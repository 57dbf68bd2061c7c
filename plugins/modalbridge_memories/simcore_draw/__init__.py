"""The `simcore_draw` memory."""

from collections.abc import Mapping

from pydantic import Field

import modalbridge as mb

from ..config import PredictiveConfig, Weight, require_raw_sensors


class SimCoreDRAWConfig(PredictiveConfig):
    """Predicts future raw observations with DRAW, an iterative generative model."""

    weight: Weight = Field(default=0.01, description="Auxiliary loss weight. The agent's is 1.")
    draws: int = Field(default=4, ge=2, le=64, description="DRAW steps per prediction.")
    latent_dim: mb.Width = Field(default=16, description="Latent size per DRAW step.")
    draw_size: mb.Width = Field(default=64, description="Size of the encoder and decoder RNNs.")
    kappa: float | None = Field(
        default=None,
        gt=0,
        description="GECO's target reconstruction error, in nats per element. An image's error "
        "never reaches 0. If unset, the weight is fixed.",
    )
    geco_rate: float = Field(default=0.1, gt=0, le=10, description="Step size of GECO's weight.")

    def check(self, sensors: Mapping[str, mb.SensorSpec], actions: mb.ActionSpec) -> None:
        """Raise SettingError if there are no raw `sensors`."""
        require_raw_sensors(sensors)


@mb.hookimpl
def register_memories(register: mb.Register) -> None:
    """Register the `simcore_draw` memory."""
    register("simcore_draw", SimCoreDRAWConfig, f"{__name__}.memory:SimCoreDRAW")
