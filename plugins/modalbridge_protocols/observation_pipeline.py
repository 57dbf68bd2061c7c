"""Shared first stages of the protocols whose encoder is optional."""

from collections.abc import Collection

import modalbridge as mb


def train_observation_pipeline(
    trial: mb.Trial, train: Collection[str]
) -> mb.Stored[mb.Perception | mb.RawSenses]:
    """Train the recipe's encoder, or if it has none, fit the scaling of the `train` modalities."""
    if trial.recipe.encoder:
        return trial.train_encoder()
    return trial.fit_scaling(trial.collect(train))
