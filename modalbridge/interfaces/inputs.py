"""The input specification of an agent's or a memory's networks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from torch import nn

from ..nn.freezing import set_training_mode
from .modality import Modality


@dataclass(frozen=True)
class Inputs:
    """Describes network inputs of shape [batch, size]."""

    size: int
    new_trunk: Callable[[], tuple[nn.Module, int]] | None = None
    modalities: Mapping[str, Modality] = field(default_factory=dict)
    """The modalities whose scaled frames are concatenated in the input. Empty for a latent."""

    def trunk(self) -> tuple[nn.Module, int]:
        """Build a feature extractor, and return it with its width. A latent gets the identity."""
        trunk, width = self.new_trunk() if self.new_trunk else (nn.Identity(), self.size)
        return set_training_mode(trunk), width
