"""Masking and reporting of the sentinel values in recorded or logged pairs."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray

from ..config.sentinel_codes import is_sentinel_code
from ..data.pairs import Pairs
from ..interfaces.modality import Modality
from ..monitoring.monitor import Monitor
from ..nn.scaler import Scaler
from ..nn.sentinels import find_all_sentinels

CHUNK_ELEMENTS = 2**20


def list_robust_scalers(modality: Modality) -> list[Scaler]:
    """Return the scalers of `modality` that mask sentinels."""
    return [x for x in modality.modules() if isinstance(x, Scaler) and x.robust]


def mask_sentinels(
    pairs: Pairs,
    modalities: Mapping[str, Modality],
    counts: Mapping[str, int],
    monitor: Monitor,
    masks_frames: bool = False,
) -> dict[str, int]:
    """Count the sentinels in `pairs`, and warn about them.

    Args:
        pairs: The recorded or logged pairs.
        modalities: The modalities of `pairs`, by name.
        counts: The number of sentinels that each modality's `features` has already masked.
        monitor: Receives the warnings.
        masks_frames: Whether to mark frames that have only sentinels as absent in `pairs`. An env's
            frames stay, because a policy must act on them.

    Returns:
        The number of sentinel values of each modality that has any.
    """
    totals = {}
    for name, modality in modalities.items():
        total = counts.get(name, 0)
        if len(pairs) and list_robust_scalers(modality):
            frame_counts = _count_frame_sentinels(pairs, name)
            total += int(frame_counts.sum())
            is_empty = frame_counts == pairs.features[name][0].size
            # Every pair must keep at least one modality.
            has_others = np.sum(list(pairs.present.values()), axis=0) > 1
            pairs.present[name][is_empty & has_others & masks_frames] = False
        if total:
            totals[name] = total
            monitor.record_warning(
                f"Masked {total:,} sentinel value(s) of {name!r} in {len(pairs):,} frames: no-data "
                "codes, such as -9999 or 65535, that lie far from the other values."
            )
    return totals


def _count_frame_sentinels(pairs: Pairs, name: str) -> NDArray[np.int64]:
    """Return the number of sentinel features in each frame of modality `name`, [steps]."""
    features, present = pairs.features[name].reshape(len(pairs), -1), pairs.present[name]
    # A sentinel is a column's finite extreme, so most columns need no further search.
    candidates = np.zeros(features.shape[1], bool)
    for chunk in np.array_split(features, min(features.size // CHUNK_ELEMENTS + 1, len(pairs))):
        for reduce in (np.min, np.max):
            candidates |= is_sentinel_code(reduce(chunk, 0, initial=0, where=np.isfinite(chunk)))
        pairs.release_pages()
    counts = np.zeros(len(pairs), np.int64)
    for column in np.flatnonzero(candidates):
        values = np.where(present, features[:, column].astype(np.float64), np.nan)
        counts += find_all_sentinels(torch.from_numpy(values)).numpy()
    return counts
