"""Checks of raw observations that need no fitted statistics."""

import torch
from torch import Tensor

from ..data.batch import where_present
from ..interfaces.modality import Modality
from ..utils.errors import InputError
from .arrays import is_surely_all
from .statuses import NOT_FINITE, OUT_OF_RANGE


def screen_observations(modality: Modality, raw: Tensor) -> tuple[Tensor, dict[int, Tensor]]:
    """Return `raw` in the sensor's dtype with invalid samples zeroed, and masks by status.

    An integer sensor's observation arrives as floats if that dtype cannot hold it.
    """
    faults = {}
    if raw.is_floating_point() and not is_surely_all(finite := modality.is_finite(raw)):
        faults[NOT_FINITE], raw = ~finite, where_present(finite, raw)
    in_range = None
    if raw.dtype != modality.raw_dtype:
        original, raw = raw, raw.to(modality.raw_dtype)
        if not raw.is_floating_point():
            in_range = (raw == original).reshape(raw.shape[0], -1).all(dim=1)
    if (accepted := is_within_range(modality, raw)) is not None:
        in_range = accepted if in_range is None else in_range & accepted
    if in_range is not None and not is_surely_all(in_range):
        faults[OUT_OF_RANGE], raw = ~in_range, where_present(in_range, raw, torch.zeros_like(raw))
    return raw, faults


def is_within_range(modality: Modality, raw: Tensor) -> Tensor | None:
    """Return the mask [batch] of `is_in_range`, or else of `check`. None accepts all of `raw`."""
    in_range = modality.is_in_range(raw)
    if in_range is not None or torch.compiler.is_exporting() or _passes_check(modality, raw):
        return in_range
    return torch.tensor([_passes_check(modality, sample[None]) for sample in raw])


def _passes_check(modality: Modality, raw: Tensor) -> bool:
    try:
        modality.check(raw)
    except InputError:
        return False
    return True
