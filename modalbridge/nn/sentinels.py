"""Detection of sentinel values. It uses masks instead of branches, so that it can be traced."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..config.sentinel_codes import SENTINEL_INTERVALS, is_sentinel_code

_INTERVALS = torch.tensor(SENTINEL_INTERVALS)
# A channel that is either 0 or a smaller positive code is a flag.
_MAX_FLAG_VALUE = 2.0**33


def find_sentinels(values: Tensor, valid: Tensor, codes: Sequence[float] = ()) -> Tensor:
    """Return a mask of the sentinels among the float `values` [..., count] where `valid` is True.

    A sentinel is a conventional no-data code, such as -9999, 65535 or 3.4e38, or one of `codes`,
    whose distance from the other values along the last axis exceeds their range.
    """
    low, high = _compute_extremes(values, valid)
    intervals = (
        torch.cat([_INTERVALS, _INTERVALS.new_tensor([codes, codes])], dim=1)
        if codes
        else _INTERVALS
    )
    intervals = intervals.to(values.device)
    at_low = valid & (values == low) & is_sentinel_code(low.double(), intervals)
    at_high = valid & (values == high) & is_sentinel_code(high.double(), intervals)
    other_low, other_high = _compute_extremes(values, valid & ~(at_low | at_high))
    width = other_high - other_low  # -inf if there are no other values.
    has_two_levels = (width < 0) & (low < high)
    is_flag = (other_low == 0) & (other_high == 0) & (high < _MAX_FLAG_VALUE)
    is_low_isolated = (other_low - low > width) & ~has_two_levels
    is_high_isolated = (high - other_high > width) & ~has_two_levels & ~is_flag
    sentinels: Tensor = (at_low & is_low_isolated) | (at_high & is_high_isolated)
    return sentinels


def find_all_sentinels(values: Tensor) -> Tensor:
    """Like `find_sentinels` on the finite `values`, for any number of codes. Not traceable."""
    valid = finite = values.isfinite()
    while (sentinels := find_sentinels(values, valid)).any():
        valid = valid & ~sentinels
    return finite & ~valid


def _compute_extremes(values: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    low = values.where(valid, torch.inf).amin(dim=-1, keepdim=True)
    return low, values.where(valid, -torch.inf).amax(dim=-1, keepdim=True)
