"""Per-feature normalization that does not depend on the features' units."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .feature_statistics import FeatureStatistics, compute_feature_statistics

# A feature is nearly constant if its spread is below a fraction of its own mean, or of the largest
# spread. It is then linear only up to NEARLY_CONSTANT_LIMIT, in normalized units.
MEAN_FRACTION, SPREAD_FRACTION, NEARLY_CONSTANT_LIMIT = 1e-3, 1e-4, 30
_MAX_NORMALIZED = 1e30
_WIDE_DTYPES = torch.float64, torch.int64, torch.int32
# The additional buffers of a robust scaler, with the values that leave it affine.
_RAW_DEFAULTS = {"remainder": 0.0, "sentinel_low": -torch.inf, "sentinel_high": torch.inf}
_NORMALIZED_DEFAULTS = {
    "limit": torch.inf,
    "cutoff": torch.inf,
    "low": -3.0,
    "high": 3.0,
    "fill": 0.0,
}


class Scaler(nn.Module):
    """Per-feature normalization, whose statistics are fitted once and saved with the weights.

    It computes `(x - shift) / spread`, in float64 if it was fitted on 64-bit or int32 features.

    Args:
        shape: The shape of one sample.
        robust: Whether to exclude sentinels, infinities and outliers from the statistics. An
            infinity or a frequent sentinel then maps to just beyond the training range, and a
            rare sentinel to 0. A feature that has outliers or is nearly constant grows
            logarithmically beyond that range.
    """

    shift: Tensor
    spread: Tensor
    remainder: Tensor  # The part of an int64 feature's mean that `shift` cannot represent.
    sentinel_low: Tensor
    sentinel_high: Tensor
    limit: Tensor  # Normalized values beyond it are compressed.
    cutoff: Tensor  # Normalized values beyond it are masked.
    unseen_cutoff: Tensor  # The `cutoff` that `mask_unseen_values` applies.
    fill: Tensor  # The normalized value of a sentinel.
    low: Tensor  # The normalized value of -inf.
    high: Tensor  # The normalized value of inf.

    def __init__(self, shape: Sequence[int], robust: bool = True) -> None:
        super().__init__()
        self.robust, self.is_affine = robust, True
        self._defaults = _RAW_DEFAULTS | _NORMALIZED_DEFAULTS if robust else {}
        for name, value in ({"shift": 0.0, "spread": 1.0} | self._defaults).items():
            self.register_buffer(name, torch.full(tuple(shape), value))
        self.unseen_cutoff = nn.Buffer(torch.tensor(torch.inf), persistent=False)
        self.register_load_state_dict_pre_hook(Scaler._prepare_load)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_post_hook(Scaler._update_affine_flag)  # type: ignore[no-untyped-call]

    def fit(
        self,
        rows: Tensor,
        method: Literal["standard", "minmax"] = "standard",
        floor: float = 0.0,
        pooled_axes: int = 0,
    ) -> None:
        """Estimate `shift` and `spread` from the samples `rows`, of shape [batch, *shape].

        Args:
            method: "standard" uses the mean and standard deviation; "minmax" the minimum and range.
            floor: Soft lower bound on `spread`, as a fraction of its root mean square over
                features. It limits the amplification of near-constant features.
            pooled_axes: Number of leading axes of a sample over which statistics are pooled.
        """
        rows = rows.reshape(-1, *rows.shape[1 + pooled_axes :])
        if self.robust:
            self._set_dtype(torch.float64 if rows.dtype in _WIDE_DTYPES else torch.float32)
            self._fit_robustly(compute_feature_statistics(rows), method, floor)
            return
        rows = rows.float()
        if method == "minmax":
            shift, spread = rows.amin(dim=0), rows.amax(dim=0) - rows.amin(dim=0)
        else:
            spread, shift = torch.std_mean(rows, dim=0, correction=0)
        spread = _apply_floor(spread, floor)
        self.shift.copy_(shift)
        self.spread.copy_(torch.where(spread > 0, spread, 1))

    def mask_unseen_values(self, batches: Iterable[Tensor] = ()) -> None:
        """Map a nearly constant feature to 0 wherever it is far from its fitted values.

        The networks never learn such values. If they also train on `batches`, each [batch, *shape],
        a feature that has such a value there is not masked.
        """
        if self.robust:
            self.cutoff.copy_(self.unseen_cutoff)
            for batch in batches:
                has_moved = (self._apply_affine_map(batch).abs() > self.cutoff).any(dim=0)
                self.cutoff.masked_fill_(has_moved, torch.inf)

    def forward(self, x: Tensor) -> Tensor:
        """Normalize `x` [..., *shape], into float32."""
        normalized = result = self._apply_affine_map(x)
        if not self.is_affine:
            inner = normalized.clamp(-self.limit, self.limit)
            excess = (normalized - inner).clamp(-_MAX_NORMALIZED, _MAX_NORMALIZED)
            result = inner + excess.sign() * excess.abs().log1p()
            result = result.masked_fill(normalized.abs() > self.cutoff, 0)
            result = self.fill.where(self.is_sentinel(x), result)
        if self.robust and x.is_floating_point():
            result = normalized.clamp(self.low, self.high).where(x.isinf(), result)
        return result

    def invert(self, normalized: Tensor) -> Tensor:
        """Map `normalized` [..., *shape] back to the features' units, as float32."""
        if not self.is_affine:
            inner = normalized.clamp(-self.limit, self.limit)
            normalized = inner + (normalized - inner).sign() * (normalized - inner).abs().expm1()
        return (normalized * self.spread + self.shift).float()

    def is_sentinel(self, x: Tensor) -> Tensor:
        """Return a mask of the elements of `x` [..., *shape] that a robust scaler masks."""
        values = x.to(self.shift.dtype)
        return ((values <= self.sentinel_low) | (values >= self.sentinel_high)) & ~values.isinf()

    def _apply_affine_map(self, x: Tensor) -> Tensor:
        if self.shift.dtype == torch.float32:
            return ((x.float() if x.dtype == torch.float64 else x) - self.shift).div_(self.spread)
        if x.dtype != torch.int64:
            return ((x - self.shift) / self.spread).float()
        whole = self.shift.long()
        return (((x - whole).double() - self.remainder) / self.spread).float()

    def _fit_robustly(self, stats: FeatureStatistics, method: str, floor: float) -> None:
        is_constant = stats.std == 0
        center, spread = stats.mean, stats.std
        if method == "minmax":
            center, spread = stats.minimum, (stats.maximum - stats.minimum).where(~is_constant, 0)
        shift = stats.origin + center
        is_narrow = spread <= torch.maximum(
            MEAN_FRACTION * shift.abs(), SPREAD_FRACTION * spread.max()
        )
        # If no feature varies more, the variation is a signal on a large offset.
        is_narrow &= is_constant | (~is_narrow).any()
        spread = _apply_floor(spread, floor)
        # A constant feature is measured relative to its value.
        spread = spread.where(spread > 0, shift.abs().where(shift != 0, 1))
        self.shift.copy_(shift)
        self.spread.copy_(spread)
        self.remainder.copy_((stats.origin - shift.long()) + center)
        self.sentinel_low.copy_(stats.sentinel_low)
        self.sentinel_high.copy_(stats.sentinel_high)
        low = ((stats.minimum - center) / spread - 1) * stats.has_inliers
        high = ((stats.maximum - center) / spread + 1) * stats.has_inliers
        self.low.copy_(low)
        self.high.copy_(high)
        # The mean would pass for a measurement, but a distinct value takes examples to learn.
        fill = high.where(stats.sentinel_high.isfinite(), low)
        self.fill.copy_(fill * stats.has_frequent_sentinels)
        extent = torch.maximum(-low, high).clamp(min=1)
        is_bounded = stats.has_outliers | is_constant
        narrow_limit = extent.clamp(min=NEARLY_CONSTANT_LIMIT).where(is_narrow, torch.inf)
        self.limit.copy_(extent.where(is_bounded, narrow_limit))
        self.cutoff.fill_(torch.inf)
        cutoff = narrow_limit.masked_fill(is_constant, 0).masked_fill(stats.has_outliers, torch.inf)
        self.unseen_cutoff = cutoff.float()
        self._update_affine_flag()

    def _set_dtype(self, dtype: torch.dtype) -> None:
        for name in ("shift", "spread", *_RAW_DEFAULTS):
            setattr(self, name, self.get_buffer(name).to(dtype))

    def _prepare_load(self, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        """Adopt the dtype of `state`, and add the buffers that format-1 files lack."""
        if self.robust and (shift := state.get(f"{prefix}shift")) is not None:
            self._set_dtype(shift.dtype)
            for name, value in self._defaults.items():
                state.setdefault(prefix + name, torch.full_like(shift, value))

    def _update_affine_flag(self, *_: Any) -> None:
        bounds = (self.limit, self.sentinel_low, self.sentinel_high) if self.robust else ()
        self.is_affine = all(bound.isinf().all() for bound in bounds)


def _apply_floor(spread: Tensor, floor: float) -> Tensor:
    # Scaling by a power of two is exact, and keeps the squares in range.
    unit = torch.ldexp(torch.ones_like(spread.max()), spread.max().frexp().exponent - 1)
    squares = (spread / unit).square()
    return (squares + floor**2 * squares.mean()).sqrt() * unit if floor else spread
