"""Image augmentation for training."""

import torch
from torch import Tensor, nn


class RandomShift(nn.Module):
    """In training mode, translates each image by up to `distance` pixels, repeating its border.

    This is the augmentation of DrQ (Kostrikov, Yarats and Fergus, ICLR 2021).
    """

    def __init__(self, distance: int) -> None:
        super().__init__()
        self.distance = distance

    def forward(self, images: Tensor) -> Tensor:
        """Shift `images` [batch, channels, height, width]."""
        if not self.training:
            return images
        for axis, shape in ((2, (-1, 1)), (3, (-1,))):
            size, device = images.shape[axis], images.device
            offsets = torch.randint(2 * self.distance + 1, (len(images), 1, 1, 1), device=device)
            indices = torch.arange(size, device=device).view(shape) + offsets - self.distance
            images = images.gather(axis, indices.clamp(0, size - 1).expand_as(images))
        return images


class ColorJitter(nn.Module):
    """In training mode, changes each image's contrast and channel offsets, equally in its stack."""

    def __init__(self, strength: float, stack: int) -> None:
        super().__init__()
        self.strength, self.stack = strength, stack

    def forward(self, images: Tensor) -> Tensor:
        """Perturb `images` [batch, stack * channels, height, width]."""
        if not self.training:
            return images
        std, mean = torch.std_mean(images, dim=(1, 2, 3), keepdim=True)
        offsets = torch.randn_like(images[:, : images.shape[1] // self.stack, :1, :1])
        changes = (images - mean) * torch.randn_like(mean) + std * offsets.repeat(
            1, self.stack, 1, 1
        )
        return images + self.strength * changes
