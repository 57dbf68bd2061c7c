"""The `cpc` memory."""

from pydantic import Field

import modalbridge as mb

from ..config import LatentConfig


class CPCConfig(LatentConfig):
    """Action-conditional contrastive predictive coding."""

    negatives: int = Field(default=20, ge=1, le=1000, description="Negatives per positive pair.")


@mb.hookimpl
def register_memories(register: mb.Register) -> None:
    """Register the `cpc` memory."""
    register("cpc", CPCConfig, "modalbridge_memories.cpc.memory:CPC")
