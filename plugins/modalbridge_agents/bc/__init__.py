"""The `bc` agent."""

from typing import Literal

from pydantic import Field

import modalbridge as mb


class BCConfig(mb.StudentConfig):
    """Behavior cloning: an actor that learns from action labels instead of rewards."""

    hidden: mb.Layers = Field(default=[256, 256], description="Hidden layer sizes of the actor.")
    norm: Literal["layer", "none"] = Field(default="layer", description="Hidden layer norm.")
    activation: mb.Activation = Field(default="silu", description="Hidden layer activation.")
    chunk_decay: float = Field(
        default=1, gt=0, le=1, description="Factor by which the loss weight falls per chunk step."
    )
    normalize_errors: bool = Field(
        default=True,
        description="Measure each continuous action's error relative to its range. If false, in "
        "its own unit, which suits actions that share one, such as joint angles.",
    )

    actor_keys = frozenset({"hidden", "norm", "activation", "chunk"})


@mb.hookimpl
def register_agents(register: mb.Register) -> None:
    """Register the `bc` agent."""
    register("bc", BCConfig, f"{__name__}.agent:BC")
