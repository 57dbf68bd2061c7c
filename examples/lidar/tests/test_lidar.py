import numpy as np
import pytest
import torch

import modalbridge as mb
from modalbridge.testing import check
from modalbridge_lidar import LidarConfig
from modalbridge_lidar.lidar import Lidar
from modalbridge_lidar.vicreg import compute_regularizers

SCAN_SPEC = mb.SensorSpec(shape=(8,), dtype="float32", low=0, high=4)


@pytest.mark.parametrize("name", ["lidar", "vicreg", "room"])
def test_plugin_passes_contract_check(name):
    check(name)


def test_features_distinguish_missing_returns_from_short_ranges():
    features = Lidar(LidarConfig(), SCAN_SPEC).features(torch.tensor([[0, 1, 2, 3, 4, 9, -1, 1.0]]))
    assert features[0].tolist() == [[0, 0.75, 0.5, 0.25, 0, 0, 0, 0.75], [0, 1, 1, 1, 0, 0, 0, 1]]


def test_missing_return_has_no_range_gradient():
    lidar = Lidar(LidarConfig(stack=1), SCAN_SPEC)
    frames = lidar.features(torch.tensor([[0, 2, 2, 2, 2, 2, 2, 2.0]]))[:, None]
    prediction = torch.zeros(1, 1, 2, 8, requires_grad=True)
    lidar.error(prediction, frames).backward()
    assert (prediction.grad[0, 0, 0] != 0).tolist() == [False] + [True] * 7


def test_convolutions_are_rotation_equivariant():
    convolutions = Lidar(LidarConfig(stack=1, channels=[3]), SCAN_SPEC).trunk()[0][:-1]
    scan = torch.randn(1, 2, 8)
    torch.testing.assert_close(convolutions(scan.roll(2, -1)), convolutions(scan).roll(1, -1))


def test_regularizers_of_duplicate_dimensions_match_closed_form():
    # Both variances and the covariance are 1/4.
    z = torch.tensor([[-0.5, -0.5], [0, 0], [0.5, 0.5]])
    assert [term.item() for term in compute_regularizers(z)] == pytest.approx(
        [0.5, 1 / 16], abs=1e-3
    )


def test_ranges_match_pillar_and_wall_distances():
    world, env_indices = mb.make_world("room", 1, beams=8, lost_returns=0.0), np.array([0])
    world.reset(env_indices, np.array([0]))
    world.robot[0], world.heading[0], world.pillar[0] = -2.5, 1j, -2.5 + 1j
    ahead, left, behind, right = world.read("lidar", env_indices)[0, ::2]
    # The wall on the right is 5.5 m away, and out of range.
    assert [ahead, left, behind, right] == pytest.approx([0.6, 0.5, (9 - 2.5**2) ** 0.5, 0])
