"""Feature scaling and encoder training on reward-free pairs."""

import math
from collections.abc import Collection, Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..config.sentinel_codes import is_sentinel_code
from ..data.batch import Batch
from ..data.pairs import Indices, Pairs
from ..inference.perception import Perception
from ..interfaces.encoder import MultimodalEncoder
from ..interfaces.modality import Modality
from ..monitoring.metrics import Callback, MetricAverager
from ..monitoring.monitor import SILENT, Monitor
from ..nn.devices import use_training_device
from ..nn.freezing import restore_gradients, set_training_mode
from ..nn.layers import use_torch_seed
from ..nn.matmul import has_large_layers, select_matmul_backend
from ..nn.optimizers import Group
from ..utils.errors import InputError
from ..utils.seeds import SeedPurpose, derive_seed
from .decoders import fit_decoders
from .feature_ranges import measure_ranges
from .health import fit_health_model
from .latent_check import check_latent
from .projections import fit_projections
from .sentinels import list_robust_scalers
from .supervised import SupervisedTrainer, build_pair_objective

STATISTICS_SAMPLE_SIZE = 20_000
# Pairs that scale to over MAX_SCALED_FEATURE join the sample: at most one per MAX_EXTREME_RATIO.
MAX_SCALED_FEATURE, MAX_EXTREME_RATIO = 200, 10
MAX_DECODER_STEPS = 2_000


