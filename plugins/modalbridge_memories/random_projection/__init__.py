"""The `random_projection` memory."""

import modalbridge as mb

from ..config import ProjectionConfig


class RandomProjectionConfig(ProjectionConfig):
    """Baseline for PBL: predicts an observation embedding with fixed random weights."""


@mb.hookimpl
def register_memories(register: mb.Register) -> None:
    """Register the `random_projection` memory."""
    target = "modalbridge_memories.projection:Projection"
    register("random_projection", RandomProjectionConfig, target)
