"""Observations in episode order, with action labels."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..utils.errors import InputError
from .pairs import Indices, Pairs


@dataclass(frozen=True)
class Demonstrations:
    """The labeled agent steps of a `Pairs` dataset.

    Attributes:
        pairs: The observations, one per env step.
        indices: The ascending indices in `pairs` of the labeled steps. A memory unrolls over them.
        labels: The target at each of `indices`: an agent action or, for discrete actions, float32
            probabilities [action_count].
    """

    pairs: Pairs
    indices: Indices
    labels: NDArray[Any]

    def __post_init__(self) -> None:
        if len(self.labels) != len(self.indices):
            raise InputError(f"Got {len(self.labels):,} labels for {len(self.indices):,} indices.")

    def __len__(self) -> int:
        return len(self.indices)

    @cached_property
    def starts(self) -> NDArray[np.bool_]:
        """A mask of the `indices` that are the first of their episode."""
        return np.diff(self.pairs.starts.cumsum()[self.indices], prepend=-1).astype(bool)
