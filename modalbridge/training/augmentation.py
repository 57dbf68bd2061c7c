"""Perturbs an agent's training inputs so that they resemble those from other modalities."""

from collections.abc import Collection

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..inference.perception import Perception

# The fraction of episodes with private features, at the start and at the end of training.
INITIAL_FRACTION, FINAL_FRACTION = 0.9, 0.2


class LatentAugmentation:
    """Masks private features, and adds cross-modal residuals to the latent where they are masked.

    Without private features, every sample gets a residual.
    """

    def __init__(self, perception: Perception, modalities: Collection[str], noise: float) -> None:
        self._residuals = noise * perception.compute_latent_residuals(modalities)
        self._columns = perception.list_private_columns()

    def sample_masks(
        self, count: int, progress: float, rng: np.random.Generator
    ) -> NDArray[np.bool_]:
        """Draw whose private features `count` episodes see at `progress`, [count, modalities]."""
        if not self._columns:
            return np.ones((count, 0), bool)  # Without draws, so that `rng` does not advance.
        fraction = INITIAL_FRACTION + progress * (FINAL_FRACTION - INITIAL_FRACTION)
        keeps_all = rng.random((count, 1)) < fraction
        # Half of the other episodes keep a random subset, as when one of several sensors fails.
        keeps_some = (rng.random((count, 1)) < 0.5) & (len(self._columns) > 1)
        return keeps_all | (keeps_some & (rng.random((count, len(self._columns))) < 0.5))

    def apply(self, inputs: Tensor, masks: NDArray[np.bool_], rng: np.random.Generator) -> Tensor:
        """Perturb `inputs` [..., size], given `masks` [..., modalities] from `sample_masks`."""
        indices = rng.integers(len(self._residuals), size=inputs.shape[:-1])
        noise = self._residuals[torch.from_numpy(indices)].to(inputs.device)
        if not self._columns:
            return inputs + noise
        inputs, visible = inputs.clone(), torch.from_numpy(masks).to(inputs.device)
        for index, columns in enumerate(self._columns):
            inputs[..., columns] *= visible[..., index, None]
        flags = inputs[..., [columns.stop - 1 for columns in self._columns]]
        return inputs + noise * (1 - flags.amin(dim=-1, keepdim=True))
