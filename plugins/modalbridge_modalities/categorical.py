"""Base class of categorical modalities: one-hot inputs and a cross-entropy loss."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import modalbridge as mb

# The default loss weight scales every modality to this many categorical variables.
REFERENCE_SIZE = 64


class Categorical(mb.Modality):
    """A modality whose observation has one of `classes` categories at each element of `shape`."""

    def __init__(
        self, config: mb.ModalityConfig, sensor: mb.SensorSpec, shape: Sequence[int], classes: int
    ) -> None:
        super().__init__(config, sensor)
        self.classes = classes
        self._shape = config.stack, *shape, classes

    def to_indices(self, frames: Tensor) -> Tensor:
        """Convert `frames` to class indices, int64 [batch, stack, *shape]. By default, cast."""
        return frames.long()

    def from_indices(self, indices: Tensor) -> Tensor:
        """Convert class `indices` back to frames, which by default are the indices."""
        return indices

    def scale(self, frames: Tensor) -> Tensor:
        """One-hot encode `frames`, flattened because `scatter_` is slow on a short axis."""
        indices = self.to_indices(frames)
        size = math.prod(indices.shape[1:]) * self.classes
        columns = indices.flatten(1) + torch.arange(0, size, self.classes, device=frames.device)
        one_hot = torch.zeros(indices.shape[0], size, device=frames.device)
        return one_hot.scatter_(1, columns, 1.0).reshape(*indices.shape, self.classes)

    def trunk(self) -> tuple[nn.Module, int]:
        """Build an MLP over the one-hot frames, and return it with its output width."""
        return self.dense_trunk(math.prod(self._shape))

    def decoder(self, latent_dim: int) -> nn.Module:
        """Build an MLP from `latent_dim` to the logits of every class and element."""
        return self.dense_decoder(latent_dim, math.prod(self._shape))

    def error(self, prediction: Tensor, frames: Tensor) -> Tensor:
        """Compute the cross-entropy of logits `prediction` against `frames`, summed to [batch]."""
        logits, targets = prediction.float().reshape(-1, self.classes), self.to_indices(frames)
        errors = F.cross_entropy(logits, targets.flatten(), reduction="none")
        return errors.reshape(len(prediction), math.prod(self._shape[:-1])).sum(dim=1)

    def expected(self, prediction: Tensor) -> Tensor:
        """Return the frames of the most likely classes under the logits `prediction`."""
        return self.from_indices(prediction.unflatten(1, self._shape).argmax(dim=-1)).float()

    @property
    def error_weight(self) -> float:
        """The default loss weight, inversely proportional to the number of elements."""
        return REFERENCE_SIZE / math.prod(self._shape[:-1])
