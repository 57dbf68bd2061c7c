"""Latent quality metrics on held-out episodes, computed before any policy is trained."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from ..artifacts.latent_report import (
    AlignmentStats,
    LatentCheck,
    ModalityLatentStats,
    format_alignment_warning,
)
from ..data.batch import Batch
from ..data.pairs import Indices, Pairs
from ..inference.perception import Perception

CANDIDATE_COUNT = 100
MIN_SAMPLES, MAX_SAMPLES = 20, 2_000
ACTIVE_FRACTION, MIN_ACTIVE_VARIANCE = 0.01, 1e-8
RIDGE_PENALTY = 1e-4

type Latents = Mapping[str, Tensor]


@torch.no_grad()
def check_latent(perception: Perception, pairs: Pairs) -> LatentCheck:
    """Measure the alignment, rank, probe R² and generation error of the latent of `perception`.

    Uses up to 2,000 held-out `pairs` that have every modality, and modifies neither argument.
    With fewer than 20, the result holds only a warning.
    """
    encoder, rng = perception.encoder, np.random.default_rng(0)
    names = perception.shared_modalities
    stacks = {name: encoder.stacks[name] for name in names}
    test_indices = pairs.sample_complete_indices(pairs.held_out, names, MAX_SAMPLES, rng)
    train_indices = pairs.sample_complete_indices(pairs.training, names, MAX_SAMPLES, rng)
    if min(len(test_indices), len(train_indices)) < MIN_SAMPLES:
        return LatentCheck(
            len(test_indices),
            warning=f"The latent was not checked, because only {len(test_indices)} held-out pairs "
            f"have every modality. Collect more pairs, to reach {MIN_SAMPLES}.",
        )
    batch = pairs.batch(test_indices[:, None], stacks)
    training = pairs.batch(train_indices[:, None], stacks)
    latents = encoder.single_latents(batch)
    train_latents = encoder.single_latents(training)
    r2 = _compute_probe_scores(train_latents, latents, pairs, train_indices, test_indices)
    stats = [ModalityLatentStats(m, count_active_dimensions(latents[m]), r2.get(m)) for m in names]
    whitened = {m: perception.whitening(latents[m]) for m in names}
    links = []
    for target in names:
        _, labels = batch.readings[target].flatten(1).unique(dim=0, return_inverse=True)
        errors = _compute_generation_errors(perception, target, latents, batch, training)
        for m in names:
            accuracy, chance = compute_retrieval_accuracy(whitened[m], whitened[target], labels)
            gap = compute_relative_distance(whitened[m], whitened[target])
            links.append(AlignmentStats(m, target, accuracy, chance, gap, errors[m]))
    return LatentCheck(len(test_indices), stats, links, format_alignment_warning(links))


def compute_retrieval_accuracy(
    queries: Tensor, keys: Tensor, labels: Tensor
) -> tuple[float, float]:
    """Return the top-1 retrieval accuracy among 100 candidates, and its chance level.

    `queries` and `keys` are paired latents, [samples, latent_dim]. A key is correct if it has the
    query's entry in `labels`, [samples], which marks equal observations. Ties split the credit.
    """
    size = min(CANDIDATE_COUNT, len(keys))
    count = len(keys) // size * size
    queries, keys, labels = (x[:count].unflatten(0, (-1, size)) for x in (queries, keys, labels))
    distances = torch.cdist(queries, keys, compute_mode="donot_use_mm_for_euclid_dist")
    nearest = distances == distances.amin(dim=2, keepdim=True)
    correct = labels[:, :, None] == labels[:, None]
    credit = (nearest & correct).sum(dim=2) / nearest.sum(dim=2).clamp(min=1)
    return credit.double().mean().item(), correct.double().mean().item()


def compute_relative_distance(a: Tensor, b: Tensor) -> float:
    """Return the mean squared distance of paired latents, divided by that of unpaired ones.

    `a` and `b` are [samples, latent_dim]. The result is 0 if they are equal and 1 if independent.
    """
    a, b = a.double(), b.double()
    spread = a.var(dim=0, correction=0) + b.var(dim=0, correction=0)
    unrelated = (spread + (a.mean(dim=0) - b.mean(dim=0)).square()).sum().item()
    return (a - b).square().sum(dim=1).mean().item() / unrelated if unrelated > 0 else 1.0


def count_active_dimensions(latents: Tensor) -> int:
    """Count the principal components of `latents` with over 1% of the largest variance."""
    variances = torch.linalg.svdvals(latents - latents.mean(dim=0)).square() / len(latents)
    return int((variances > max(ACTIVE_FRACTION * variances[0].item(), MIN_ACTIVE_VARIANCE)).sum())


def compute_probe_r2(inputs: Tensor, state: Tensor, test_inputs: Tensor, expected: Tensor) -> float:
    """Fit a ridge regression from `inputs` to `state`, and return its R² on `test_inputs`.

    `expected` is the state at `test_inputs`. All are [samples, features]. R² is averaged over the
    state features that vary.
    """
    input_mean, mean = inputs.double().mean(dim=0), state.double().mean(dim=0)
    x = inputs - input_mean
    gram = x.T @ x
    gram += (RIDGE_PENALTY * gram.diagonal().mean() + 1e-12) * torch.eye(len(gram))
    predicted = (test_inputs - input_mean) @ torch.linalg.solve(gram, x.T @ (state - mean)) + mean
    residual, total = ((expected - y).square().sum(dim=0) for y in (predicted, mean))
    return 1 - (residual[total > 0] / total[total > 0]).mean().item() if total.any() else 0.0


def _compute_probe_scores(
    training: Latents, held_out: Latents, pairs: Pairs, indices: Indices, test_indices: Indices
) -> dict[str, float]:
    if pairs.state is None:
        return {}
    state, test_state = (torch.from_numpy(pairs.state[x]) for x in (indices, test_indices))
    finite, test_finite = (x.isfinite().all(dim=1) for x in (state, test_state))
    if min(int(finite.sum()), int(test_finite.sum())) < MIN_SAMPLES:
        return {}
    state, test_state = state[finite], test_state[test_finite]
    return {
        m: compute_probe_r2(training[m][finite], state, held_out[m][test_finite], test_state)
        for m in held_out
    }


def _compute_generation_errors(
    perception: Perception, target: str, latents: Latents, batch: Batch, training: Batch
) -> dict[str, float | None]:
    """Return each source's squared error in decoding `target`, over that of the training mean."""
    scale = perception.modalities[target].scale
    expected = scale(batch.readings[target][:, 0])
    mean_errors = (scale(training.readings[target][:, 0]).mean(dim=0) - expected).square()
    ratios: dict[str, float | None] = {}
    for source, latent in latents.items():
        errors = (scale(perception.decode(target, latent)) - expected).square()
        baseline = (mean_errors * ~errors.isnan()).sum().item()
        ratios[source] = errors.nansum().item() / baseline if baseline > 0 else None
    return ratios
