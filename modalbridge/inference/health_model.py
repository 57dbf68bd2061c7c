"""The statistics of healthy observations, which `training/health.py` fits to the pairs."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..interfaces.modality import Modality
from ..nn.layers import Named
from .arrays import Array, compute_dot, compute_norm, get_library

# A larger modality is described by a random subset of its scaled features.
MAX_FEATURES = 2048
COMPONENT_COUNT, SHARED_COUNT = 16, 8
# The constant observations are zero, the lower bound and the upper bound.
CONSTANT_COUNT = 3
LEVEL_COUNT = 4
COMPONENTS = slice(2 + CONSTANT_COUNT, 2 + CONSTANT_COUNT + COMPONENT_COUNT)
MEASUREMENT_SIZE = COMPONENTS.stop + SHARED_COUNT


class Measurements(NamedTuple):
    """The statistics of one env step, each [batch, modalities, ...], in scaled feature units.

    Attributes:
        change: Distance from the previous observation.
        radius: Distance from the mean of the pairs.
        constant_distances: Distance from each constant observation.
        components: Coordinates on the modality's principal components.
        shared: Coordinates on the directions along which the modalities are correlated.
    """

    change: Array
    radius: Array
    constant_distances: Array
    components: Array
    shared: Array

    @classmethod
    def from_array(cls, values: Array) -> Measurements:
        """Split the stacked results of `measure_point`, [batch, modalities, size]."""
        distances = values[..., 0], values[..., 1], values[..., 2 : COMPONENTS.start]
        return cls(*distances, values[..., COMPONENTS], values[..., COMPONENTS.stop :])

    def compute_levels(self, offset: Array) -> Array:
        """Return statistics that are large for abnormal data, [batch, modalities, LEVEL_COUNT].

        They are the radius, its residual outside the principal components, the ratio of that
        residual to `offset` [modalities] plus the part within them, and the norm of `shared`.
        """
        explained = compute_norm(self.components)
        residual = abs(self.radius**2 - explained**2) ** 0.5
        levels = [self.radius, residual, residual / (explained + offset), compute_norm(self.shared)]
        return get_library(residual).concatenate([level[..., None] for level in levels], 2)


class FeatureSpace(nn.Module):
    """The linear projection of one modality's scaled features, and its `references`.

    Those are the mean of the pairs and then the constant observations.
    """

    def __init__(self, modality: Modality) -> None:
        super().__init__()
        self.scaled_size = scale_frame(modality, modality.blank_feature()[None, None]).shape[1]
        self.size = min(self.scaled_size, MAX_FEATURES)
        self.indices = nn.Buffer(torch.arange(self.size))
        self.references = nn.Buffer(torch.zeros(1 + CONSTANT_COUNT, self.size))
        self.weight = nn.Buffer(torch.zeros(COMPONENT_COUNT + SHARED_COUNT, self.size))
        self.bias = nn.Buffer(torch.zeros(COMPONENT_COUNT + SHARED_COUNT))

    def select_features(self, scaled: Tensor) -> Tensor:
        """Reduce the output of `scale_frame` to a point, [batch, size]."""
        return scaled if self.size == self.scaled_size else scaled.index_select(1, self.indices)


def measure_point(space: Any, point: Array, previous: Array) -> Array:
    """Return the `Measurements` of `point` after `previous`, as [batch, 1, size].

    `space` has the buffers of a `FeatureSpace`, in the same library as `point`.
    """
    point = point[:, None]
    change = compute_norm(point - previous[:, None])
    distances = compute_norm(point - space.references)
    projection = compute_dot(point, space.weight) + space.bias
    return get_library(point).concatenate([change, distances, projection], 1)[:, None]


class HealthModel(nn.Module):
    """The range of each statistic in healthy observations. Limits are [modalities, ...].

    Attributes:
        spaces: The feature space of each modality.
        level_offset: The argument of `compute_levels`.
        level_limits: The largest healthy results of `compute_levels`.
        constant_radii: The distances within which an observation counts as each constant one.
        is_constant_implausible: Whether each constant observation is unlike any healthy one.
        repeat_tolerance: The largest `change` that counts as a repeat, allowing for rounding.
        median_change: The median of `change`.
        component_weights: The factors that whiten `components`.
        jump_limit: The largest healthy change of the whitened `components`.
        disagreement_limits: The largest healthy distance between two modalities' `shared`.
        drift_limits: The largest healthy change of that difference while the first is still.
    """

    def __init__(self, modalities: Mapping[str, Modality]) -> None:
        super().__init__()
        self.spaces = Named({name: FeatureSpace(modality) for name, modality in modalities.items()})

        def create_buffer(value: Any, *shape: int) -> Tensor:
            return nn.Buffer(torch.full((len(modalities), *shape), value))

        self.level_offset = create_buffer(1.0)
        self.level_limits = create_buffer(math.inf, LEVEL_COUNT)
        self.constant_radii = create_buffer(0.0, CONSTANT_COUNT)
        self.is_constant_implausible = create_buffer(False, CONSTANT_COUNT)
        self.repeat_tolerance = create_buffer(-1.0)
        self.median_change = create_buffer(0.0)
        self.component_weights = create_buffer(0.0, COMPONENT_COUNT)
        self.jump_limit = create_buffer(math.inf)
        self.disagreement_limits = create_buffer(math.inf, len(modalities))
        self.drift_limits = create_buffer(math.inf, len(modalities))


def scale_frame(modality: Modality, frame: Tensor) -> Tensor:
    """Scale `frame` [batch, 1, *feature] as a stack of equal frames, into [batch, size]."""
    stack = modality.config.stack
    scaled = modality.scale(frame if stack == 1 else torch.cat([frame] * stack, dim=1))
    scaled = scaled.reshape(frame.shape[0], -1)
    return scaled if scaled.dtype == torch.float32 else scaled.float()
