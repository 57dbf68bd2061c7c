"""Decoder training on a frozen latent, for encoders that have no decoders."""

from functools import partial

from torch import Tensor

from ..data.batch import Batch
from ..data.pairs import Pairs
from ..inference.perception import Perception
from ..monitoring.metrics import Callback
from ..monitoring.monitor import SILENT, Monitor
from ..nn.freezing import disable_gradients, restore_gradients, set_training_mode
from ..nn.optimizers import Group
from ..utils.errors import InputError
from .supervised import SupervisedTrainer, build_pair_objective, use_training_context


def fit_decoders(
    perception: Perception,
    pairs: Pairs,
    steps: int,
    *,
    device: str = "auto",
    seed: int = 0,
    monitor: Monitor = SILENT,
    callback: Callback | None = None,
) -> None:
    """Train `perception.decoders` in place on `pairs` for `steps` gradient steps.

    Each sample reconstructs all its modalities from the latent of a random subset of them.
    The encoder does not change. The keyword arguments are as in `train_encoder`.

    Raises:
        InputError: If the encoder has its own decoders, or `steps` is below 1.
    """
    monitor = monitor.with_callback(callback, "decoders", seed)
    encoder, decoders = perception.encoder, perception.decoders
    if encoder.decodes:
        raise InputError(f"{type(encoder).__name__} already has decoders. Use mb.generate.")
    if steps < 1:
        raise InputError(f"steps must be at least 1, got {steps}.")

    def compute_error(name: str, latents: Tensor, frames: Tensor) -> Tensor:
        modality = encoder.modalities[name]
        return modality.error_weight * modality.error(decoders[name](latents), frames)

    def compute_losses(batch: Batch) -> dict[str, Tensor]:
        latents = encoder.latent(batch.drop_random_modalities(0.5))
        return {
            f"decoders/{name}": encoder.on_present(
                partial(compute_error, name), batch.present[name], latents, batch.readings[name]
            ).mean()
            for name in batch.names
        }

    config = encoder.config.model_copy(update={"steps": steps, "schedule": "decay"})
    with use_training_context(device, seed, 2, perception) as (torch_device, rng):
        restore_gradients(decoders)
        groups = [Group(list(set_training_mode(decoders).parameters()))]
        try:
            trainer = SupervisedTrainer("decoders", decoders, groups, config, "decoders/loss")
            objective = build_pair_objective(compute_losses, encoder, pairs.to(torch_device), rng)
            trainer.train(objective, monitor)
        finally:
            disable_gradients(decoders.eval())