def fit_scaling(
    modalities: Mapping[str, Modality], pairs: Pairs, *, seed: int = 0
) -> NDArray[np.int64]:
    """Fit the feature scaling of `modalities` in place, on a sample of the training `pairs`.

    Returns:
        The indices of the sample, at most 20,000, drawn with `seed`.

    Raises:
        InputError: If a modality does not occur in the sample.
    """
    if missing := sorted(set(modalities) - set(pairs.features)):
        raise InputError(f"pairs lacks modalities {missing}. Pass them to collect_pairs.")
    rng = np.random.default_rng([derive_seed(seed, SeedPurpose.ENCODER), 1])
    count = len(pairs.training)
    sample_indices = rng.choice(count, min(count, STATISTICS_SAMPLE_SIZE), replace=False)
    for name, modality in modalities.items():
        if not len(indices := sample_indices[pairs.present[name][sample_indices]]):
            raise InputError(f"{name!r} is absent from the training pairs. Record more data.")
        modality.fit(torch.from_numpy(pairs.features[name][indices]))
        if not list_robust_scalers(modality):
            continue
        # The scaler can only mask or compress the kinds of value that it was fitted on.
        extremes = _find_extremes(modality, pairs, name)[: len(indices) // MAX_EXTREME_RATIO + 1]
        if len(added := np.union1d(extremes, _find_masked_frames(pairs, name))):
            modality.fit(torch.from_numpy(pairs.features[name][np.union1d(indices, added)]))
    return sample_indices


def _find_masked_frames(pairs: Pairs, name: str) -> NDArray[np.int64]:
    """Return the indices of a few distinct absent frames that hold sentinels instead of zeros."""
    absent = np.flatnonzero(~pairs.present[name])
    values = pairs.features[name].reshape(len(pairs), -1)[absent, 0]
    codes, first = np.unique(values, return_index=True)
    return np.asarray(absent[first[is_sentinel_code(codes)]], np.int64)


def _find_extremes(modality: Modality, pairs: Pairs, name: str) -> NDArray[np.int64]:
    """Return the training indices that `modality` scales to over `MAX_SCALED_FEATURE`."""
    indices = np.flatnonzero(pairs.present[name][: len(pairs.training)])
    masks = []
    for batch in pairs.iter_batches(indices, {name: modality.config.stack}):
        scaled = modality.scale(batch.readings[name][:, 0])
        masks.append((scaled.reshape(len(scaled), -1).abs() > MAX_SCALED_FEATURE).any(dim=1))
    return np.compress(torch.cat(masks).numpy(), indices)


def train_encoder(
    encoder: MultimodalEncoder,
    pairs: Pairs,
    *,
    context: Mapping[str, Modality] = {},
    paired: bool = True,
    device: str = "auto",
    seed: int = 0,
    monitor: Monitor = SILENT,
    callback: Callback | None = None,
) -> Perception:
    """Fit the feature scaling, and train `encoder` in place.

    Args:
        encoder: The encoder. Its `config` sets the steps, batch size and optimizer.
        pairs: Reward-free observations. The held-out split is used only for metrics.
        context: Modalities that bypass the encoder, and reach the agent beside the latent.
        paired: If False, compute the losses on one modality at a time, so that nothing aligns
            the modalities, and skip the decoders and the latent check.
        device: Training device: "auto", "cpu" or a CUDA device.
        seed: Seed of all random draws.
        monitor: Receives progress and metrics, and saves checkpoints.
        callback: Receives each `MetricsEvent`, and stops the stage by returning False.

    Returns:
        The frozen encoder with its whitening, health model, decoders and latent check.
    """
    monitor = monitor.with_callback(callback, "encoder", seed)
    sample_indices = fit_scaling(dict(encoder.modalities.items()), pairs, seed=seed)
    fit_scaling(context, pairs, seed=seed)
    for _, modality in encoder.modalities.items():
        for scaler in list_robust_scalers(modality):
            scaler.mask_unseen_values()

    def compute_losses(batch: Batch) -> dict[str, Tensor]:
        if paired:
            return encoder.losses(batch)
        present_names = [name for name in batch.names if batch.present[name].any()]
        unimodal = {name: encoder.losses(_select_modality(batch, name)) for name in present_names}
        return {f"{m} alone/{key}": loss for m in unimodal for key, loss in unimodal[m].items()}

    config = encoder.config
    with use_torch_seed(derive_seed(seed, SeedPurpose.ENCODER)):
        rng = np.random.default_rng(derive_seed(seed, SeedPurpose.ENCODER))
        with use_training_device(device, encoder) as torch_device:
            restore_gradients(encoder)
            groups = [Group(list(set_training_mode(encoder).parameters()))]
            trainer = SupervisedTrainer("encoder", encoder, groups, config)
            objective = build_pair_objective(compute_losses, encoder, pairs.to(torch_device), rng)
            trainer.train(objective, monitor)
        perception = Perception(encoder, context)
        held_out = MetricAverager()
        for batch in pairs.iter_batches(np.array(pairs.held_out, np.int64), encoder.stacks):
            held_out.add({f"held_out/{k}": v.item() for k, v in compute_losses(batch).items()})
        monitor.log(config.steps, held_out.pop_means())

    latents = _compute_single_latents(encoder, pairs, sample_indices)
    (perception.fit if paired else perception.fit_unpaired)(latents)
    perception.ranges = measure_ranges(pairs, perception.modalities.names)
    fit_health_model(perception, pairs, seed=seed)
    if paired:
        if not encoder.decodes:
            steps = config.decoder_steps or min(math.ceil(config.steps / 4), MAX_DECODER_STEPS)
            fit_decoders(perception, pairs, steps, device=device, seed=seed, monitor=monitor)
        perception.check = check_latent(perception, pairs)
    fit_projections(perception, pairs, perception.modalities.names if paired else context)
    return perception


def move_to_context(perception: Perception, pairs: Pairs, names: Collection[str]) -> None:
    """Make the modalities `names` of a trained `perception` its context, refitted to `pairs`."""
    perception.set_context({name: perception.modalities[name] for name in names})
    indices = np.random.default_rng(0).permutation(len(pairs.training))[:STATISTICS_SAMPLE_SIZE]
    perception.fit(_compute_single_latents(perception.encoder, pairs, indices))
    perception.check = check_latent(perception, pairs)
    # A feature is no longer private if only the new context failed to predict it.
    fit_projections(perception, pairs, perception.projections.names)


def _compute_single_latents(encoder: MultimodalEncoder, pairs: Pairs, indices: Indices) -> Tensor:
    """Encode each modality of the complete pairs at `indices`, [modalities, samples, latent]."""
    indices = pairs.skip_partial_stacks(indices, encoder.opening)
    complete = pairs.has_all(indices, encoder.modalities.names)
    if not complete.any():
        raise InputError(
            "No training pair has every modality. Record data with all sensors active."
        )
    with select_matmul_backend(large=has_large_layers(encoder)):
        latents = [
            torch.stack(list(encoder.single_latents(batch).values()))
            for batch in pairs.iter_batches(indices[complete], encoder.stacks)
        ]
    return torch.cat(latents, dim=1)


def _select_modality(batch: Batch, name: str) -> Batch:
    """Return `batch` with only modality `name`, and only the samples where it is present."""
    if (present := batch.present[name]).all():
        return batch.only(name)
    return Batch.complete({name: batch.readings[name][present][:, None]})
