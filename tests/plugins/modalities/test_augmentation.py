"""`random_shift` and `color_jitter` perturb each training image, and leave evaluation unchanged."""

import pytest
import torch

import modalbridge as mb
from modalbridge_modalities.image.augmentation import ColorJitter, RandomShift


def test_each_image_gets_one_of_nine_shifts_in_training_only():
    images, module = torch.zeros(200, 2, 5, 7), RandomShift(1)
    images[:, :, 2, 3] = 1
    with mb.use_torch_seed(0):
        shifted = module(images)
    assert torch.equal(shifted[:, 0], shifted[:, 1])
    assert (shifted.sum(dim=(2, 3)) == 1).all()
    positions = {tuple(x) for x in shifted.nonzero()[:, 2:].tolist()}
    assert positions == {(row, column) for row in (1, 2, 3) for column in (2, 3, 4)}
    assert module.eval()(images) is images


def test_color_jitter_is_equal_within_a_stack_and_relative_to_the_contrast():
    frame = torch.tensor([[[-10.0, 10.0] * 50]]).expand(2000, 3, 1, 100)
    images, module = frame.repeat(1, 2, 1, 1), ColorJitter(0.2, stack=2)
    with mb.use_torch_seed(0):
        jittered = module(images)
    levels, contrasts = jittered.mean(dim=3), (jittered[..., 1] - jittered[..., 0]) / 2
    assert torch.equal(jittered[:, :3], jittered[:, 3:])
    assert (levels.std().item(), contrasts.std().item()) == pytest.approx((2, 2), rel=0.1)
    assert module.eval()(images) is images
