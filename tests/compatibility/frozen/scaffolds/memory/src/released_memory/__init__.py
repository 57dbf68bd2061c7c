"""The `released_memory` memory: its settings and its hook."""

from typing import ClassVar

from pydantic import Field

import modalbridge as mb


class ReleasedMemoryConfig(mb.MemoryConfig):
    """A GRU that also learns to predict its next inputs."""

    size: mb.Width = Field(default=64, description="Of the state.")
    weight: float = Field(default=0.1, gt=0, description="Of the prediction, beside the reward.")

    has_losses: ClassVar[bool] = True


@mb.hookimpl
def register_memories(register: mb.Register) -> None:
    target = f"{__name__}.memory:ReleasedMemoryMemory"
    register("released_memory", ReleasedMemoryConfig, target)
