import numpy as np
import pytest
import torch

import modalbridge as mb
from modalbridge.testing import check
from modalbridge_lidar import LidarConfig
from modalbridge_lidar.lidar import Lidar
from modalbridge_lidar.vicreg import spread_terms

RING = mb.SensorSpec(shape=(8,), dtype="float32", low=0, high=4)


@pytest.mark.parametrize("name", ["lidar", "vicreg", "room"])
def test_each_plugin_keeps_its_contract(name):
    check(name)


def test_a_lost_beam_is_not_a_near_wall():
    features = Lidar(LidarConfig(), RING).features(torch.tensor([[0, 1, 2, 3, 4, 9, -1, 1.0]]))
    assert features[0].tolist() == [[0, 0.75, 0.5, 0.25, 0, 0, 0, 0.75], [0, 1, 1, 1, 0, 0, 0, 1]]


def test_the_range_guessed_for_a_lost_beam_is_not_scored():
    lidar = Lidar(LidarConfig(stack=1), RING)
    frames = lidar.features(torch.tensor([[0, 2, 2, 2, 2, 2, 2, 2.0]]))[:, None]
    prediction = torch.zeros(1, 1, 2, 8, requires_grad=True)
    lidar.error(prediction, frames).backward()
    assert (prediction.grad[0, 0, 0] != 0).tolist() == [False] + [True] * 7


def test_the_convolutions_see_a_ring_with_no_seam():
    convolutions = Lidar(LidarConfig(stack=1, channels=[3]), RING).trunk()[0][:-1]
    scan = torch.randn(1, 2, 8)
    torch.testing.assert_close(convolutions(scan.roll(2, -1)), convolutions(scan).roll(1, -1))


def test_spread_terms_of_two_copies_of_one_dimension():
    # Each has a variance of 1/4, and so has their covariance.
    z = torch.tensor([[-0.5, -0.5], [0, 0], [0.5, 0.5]])
    assert [term.item() for term in spread_terms(z)] == pytest.approx([0.5, 1 / 16], abs=1e-3)


def test_beams_meet_the_pillar_and_the_wall():
    world, row = mb.make_world("room", 1, beams=8, lost_returns=0.0), np.array([0])
    world.reset(row, np.array([0]))
    world.robot[0], world.heading[0], world.pillar[0] = -2.5, 1j, -2.5 + 1j
    ahead, left, behind, right = world.read("lidar", row)[0, ::2]
    # The wall on the right is 5.5 m away, and out of range.
    assert [ahead, left, behind, right] == pytest.approx([0.6, 0.5, (9 - 2.5**2) ** 0.5, 0])
