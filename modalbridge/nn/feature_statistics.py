"""Per-feature statistics that exclude sentinels and outliers, at any offset and scale."""

from typing import NamedTuple

import torch
from torch import Tensor

from .sentinels import find_all_sentinels

CHUNK_ELEMENTS = 2**21
# An outlier's distance from the median exceeds this multiple of this quantile of the distances.
OUTLIER_RATIO, DISTANCE_QUANTILE = 25, 0.8
# A range of up to this many machine epsilons, relative to the median, is rounding error.
ROUNDING_EPSILONS = 2
# Sentinels are frequent from this count and this fraction of the samples.
FREQUENT_COUNT, FREQUENT_FRACTION = 20, 0.01


class FeatureStatistics(NamedTuple):
    """Statistics [features] of the inliers: the finite values that are not sentinels or outliers.

    Attributes:
        origin: The median, as int64 or float64. `mean`, `minimum` and `maximum` are relative to it.
        std: The standard deviation, or 0 if the feature varies only by rounding error.
        sentinel_low: The largest sentinel below the inliers, or -inf.
        sentinel_high: The smallest sentinel above the inliers, or inf.
    """

    origin: Tensor
    mean: Tensor
    std: Tensor
    minimum: Tensor
    maximum: Tensor
    sentinel_low: Tensor
    sentinel_high: Tensor
    has_inliers: Tensor
    has_outliers: Tensor
    has_frequent_sentinels: Tensor


def compute_feature_statistics(rows: Tensor) -> FeatureStatistics:
    """Compute the statistics of `rows` [samples, *shape], each with that `shape`."""
    columns = rows.detach().reshape(len(rows), -1).T
    chunks = map(_compute_chunk, columns.split(max(CHUNK_ELEMENTS // len(rows), 1)))
    return FeatureStatistics(
        *(torch.cat(x).view(rows.shape[1:]) for x in zip(*chunks, strict=True))
    )


def _compute_chunk(columns: Tensor) -> FeatureStatistics:
    """Compute the statistics [features, 1] of `columns` [features, samples]."""
    values = columns.double().contiguous()
    sentinels = find_all_sentinels(values)
    valid = values.isfinite() & ~sentinels
    has_inliers = valid.any(dim=1, keepdim=True)
    exact = columns if columns.dtype == torch.int64 else values
    median_index = values.where(valid, torch.nan).nanmedian(dim=1, keepdim=True).indices
    origin = exact.gather(1, median_index).where(has_inliers, 0)
    offsets = (exact - origin).double()
    # Zero distances are excluded, so that a flag or a sparse signal has no outliers.
    distances = offsets.abs().where(valid & (offsets != 0), torch.nan)
    typical = distances.nanquantile(DISTANCE_QUANTILE, 1, keepdim=True, interpolation="lower")
    outliers = distances > OUTLIER_RATIO * typical
    inliers = valid & ~outliers
    offsets = offsets.where(inliers, 0)
    minimum, maximum = offsets.aminmax(dim=1, keepdim=True)
    count = inliers.sum(dim=1, keepdim=True).clamp(min=1)
    mean = (offsets / count).sum(dim=1, keepdim=True)
    # Dividing by the range keeps the squares from overflowing or underflowing.
    width = maximum - minimum
    variance = ((offsets - mean) / width).where(inliers, 0).square().sum(1, keepdim=True) / count
    epsilon = torch.finfo(columns.dtype).eps if columns.is_floating_point() else 0
    varies = width > ROUNDING_EPSILONS * epsilon * origin.double().abs()
    return FeatureStatistics(
        origin,
        mean,
        (variance.sqrt() * width).where(varies, 0),
        minimum,
        maximum,
        values.where(sentinels & (values < origin), -torch.inf).amax(dim=1, keepdim=True),
        values.where(sentinels & (values > origin), torch.inf).amin(dim=1, keepdim=True),
        has_inliers,
        outliers.any(dim=1, keepdim=True),
        sentinels.sum(1, keepdim=True) >= max(FREQUENT_COUNT, FREQUENT_FRACTION * values.shape[1]),
    )
