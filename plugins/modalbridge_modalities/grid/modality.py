"""Unordered category codes, such as the object types in a MiniGrid observation."""

import torch
from torch import Tensor

import modalbridge as mb

from ..categorical import Categorical
from . import GridConfig

# RGB multipliers: large and distinct, so that adjacent codes get different colors.
COLOR_STEPS = 47, 71, 113


class Grid(Categorical):
    """A modality of integer category codes."""

    def __init__(self, config: GridConfig, sensor: mb.SensorSpec) -> None:
        config.check(sensor)
        self.codes = config.get_codes(sensor)
        super().__init__(config, sensor, sensor.shape, len(self.codes))

    def is_finite(self, raw: Tensor) -> Tensor:
        """Return a mask [batch] of the observations in `raw` that have no sentinel, like -9999."""
        return super().is_finite(raw) & ~self._find_sentinels(raw).any(dim=1)

    def count_sentinels(self, raw: Tensor) -> int:
        """Count the sentinels in `raw`."""
        return int(self._find_sentinels(raw).sum())

    def _find_sentinels(self, raw: Tensor) -> Tensor:
        """Return a mask [batch, size] of the no-data codes far outside `self.codes`."""
        values = raw.reshape(raw.shape[0], -1)
        if values.element_size() == 1:
            return torch.zeros_like(values, dtype=torch.bool)
        values = values.double()
        bounds = values.new_tensor([self.codes[0], self.codes[-1]]).expand(raw.shape[0], 2)
        rows = torch.cat([bounds, values], dim=1)
        is_outside = (values < self.codes.start) | (values >= self.codes.stop)
        return mb.find_sentinels(rows, rows.isfinite())[:, 2:] & is_outside

    def is_in_range(self, raw: Tensor) -> Tensor:
        """Return a mask [batch] of the observations in `raw` whose codes are in `self.codes`."""
        codes = raw.long().reshape(raw.shape[0], -1)
        return ((codes >= self.codes.start) & (codes < self.codes.stop)).all(dim=1)

    def check(self, raw: Tensor) -> None:
        """Raise InputError if `raw` has a code outside `self.codes`."""
        if not self.is_in_range(raw).all():
            low, high = map(int, raw.long().aminmax())
            raise mb.InputError(
                f"A grid observation has codes in [{low}, {high}], outside [{self.codes[0]}, "
                f"{self.codes[-1]}]. Increase the modality's `categories`."
            )

    def features(self, raw: Tensor) -> Tensor:
        """Convert the codes in `raw` to zero-based indices in a compact dtype."""
        dtype = torch.uint8 if self.classes <= 256 else torch.int16
        return (raw.long() - self.codes.start).clamp(0, self.classes - 1).to(dtype)

    def fit(self, features: Tensor) -> None:
        """Do nothing: codes need no scaling."""

    def preview(self, feature: Tensor) -> Tensor | str:
        """Render a 2-D or 3-D `feature` with one color per cell (black for 0), others as text."""
        if feature.ndim not in (2, 3):
            return " ".join(map(str, (feature.long() + self.codes.start).flatten().tolist()))
        cells = feature.long().reshape(*feature.shape[:2], -1)
        cell_ids = (cells * (1 + 16 * torch.arange(cells.shape[2]))).sum(dim=2, keepdim=True)
        return (cell_ids * torch.tensor(COLOR_STEPS) % 251).byte()
