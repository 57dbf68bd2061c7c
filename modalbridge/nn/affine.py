"""Affine maps that are fitted in closed form: latent whitening and principal components."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn

MAX_UNPROJECTED_FEATURES, COMPONENT_COUNT = 128, 64
# Added to each component's variance, as a fraction of the largest, to not amplify noise.
VARIANCE_FLOOR = 0.01


class AffineMap(nn.Module):
    """Computes (x - centre) @ matrix. It starts as the identity, truncated to `output_size`."""

    centre: Tensor
    matrix: Tensor

    def __init__(self, input_size: int, output_size: int) -> None:
        super().__init__()
        self.output_size = output_size
        self.register_buffer("centre", torch.zeros(input_size))
        self.register_buffer("matrix", torch.eye(input_size, output_size))

    def forward(self, inputs: Tensor) -> Tensor:
        """Map `inputs` [..., input_size] in float32, with autocast disabled."""
        device = inputs.device.type
        is_autocast = torch.is_autocast_enabled(device)  # Entering the context is slow.
        with torch.autocast(device, enabled=False) if is_autocast else nullcontext():
            return (inputs.float() - self.centre) @ self.matrix


class Whitening(AffineMap):
    """Emphasizes the latent directions on which the modalities agree."""

    def __init__(self, latent_dim: int) -> None:
        super().__init__(latent_dim, latent_dim)

    def fit(self, latents: Tensor) -> None:
        """Fit to `latents` [modalities, samples, latent_dim], paired along the sample axis.

        With T the covariance of all latents and W their covariance within a sample, the
        directions solve W v = w T v. Each is scaled to unit variance, then by its agreement
        1 - w, which for two modalities is the correlation between them.
        """
        modality_count, sample_count, size = latents.shape
        latents = latents.double()
        mean = latents.mean(dim=(0, 1))
        centered = (latents - mean).flatten(0, 1)
        residuals = (latents - latents.mean(dim=0)).flatten(0, 1)
        total = centered.T @ centered / len(centered)
        within = residuals.T @ residuals / (sample_count * max(modality_count - 1, 1))
        # The ridge term prevents the amplification of directions with near-zero variance.
        total += (1e-4 * total.trace() / size + 1e-12) * torch.eye(size, device=total.device)
        inverse_factor = torch.linalg.cholesky(total).inverse()
        eigenvalues, directions = torch.linalg.eigh(inverse_factor @ within @ inverse_factor.T)
        self.centre.copy_(mean)
        self.matrix.copy_(inverse_factor.T @ directions * (1 - eigenvalues).clamp(min=0))


def get_projected_size(input_size: int) -> int:
    """Return the output size of a `Projection` of `input_size` features."""
    return input_size if input_size <= MAX_UNPROJECTED_FEATURES else COMPONENT_COUNT


class Projection(AffineMap):
    """Keeps a small input as it is, and reduces a large one to its principal components."""

    def __init__(self, input_size: int) -> None:
        super().__init__(input_size, get_projected_size(input_size))

    def fit(self, samples: Tensor) -> None:
        """Fit to `samples` [samples, input_size]. It draws from torch's generator."""
        if self.output_size == len(self.centre):
            return
        self.centre.copy_(samples.mean(dim=0))
        rank = min(self.output_size, len(samples))
        _, singular_values, basis = torch.svd_lowrank(samples - self.centre, q=rank)
        variances = singular_values.square() / len(samples)
        scales = (variances + VARIANCE_FLOOR * variances[0] + 1e-12).rsqrt()
        self.matrix.zero_()[:, :rank] = basis * scales
