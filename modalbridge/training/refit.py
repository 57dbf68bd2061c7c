"""Fine-tuning that aligns other modalities' latents with those that a policy is trained on."""

from collections.abc import Collection, Iterable
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor, nn

from ..data.batch import Batch, where_present
from ..data.pairs import Pairs
from ..inference.perception import Perception
from ..interfaces.encoder import MultimodalEncoder
from ..monitoring.metrics import Callback
from ..monitoring.monitor import SILENT, Monitor
from ..nn.freezing import disable_gradients, restore_gradients
from ..nn.optimizers import Group
from ..utils.errors import InputError
from .latent_check import check_latent
from .supervised import SupervisedTrainer, build_pair_objective, use_training_context


def refit(
    perception: Perception,
    pairs: Pairs,
    anchor: Collection[str],
    steps: int,
    learning_rate: float,
    *,
    device: str = "auto",
    seed: int = 0,
    monitor: Monitor = SILENT,
    callback: Callback | None = None,
) -> Perception:
    """Return a copy of `perception` with each other modality's latent regressed on `anchor`'s.

    The loss is the mean squared error after whitening, which is the agent's input space. The
    whitening, and every parameter that the latent of `anchor` depends on, stay frozen.

    Args:
        perception: The trained encoder, which is not modified.
        pairs: The training data.
        anchor: The modalities whose joint latent is the regression target.
        steps: Number of gradient steps.
        learning_rate: Peak of the warm-up and decay schedule.
        device: Training device: "auto", "cpu" or a CUDA device.
        seed: Seed of all random draws.
        monitor: Receives progress and metrics, and saves checkpoints.
        callback: Receives each `MetricsEvent`, and stops the stage by returning False.
    """
    monitor = monitor.with_callback(callback, "refit", seed)
    perception.get_sensor_names(anchor)
    perception = deepcopy(perception)
    encoder = perception.encoder
    anchor = [name for name in anchor if name not in perception.context]
    others = [name for name in perception.shared_modalities if name not in anchor]

    def compute_losses(batch: Batch) -> dict[str, Tensor]:
        # Samples that lack a modality are zero-filled, encoded, and masked out of the loss.
        filled = {m: where_present(batch.present[m], x) for m, x in batch.readings.items()}
        complete = Batch.complete(filled)
        target, terms = perception.whitening(encoder.latent(complete.only(*anchor))), {}
        for name in others:
            error = perception.whitening(encoder.latent(complete.only(name))) - target
            present = batch.has_all([name, *anchor])
            terms[f"refit/{name}"] = (error.square().mean(dim=-1) * present).mean()
        return terms

    overrides = {"steps": steps, "learning_rate": learning_rate, "schedule": "decay"}
    config = encoder.config.model_copy(update=overrides)
    with use_training_context(device, seed, 3, perception) as (torch_device, rng):
        device_pairs = pairs.to(torch_device)
        first = device_pairs.batch(np.zeros((1, 1), np.int64), encoder.stacks)
        sample = Batch.complete(first.readings)
        frozen = _find_used_parameters(encoder, sample, [anchor, *([name] for name in anchor)])
        trainable = _find_used_parameters(encoder, sample, [[name] for name in others]) - frozen
        if not trainable:
            raise InputError(
                f"Cannot refit: anchor={sorted(anchor)} uses every encoder parameter that is not "
                "frozen. Give the other modalities trainable layers, or skip the refit."
            )
        groups = [Group([p.requires_grad_() for p in encoder.parameters() if p in trainable])]
        trainer = SupervisedTrainer("refit", encoder, groups, config, "refit/loss")
        trainer.train(build_pair_objective(compute_losses, encoder, device_pairs, rng), monitor)
    perception.requires_grad_(False)
    perception.check = check_latent(perception, pairs)
    return perception


def _find_used_parameters(
    encoder: MultimodalEncoder, batch: Batch, subsets: Iterable[Collection[str]]
) -> set[nn.Parameter]:
    """Return the trainable parameters of `encoder` that any latent of `subsets` depends on."""
    parameters, used = restore_gradients(encoder), set()
    for subset in subsets:
        latent = encoder.latent(batch.only(*subset))
        if latent.requires_grad:
            gradients = torch.autograd.grad(latent.sum(), parameters, allow_unused=True)
            used |= {p for p, grad in zip(parameters, gradients, strict=True) if grad is not None}
    disable_gradients(encoder)
    return used
