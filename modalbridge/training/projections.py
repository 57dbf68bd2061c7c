"""Fits the projections through which context and private features bypass the shared latent."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..data.pairs import Indices, Pairs
from ..inference.perception import Perception
from ..interfaces.modality import Modality
from ..nn.affine import Projection
from ..nn.layers import Named, use_torch_seed
from .latent_check import MAX_SAMPLES, MIN_SAMPLES

# A feature is private if another modality leaves more than this fraction of its variance.
MAX_UNEXPLAINED_FRACTION = 0.5
# The limit for minor principal components, which a briefly trained encoder only approximates.
MAX_MINOR_UNEXPLAINED_FRACTION, MINOR_VARIANCE_RATIO = 0.95, 0.1
# Less variance marks a constant feature, or a component with 0.1% of the first one's variance.
MIN_FEATURE_VARIANCE, MIN_COMPONENT_VARIANCE = 1e-8, 0.1
# A feature's weight is its unexplained fraction, since the latent has the rest. Private ones that
# the actions move are amplified, so that the agent finds them among the latent's distractors.
MIN_WEIGHT, CONTROLLED_GAIN = 0.25, 14


@torch.no_grad()
def fit_projections(perception: Perception, pairs: Pairs, names: Collection[str]) -> None:
    """Fit the projections of `names`, and keep those of context or with private features."""
    rng, shared = np.random.default_rng(0), perception.shared_modalities
    projections = dict(perception.projections.items())
    paired_indices = pairs.sample_complete_indices(pairs.training, shared, MAX_SAMPLES, rng)
    can_compare = len(shared) > 1 and len(paired_indices) >= MIN_SAMPLES and {*names} & {*shared}
    if can_compare:
        batch = pairs.batch(paired_indices[:, None], {x: perception.stacks[x] for x in shared})
        latents = perception.encoder.single_latents(batch)
    for name in names if can_compare else perception.context:
        modality = perception.modalities[name]
        indices = pairs.sample_complete_indices(pairs.training, [name], MAX_SAMPLES, rng)
        samples = _read_scaled(modality, pairs, name, indices)
        with use_torch_seed(0):
            (projection := Projection(samples.shape[1])).fit(samples)
        if name in shared:
            expected = _read_scaled(modality, pairs, name, paired_indices)
            decoded = (perception.decode(name, latents[x]) for x in shared if x != name)
            unexplained = _compute_unexplained_fractions(
                projection, expected, (modality.scale(frames).flatten(1) for frames in decoded)
            )
            variances = projection.matrix.square().sum(dim=0).reciprocal()
            is_minor = variances < MINOR_VARIANCE_RATIO * variances[0]
            limits = torch.where(is_minor, MAX_MINOR_UNEXPLAINED_FRACTION, MAX_UNEXPLAINED_FRACTION)
            if (unexplained <= limits).all():
                projections.pop(name, None)
                continue
            indices = indices[~pairs.starts[indices] & pairs.present[name][indices - 1]]
            before, after = (_read_scaled(modality, pairs, name, x) for x in (indices - 1, indices))
            changes = projection(after) - projection(before)
            r2 = _compute_action_r2(changes, pairs.previous_actions[indices])
            excess = (unexplained - MAX_UNEXPLAINED_FRACTION) / (1 - MAX_UNEXPLAINED_FRACTION)
            gains = CONTROLLED_GAIN * r2 * excess.clamp(min=0)
            projection.matrix *= unexplained.clamp(min=MIN_WEIGHT) + gains
        projections[name] = projection
    perception.projections = Named(projections)


def _read_scaled(modality: Modality, pairs: Pairs, name: str, indices: Indices) -> Tensor:
    """Return the scaled frame stacks of modality `name` at `indices`, [samples, features]."""
    frames = pairs.batch(indices[:, None], {name: modality.config.stack}).readings[name]
    return modality.scale(frames[:, 0]).flatten(1).float()


def _compute_unexplained_fractions(
    projection: Projection, expected: Tensor, predictions: Iterable[Tensor]
) -> Tensor:
    """Return the worst of `predictions`' errors over the variance, 0 to 1, for each feature."""
    features = projection(expected)
    # A decoder returns NaN for the values that it omits.
    residuals = (projection(x.where(x.isfinite(), expected)) - features for x in predictions)
    errors = torch.stack([x.square().mean(dim=0) for x in residuals]).amax(dim=0)
    variances = features.var(dim=0)
    is_reduced = features.shape != expected.shape
    varies = variances > (MIN_COMPONENT_VARIANCE if is_reduced else MIN_FEATURE_VARIANCE)
    return torch.where(varies, errors / variances, 0).clamp(max=1)


def _compute_action_r2(changes: Tensor, actions: NDArray[Any]) -> Tensor:
    """Return the adjusted R² of each feature of `changes` [samples, features] on `actions`."""
    if actions.dtype.kind != "f":
        actions = actions[:, None] == np.unique(actions)
    design = np.column_stack([actions, np.ones(len(actions))])
    if len(design) < MIN_SAMPLES * design.shape[1]:
        return torch.zeros(changes.shape[1])
    values = changes.double().numpy()
    errors = ((values - design @ np.linalg.lstsq(design, values)[0]) ** 2).sum(axis=0)
    variances = values.var(axis=0, ddof=1) * (len(design) - design.shape[1])
    return torch.from_numpy(1 - (errors + 1e-12) / (variances + 1e-12)).clamp(min=0).float()
