"""Config base classes and validation shared by the memories."""

from typing import Annotated

from pydantic import Field

import modalbridge as mb

Weight = Annotated[float, Field(ge=0, le=1e9)]


class RecurrentConfig(mb.MemoryConfig):
    """Settings of the GRU that every built-in memory uses."""

    size: mb.Width = Field(default=128, description="Size of the recurrent state.")
    skip: bool = Field(
        default=False, description="Append the current features to the state that the agent sees."
    )


class AuxiliaryConfig(RecurrentConfig):
    """Settings of a memory with auxiliary losses."""

    weight: Weight = Field(default=1, description="Auxiliary loss weight. The agent's is 1.")

    has_losses = True


class PredictiveConfig(AuxiliaryConfig):
    """Settings of a memory that predicts future agent steps."""

    horizon: int = Field(default=20, ge=1, le=1000, description="Maximum horizon, in agent steps.")
    sampled_times: int = Field(
        default=6, ge=1, le=10_000, description="Prediction start times sampled per batch."
    )
    sampled_horizons: int = Field(
        default=2, ge=1, le=1000, description="Prediction horizons sampled per batch."
    )

    @property
    def reach(self) -> int:
        """The number of future agent steps that the losses use."""
        return self.horizon


class LatentConfig(PredictiveConfig):
    """Settings of a memory that predicts observation embeddings."""

    latent_dim: mb.Width = Field(default=64, description="Size of the observation embedding.")
    hidden: mb.Layers = Field(default=[128, 128], description="Hidden widths of each predictor.")


class ProjectionConfig(LatentConfig):
    """Settings of a memory that regresses onto observation embeddings."""

    normalise: bool = Field(
        default=True, description="L2-normalize embeddings, and penalize norms far from 1."
    )


def require_raw_sensors(sensors: object) -> None:
    """Raise SettingError if `sensors` is empty, as it is when the recipe has an encoder."""
    if not sensors:
        raise mb.SettingError(
            "type", 'this memory needs raw observations. Remove [encoder], or use "pbl" or "cpc".'
        )
