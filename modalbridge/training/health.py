"""Fitting of the sensor health model to reward-free pairs."""

import math
from collections.abc import Iterator
from itertools import permutations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.pairs import CHUNK_SIZE, Indices, Pairs
from ..inference.arrays import ConstantArrays
from ..inference.health_model import (
    COMPONENT_COUNT,
    SHARED_COUNT,
    FeatureSpace,
    HealthModel,
    Measurements,
    measure_point,
    scale_frame,
)
from ..inference.observation_pipeline import ObservationPipeline
from ..inference.validity import is_within_range
from ..interfaces.modality import Modality
from ..nn.layers import use_torch_seed
from ..utils.errors import InputError

# With fewer observations of a modality, the extremes of its statistics are not representative.
MIN_SAMPLES = 500
WINDOW_LENGTH, MAX_WINDOWS = 64, 640
PROJECTION_SAMPLES, CORRELATION_COMPONENTS = 5_000, 48
# Added to each variance before whitening, as a fraction of their mean.
VARIANCE_FLOOR = 0.003
# Fractions of the median change per env step.
REPEAT_FRACTION, SLOW_FRACTION = 1e-3, 0.05
# Above the rounding error of a distance.
MIN_DISTANCE = 1e-3
JITTER_MARGIN, MIN_STEP_FRACTION = 2, 0.5
# Above this many features, an observation is not expected to be constant by chance.
SMALL_FEATURE_COUNT = 16


@torch.no_grad()
def fit_health_model(pipeline: ObservationPipeline, pairs: Pairs, *, seed: int = 0) -> None:
    """Fit `pipeline.health_model`, with which a policy detects faulty observations.

    `train_encoder` already does this. The feature scaling of `pipeline` must be fitted, and
    `pairs` must be healthy observations of its modalities. If a modality has fewer than 500, the
    model is None. `seed` selects the sample, of at most about 40,000 env steps.
    """
    modalities = dict(pipeline.modalities.items())
    if missing := sorted(set(modalities) - set(pairs.features)):
        raise InputError(f"pairs lacks modalities {missing}. Pass them to collect_pairs.")
    rng = np.random.default_rng([seed, 2])
    indices = _sample_windows(len(pairs.training), rng)
    present = torch.from_numpy(np.stack([pairs.present[m][indices] for m in modalities], axis=1))
    pipeline.health_model = None
    if present.sum(dim=0).min() < MIN_SAMPLES:
        return
    model = HealthModel(modalities)
    sampler = _PointSampler(pairs, modalities, model)
    with use_torch_seed(seed):
        _fit_spaces(model, sampler, rng.permutation(indices)[:PROJECTION_SAMPLES])
    measured = Measurements.from_array(sampler.measure_steps(indices))
    is_consecutive = torch.from_numpy((np.diff(indices, prepend=-2) == 1) & ~pairs.starts[indices])
    follows = present & present.roll(1, dims=0) & is_consecutive[:, None]
    for index, modality in enumerate(modalities.values()):
        _fit_level_limits(model, index, modality, measured, present[:, index])
        _fit_change_limits(model, index, measured, follows[:, index])
    _fit_agreement_limits(model, measured, present, follows)
    pipeline.health_model = model


def _sample_windows(step_count: int, rng: np.random.Generator) -> Indices:
    """Return the sorted indices of up to `MAX_WINDOWS` windows of consecutive steps."""
    starts = rng.permutation(np.arange(0, step_count, WINDOW_LENGTH))[:MAX_WINDOWS]
    indices = (np.sort(starts)[:, None] + np.arange(WINDOW_LENGTH)).ravel()
    return np.asarray(indices[indices < step_count])


