"""The `pbl` memory."""

from pydantic import Field

import modalbridge as mb

from ..config import ProjectionConfig


class PBLConfig(ProjectionConfig):
    """Prediction of bootstrapped latents: state and observation embedding predict each other."""

    latent_rate: float = Field(
        default=0.01,
        gt=0,
        le=1,
        description="Learning rate scale of the observation embedding. The paper uses 1.",
    )


@mb.hookimpl
def register_memories(register: mb.Register) -> None:
    """Register the `pbl` memory."""
    register("pbl", PBLConfig, "modalbridge_memories.pbl.memory:PBL")
