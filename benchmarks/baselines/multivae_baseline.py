"""The MultiVae baseline, with MultiVae's dataset class and trainer."""

# mypy: disable-error-code="import-not-found"

import logging
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import modalbridge as mb
from modalbridge.recipes.builders import build_modalities

from .catalog import EPOCH_BATCHES


def prepare_encoder(recipe: mb.Recipe, seed: int, files: Mapping[str, Path]) -> Callable[[], None]:
    """Return a function that trains MultiVae's version of the encoder on `files["pairs"]`."""
    if (directory := str(files["multivae"])) not in sys.path:
        sys.path.append(directory)
    from multivae.data import MultimodalBaseDataset  # noqa: PLC0415
    from multivae.trainers import BaseTrainer, BaseTrainerConfig  # noqa: PLC0415

    from .multivae_models import build_model  # noqa: PLC0415

    logging.disable(logging.WARNING)

    assert recipe.encoder is not None
    config: Any = recipe.encoder.config
    modalities = build_modalities(recipe, recipe.policy_modalities)
    pairs = mb.Pairs.open(files["pairs"])
    mb.fit_scaling(modalities, pairs, seed=seed)
    batches = min(config.steps, EPOCH_BATCHES)
    indices = np.arange(batches * config.batch_size)[:, None] % len(pairs.training)
    stacks = pairs.batch(indices, {name: m.config.stack for name, m in modalities.items()})
    data = MultimodalBaseDataset({name: x[:, 0] for name, x in stacks.readings.items()})
    model = build_model(recipe.encoder.plugin.name, config, modalities)

    def run_training() -> None:
        with TemporaryDirectory() as temp_directory:
            settings = BaseTrainerConfig(
                output_dir=temp_directory,
                per_device_train_batch_size=config.batch_size,
                num_epochs=config.steps // batches,
                learning_rate=config.learning_rate,
                optimizer_cls="AdamW",
                optimizer_params={
                    "betas": (0.9, config.adam_beta2),
                    "weight_decay": config.weight_decay,
                    "fused": True,
                },
                seed=seed,
                no_cuda=True,
            )
            trainer = BaseTrainer(model, data, training_config=settings)
            trainer.callback_handler.callbacks.clear()  # The progress bar and the metric printer.
            trainer.train()

    return run_training