class _PointSampler:
    """Reads steps of `pairs` as points in the feature spaces of `model`."""

    def __init__(self, pairs: Pairs, modalities: dict[str, Modality], model: HealthModel) -> None:
        self.pairs, self.modalities, self.model = pairs, modalities, model

    def iter_points(self, name: str, indices: Indices) -> Iterator[Tensor]:
        """Yield the points of modality `name` at `indices` in chunks, with zeros where absent."""
        space = self.model.spaces[name]
        chunk_size = max(1, CHUNK_SIZE * space.size // space.scaled_size)
        for start in range(0, len(indices), chunk_size):
            chunk = indices[start : start + chunk_size]
            features = torch.from_numpy(self.pairs.features[name][chunk])
            points = space.select_features(scale_frame(self.modalities[name], features[:, None]))
            points[torch.from_numpy(~self.pairs.present[name][chunk])] = 0
            yield points

    def measure_steps(self, indices: Indices) -> Tensor:
        """Return the measurements at `indices`, [steps, modalities, size], as one sequence."""
        columns = []
        for name, space in self.model.spaces.items():
            buffers = ConstantArrays(dict(space.named_buffers())).get_namespace()
            chunks, last = [], torch.zeros(1, space.size)
            for points in self.iter_points(name, indices):
                previous = torch.cat([last, points[:-1]])
                chunks.append(measure_point(buffers, points.numpy(), previous.numpy()))
                last = points[-1:]
            columns.append(np.concatenate(chunks))
        return torch.from_numpy(np.concatenate(columns, axis=1))


def _fit_spaces(model: HealthModel, sampler: _PointSampler, indices: Indices) -> None:
    """Fit each space's references, principal components and shared directions at `indices`."""
    whitenings, whitened = [], []
    for index, (name, space) in enumerate(model.spaces.items()):
        space.indices.copy_(torch.randperm(space.scaled_size)[: space.size].sort().values)
        points = torch.cat(list(sampler.iter_points(name, indices)))
        present = torch.from_numpy(sampler.pairs.present[name][indices])[:, None]
        count = present.sum().clamp(min=1)
        mean = points.sum(dim=0) / count
        space.references[0], space.references[1:] = mean, _compute_constants(sampler, name, space)
        centered = (points - mean) * present
        rank = min(CORRELATION_COMPONENTS, *centered.shape)
        _, singular_values, basis = torch.svd_lowrank(centered, q=rank)
        variances = singular_values.square() / count
        weights = (variances + VARIANCE_FLOOR * variances.mean() + 1e-6).rsqrt()
        size = min(rank, COMPONENT_COUNT)
        space.weight[:size], model.component_weights[index, :size] = basis.T[:size], weights[:size]
        whitenings.append(basis * weights)
        whitened.append(centered @ whitenings[-1])
    directions = _compute_shared_directions(whitened)
    for (_, space), whitening, block in zip(
        model.spaces.items(), whitenings, directions, strict=True
    ):
        space.weight[COMPONENT_COUNT:] = (whitening @ block).T
        space.bias.copy_(-space.weight @ space.references[0])


def _compute_constants(sampler: _PointSampler, name: str, space: FeatureSpace) -> Tensor:
    """Return the points of the observations that equal 0 and each bound, [3, size]."""
    modality = sampler.modalities[name]
    spec, dtype = modality.sensor, modality.raw_dtype
    limits = (0, 0) if dtype.is_floating_point else (0, 1)
    if not dtype.is_floating_point and dtype != torch.bool:
        limits = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    bounds: list[float] = [
        x if x is not None else y for x, y in zip((spec.low, spec.high), limits, strict=True)
    ]
    if dtype.is_floating_point and spec.high is None:
        infinite = torch.full((1, *spec.shape), math.inf, dtype=dtype)
        bounds[1] = math.inf if modality.is_finite(infinite) else 0  # A range sensor's no return.
    raw = torch.tensor([0, *bounds], dtype=torch.float64).to(dtype)
    raw = raw.reshape(3, *[1] * len(spec.shape)).expand(3, *spec.shape).clone()
    if (in_range := is_within_range(modality, raw)) is not None:
        raw[~in_range] = 0
    points = space.select_features(scale_frame(modality, modality.features(raw)[:, None]))
    return points.nan_to_num().clamp(-1e9, 1e9)


def _compute_shared_directions(whitened: list[Tensor]) -> tuple[Tensor, ...]:
    """Map each of `whitened` [samples, size] to directions [size, SHARED_COUNT] that correlate.

    This is generalized CCA (Carroll, 1968). A direction with correlation r is scaled by
    r² / sqrt(1 - r), so that the differences on well-correlated ones dominate a distance.
    """
    joined, count = torch.cat(whitened, dim=1).double(), len(whitened)
    eigenvalues, vectors = torch.linalg.eigh(joined.T @ joined / len(joined))
    correlations = ((eigenvalues - 1) / max(count - 1, 1)).clamp(0, 1)
    vectors *= math.sqrt(count) * correlations.square() / (1.01 - correlations).sqrt()
    vectors = F.pad(vectors, (SHARED_COUNT, 0))[:, -SHARED_COUNT:].float()
    return torch.split(vectors, [values.shape[1] for values in whitened])


def _fit_level_limits(
    model: HealthModel, index: int, modality: Modality, measured: Measurements, present: Tensor
) -> None:
    """Fit the limits of modality `index` that apply to a single observation."""
    radii, distances = measured.radius[present, index], measured.constant_distances[present, index]
    if radii.max() < MIN_DISTANCE:
        return  # It never varied, like an untouched bumper, so any value may be normal.
    # The floor keeps a modality that is nearly constant in the pairs from rejecting any change.
    unit = max(radii.median().item(), math.sqrt(model.spaces.items()[index][1].size) / 4, 1)
    model.level_offset[index] = unit / 10
    largest = measured.compute_levels(model.level_offset)[present, index].amax(dim=0)
    model.level_limits[index] = largest.maximum(torch.tensor([unit, unit, 1, 1]))
    low, median = distances.quantile(torch.tensor([0.01, 0.5]), dim=0)
    model.constant_radii[index] = radius = torch.maximum(low / 3, median / 20)
    # Zero is an ordinary value of a small vector, unless it is far from all the pairs.
    is_small = modality.blank_feature().numel() <= SMALL_FEATURE_COUNT
    threshold = radius.clamp(min=model.level_limits[index, 0]) if is_small else radius
    model.is_constant_implausible[index] = distances.amin(dim=0) > threshold


def _fit_change_limits(
    model: HealthModel, index: int, measured: Measurements, follows: Tensor
) -> None:
    """Fit the limits of modality `index` on the change between the steps where `follows`."""
    if follows.sum() < MIN_SAMPLES // 2 or not measured.change[follows, index].any():
        return  # The pairs show no change over time, so the initial limits accept any.
    changes, components = measured.change[follows, index], measured.components[:, index]
    model.median_change[index] = median = changes.median()
    model.repeat_tolerance[index] = REPEAT_FRACTION * median
    steps = (components - components.roll(1, dims=0))[follows] * model.component_weights[index]
    model.jump_limit[index] = steps.norm(dim=1).max()


def _fit_agreement_limits(
    model: HealthModel, measured: Measurements, present: Tensor, follows: Tensor
) -> None:
    """Fit the limits on the difference between the shared coordinates of each two modalities."""
    for index, other in permutations(range(present.shape[1]), 2):
        differences = measured.shared[:, index] - measured.shared[:, other]
        if (both := present[:, index] & present[:, other]).sum() >= MIN_SAMPLES:
            model.disagreement_limits[index, other] = differences[both].norm(dim=1).max()
        if (both := follows[:, index] & follows[:, other]).sum() < MIN_SAMPLES // 2:
            continue
        changes, shared = measured.change[:, index], measured.shared[:, other]
        steps = (shared - shared.roll(1, dims=0)).norm(dim=1)
        # Exact repeats may be too rare to show the other modality's noise, so add two floors.
        drift = MIN_STEP_FRACTION * steps[both].median()
        if (is_slow := both & (changes <= SLOW_FRACTION * model.median_change[index])).any():
            drift = drift.maximum(JITTER_MARGIN * steps[is_slow].median())
        repeats = both & (changes <= model.repeat_tolerance[index])
        drift = drift.maximum(_compute_drifts(differences, repeats).max())
        # A larger drift shows that this modality can be still whatever the other does, as a goal.
        if drift < _compute_drifts(differences, both).max() / 2:
            model.drift_limits[index, other] = drift.clamp(min=MIN_DISTANCE)


def _compute_drifts(values: Tensor, continues: Tensor) -> Tensor:
    """Return the distance of each of `values` from the last one where `continues` is False."""
    starts = torch.arange(len(values)).masked_fill(continues, 0).cummax(dim=0).values
    drifts: Tensor = (values - values[starts]).norm(dim=1)
    return drifts
