"""The MLP builder that all agents share."""

import modalbridge as mb

from .config import LearnerConfig


def build_mlp(config: LearnerConfig, inputs: int, outputs: int | None) -> mb.MLP:
    """Build an MLP from `inputs` to `outputs` features. With None it ends at a hidden layer."""
    return mb.MLP(inputs, config.hidden, outputs, norm=config.norm, activation=config.activation)
