"""Feature ranges per modality, to detect observations outside the training distribution."""

import math
from collections.abc import Collection, Mapping

import numpy as np
import torch
from numpy.typing import NDArray

from ..artifacts.latent_report import Range
from ..data.pairs import CHUNK_SIZE, Pairs
from ..nn.sentinels import find_all_sentinels

MAX_GROUPS = 64
MAX_SAMPLES = 20_000
# Fraction of frames excluded at each end of a range, so that outliers do not widen it.
OUTLIER_FRACTION = 0.002
# Heuristic warning thresholds: fractions of the range's width, of the frames, and of the width.
MARGIN, MAX_OUTSIDE, MIN_WIDTH = 0.1, 0.05, 0.05

type Extremes = NDArray[np.float64]


def measure_ranges(pairs: Pairs, names: Collection[str]) -> dict[str, list[Range]]:
    """Return (low, high) per feature group, for each of `names` in the training `pairs`."""
    present = [m for m in sorted(names) if pairs.present[m][: len(pairs.training)].any()]
    return {m: _compute_ranges(*_compute_extremes(pairs, m, pairs.training)) for m in present}


def find_range_warnings(expected: Mapping[str, list[Range]], pairs: Pairs, label: str) -> list[str]:
    """Return a warning for each modality whose features in `pairs` do not match `expected`.

    They mismatch if they exceed a range or cover little of it. `label` describes `expected`.
    """
    warnings = []
    for name, ranges in expected.items():
        if not pairs.present[name].any():
            continue
        lows, highs = _compute_extremes(pairs, name, range(len(pairs)))
        low, high = np.array(ranges).T
        actual_low, actual_high = np.array(_compute_ranges(lows, highs)).T
        margin = MARGIN * (high - low) + 1e-4 * np.maximum(abs(low), abs(high))
        outside = ((lows < low - margin) | (highs > high + margin)).mean(axis=0)
        # A feature that is constant in a short sample may still change on rare events.
        narrow = (actual_high > actual_low) & (actual_high - actual_low < MIN_WIDTH * (high - low))
        if outside.max() > MAX_OUTSIDE:
            index = outside.argmax()
            finding = f"fall outside {label} in {outside[index]:.0%} of frames"
        elif narrow.any():
            index, finding = narrow.argmax(), f"cover under {MIN_WIDTH:.0%} of {label}"
        else:
            continue
        subject = f"feature {index} spans" if len(ranges) > 1 else "the features span"
        warnings.append(
            f"The world's {name!r} observations {finding}: {subject} [{actual_low[index]:.3g}, "
            f"{actual_high[index]:.3g}], expected [{low[index]:.3g}, {high[index]:.3g}]. "
            "Check their units and scale, or train the encoder on data from this world."
        )
    return warnings


def _compute_extremes(pairs: Pairs, name: str, split: range) -> tuple[Extremes, Extremes]:
    """Return the minimum and maximum of each feature group in `split`, [frames, group_count].

    Up to MAX_GROUPS features form one group each. More are grouped by their first axis if it is
    short enough, and otherwise form a single group.
    """
    features = pairs.features[name]
    size = math.prod(features.shape[1:])
    group_count = next(count for count in (size, *features.shape[1:2], 1) if count <= MAX_GROUPS)
    shape, rng = (-1, group_count, size // group_count), np.random.default_rng(0)
    indices = np.sort(pairs.sample_complete_indices(split, [name], MAX_SAMPLES, rng))
    lows, highs = np.zeros((2, len(indices), group_count))
    for start in range(0, len(indices), CHUNK_SIZE):
        chunk = slice(start, start + CHUNK_SIZE)
        values = features[indices[chunk]].reshape(shape)
        lows[chunk], highs[chunk] = values.min(axis=2), values.max(axis=2)
    return _replace_missing(lows), _replace_missing(highs)


def _replace_missing(extremes: Extremes) -> Extremes:
    """Replace the sentinels and infinities of `extremes` with their group's median, or 0."""
    groups = torch.from_numpy(extremes.T)
    valid = groups.isfinite() & ~find_all_sentinels(groups)
    medians = groups.where(valid, torch.nan).nanmedian(dim=1, keepdim=True).values
    return groups.where(valid, medians.nan_to_num()).numpy().T


def _compute_ranges(lows: Extremes, highs: Extremes) -> list[Range]:
    low = np.quantile(lows, OUTLIER_FRACTION, axis=0)
    high = np.quantile(highs, 1 - OUTLIER_FRACTION, axis=0)
    return list(zip(low.tolist(), high.tolist(), strict=True))
