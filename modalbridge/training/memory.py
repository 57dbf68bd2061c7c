"""Memory pretraining on reward-free sequences, and hidden states along them."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..data.pairs import CHUNK_SIZE, Indices, Pairs
from ..inference.observation_pipeline import ObservationPipeline
from ..inference.perception import Perception
from ..interfaces.memory import History, Memory
from ..monitoring.metrics import Callback
from ..monitoring.monitor import SILENT, Monitor
from ..nn.freezing import set_training_mode
from ..nn.layers import autocast
from ..utils.errors import InputError, SettingError
from .augmentation import LatentAugmentation
from .supervised import Objective, SupervisedTrainer, use_training_context


def train_memory(
    memory: Memory,
    senses: ObservationPipeline,
    pairs: Pairs,
    modalities: Collection[str],
    *,
    action_repeat: int = 1,
    latent_noise: float = 0,
    device: str = "auto",
    seed: int = 0,
    monitor: Monitor = SILENT,
    callback: Callback | None = None,
) -> None:
    """Train `memory` in place with its own losses, on windows that start from a zero state.

    Args:
        memory: The recurrent network. `memory.config.length` is the window length.
        senses: The `Perception` or `RawSenses` that computes the memory's inputs.
        pairs: Reward-free observations and actions.
        modalities: The only modalities that the memory observes.
        action_repeat: Env steps per agent step. A window has one pair per agent step.
        latent_noise: Scale of the cross-modal residuals added to the latents of a `Perception`.
        device: Training device: "auto", "cpu" or a CUDA device.
        seed: Seed of all random draws.
        monitor: Receives progress and metrics, and saves checkpoints.
        callback: Receives each `MetricsEvent`, and stops the stage by returning False.
    """
    monitor = monitor.with_callback(callback, "memory", seed)
    config = memory.config
    if not config.has_losses:
        raise InputError(f"{type(memory).__name__} has no loss to pretrain. Train it jointly.")
    offsets = action_repeat * np.arange(config.length)
    missing_counts = np.append(0, (~pairs.has_all(slice(len(pairs.training)), modalities)).cumsum())
    window = offsets[-1] + 1
    start_indices = np.flatnonzero(missing_counts[window:] == missing_counts[:-window])
    if not len(start_indices):
        problem = f"no {window:,} consecutive training pairs have every modality. Reduce it."
        raise SettingError("memory.length", problem)
    augmentation = None
    if isinstance(senses, Perception):
        augmentation = LatentAugmentation(senses, modalities, latent_noise)

    def sample_history(progress: float) -> tuple[History, bool]:
        window_count = max(config.batch_size // config.length, 1)
        indices = rng.choice(start_indices, window_count)[:, None] + offsets
        with autocast(config.precision):
            history = _build_history(senses, device_pairs, modalities, indices, action_repeat)
        if augmentation:
            masks = augmentation.sample_masks(window_count, progress, rng)[:, None]
            inputs = augmentation.apply(history.inputs, masks, rng)
            history = replace(history, inputs=inputs, frames={})
        return history, False

    def compute_losses(history: History) -> dict[str, Tensor]:
        initial_state = torch.zeros(len(history.inputs), memory.size, device=torch_device)
        return memory.losses(history, memory(history, initial_state))

    with use_training_context(device, seed, 4, memory, senses) as (torch_device, rng):
        device_pairs, groups = pairs.to(torch_device), set_training_mode(memory).groups()
        trainer = SupervisedTrainer(
            "memory", memory, groups, config, table="memory", max_grad_norm=config.max_gradient
        )
        trainer.train(Objective(sample_history, compute_losses, rng), monitor)
    memory.eval()


@torch.no_grad()
def compute_hidden_states(
    memory: Memory, pipeline: ObservationPipeline, pairs: Pairs, modalities: Collection[str]
) -> Tensor:
    """Return the hidden state of `memory` at each of `pairs`, [len(pairs), memory.size].

    Each pair counts as one agent step, and must have all `modalities`, which `pipeline` encodes.
    """
    start_indices = np.flatnonzero(pairs.starts)
    lengths = np.diff(start_indices, append=len(pairs))
    states = torch.zeros(len(pairs), memory.size)
    steps = np.arange(lengths.max())
    batch_size = max(8 * CHUNK_SIZE // len(steps), 1)
    for start in range(0, len(start_indices), batch_size):
        valid = steps < lengths[start : start + batch_size, None]
        indices = np.minimum(start_indices[start:][:batch_size, None] + steps, len(pairs) - 1)
        history = _build_history(pipeline, pairs, modalities, indices, 1)
        states[indices[valid]] = memory(history, torch.zeros(len(indices), memory.size))[valid]
    return states


@torch.no_grad()
def _build_history(
    senses: ObservationPipeline, pairs: Pairs, names: Collection[str], indices: Indices, stride: int
) -> History:
    batch = pairs.batch(indices, {name: senses.modalities[name].config.stack for name in names})
    state = {f"frames/{name}": x.flatten(0, 1) for name, x in batch.readings.items()}
    state |= {f"present/{name}": x.flatten() for name, x in batch.present.items()}
    starts = pairs.starts[indices[..., None] - np.arange(stride)].any(axis=-1)
    starts[:, 0] = True
    assert batch.previous_actions is not None
    inputs = senses(state).unflatten(0, indices.shape)
    start_mask = torch.from_numpy(starts).to(pairs.device)
    return History(inputs, batch.previous_actions, start_mask, batch.readings)
