"""Hand-computed examples for PBL, its baselines and PopArt."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tianshou.algorithm.algorithm_base import _gae
from torch.distributions import Normal

from modalbridge.nn.values import PopArt, compute_gae
from modalbridge_memories.pixel_control.memory import compute_cell_changes, compute_control_loss
from modalbridge_memories.prediction import (
    compute_direction_error,
    compute_nce_loss,
    find_valid_pairs,
    reduce_mean,
    sample_negatives,
)
from modalbridge_memories.simcore_draw.memory import GECO, compute_total_kl


def make_tensor(*values):
    return torch.tensor(values, dtype=torch.float32)


def test_direction_error_compares_unit_vectors_and_penalizes_prediction_norm():
    # n(g) = (0.6, 0.8) and n(Z) = (1, 0), so 0.16 + 0.64. Then 0.02 * (5 - 1)^2.
    assert compute_direction_error(make_tensor(3, 4), make_tensor(2, 0)).item() == pytest.approx(
        0.8 + 0.32
    )


@pytest.mark.parametrize(("starts", "count"), [([1, 0, 0, 0, 0], 9), ([1, 0, 0, 1, 0], 4)])
def test_valid_pairs_stop_at_episode_start_and_sequence_end(starts, count):
    valid = find_valid_pairs(torch.tensor([starts]).bool(), torch.arange(5), torch.arange(1, 4))
    assert valid.sum() == count


def test_mean_of_empty_tensor_is_zero():
    assert reduce_mean(torch.zeros(0)).item() == 0


def test_pixel_control_loss_uses_discounted_cell_changes():
    images = torch.zeros(1, 3, 1, 4, 4)
    images[0, 1:, 0, 0] = 1
    changes = compute_cell_changes(images, 4)
    assert changes.flatten().tolist() == [0.25, 0]
    values = torch.zeros(1, 3, 2, 1, 1)
    values[0, -1, 1] = 1
    values.requires_grad_()
    actions, continues = torch.zeros(1, 2).long(), torch.tensor([[True, True]])
    loss = compute_control_loss(values, changes, actions, continues, 0.9)
    assert loss.item() == pytest.approx((1.06**2 + 0.9**2) / 4) == pytest.approx(0.4834)
    loss.backward()
    assert values.grad.flatten().tolist() == pytest.approx([-1.06 / 2, 0, -0.9 / 2, 0, 0, 0])
    # If the episode ends after the first step, its return is only its own change.
    loss = compute_control_loss(values, changes, actions, torch.tensor([[True, False]]), 0.9)
    assert loss.item() == pytest.approx(0.25**2 / 2)


def test_nce_loss_matches_closed_form():
    assert compute_nce_loss(make_tensor(0), make_tensor([0, 0])).item() == pytest.approx(
        2 * math.log(2)
    )
    assert compute_nce_loss(make_tensor(2), make_tensor([-1, 0])).item() == pytest.approx(
        0.630132, abs=1e-5
    )


@given(st.integers(2, 9))
def test_negatives_cover_every_index_except_positive(size):
    negatives = sample_negatives(torch.arange(size), 500, size)
    assert [set(indices) for indices in negatives.tolist()] == [
        set(range(size)) - {i} for i in range(size)
    ]


def test_draw_kl_sums_over_steps():
    a, b, j = (
        Normal(make_tensor([mean]), make_tensor([variance]).sqrt())
        for mean, variance in [(1, 1), (3, 4), (2, 0.5)]
    )
    assert compute_total_kl([(a, b), (j, a)]).item() == pytest.approx(1.414721, abs=1e-5)


def test_geco_increases_multiplier_while_error_exceeds_kappa():
    geco = GECO(kappa=0.25, step_size=0.1)
    assert geco(torch.tensor(0.75)).item() == 0.5
    assert geco.multiplier.item() == pytest.approx(1.051271, abs=1e-5)
    assert geco.eval()(torch.tensor(1.25)).item() == pytest.approx(geco.multiplier.item())
    assert geco.multiplier.item() == pytest.approx(math.exp(0.05))


def test_popart_updates_one_task_and_preserves_outputs():
    head, tasks = PopArt(1, tasks=2, rate=0.5), torch.arange(2)
    torch.nn.init.constant_(head.output.weight, 2)
    torch.nn.init.constant_(head.output.bias, 1)
    head.update_statistics(make_tensor(4), torch.tensor([0]))
    assert (head.mean.tolist(), head.square.tolist()) == ([2, 0], [8.5, 1])
    assert head.scale.tolist() == pytest.approx([2.121320, 1], abs=1e-5)
    assert head.output.weight.flatten().tolist() == pytest.approx([0.942809, 2], abs=1e-5)
    assert head.output.bias.tolist() == pytest.approx([-0.471405, 1], abs=1e-5)
    assert head.denormalize(head(make_tensor([3], [3]), tasks), tasks).tolist() == pytest.approx(
        [7, 7]
    )


def test_popart_averages_targets_per_task_and_clamps_scale():
    head = PopArt(1, tasks=2, rate=1)
    head.update_statistics(make_tensor(1, 1e6, 3, 1e6), torch.tensor([0, 1, 0, 1]))
    assert (head.mean.tolist(), head.scale.tolist()) == ([2, 1e6], [1, 1e-4])


def test_gae_matches_tianshou():
    rng = np.random.default_rng(0)
    value, next_value, reward = rng.normal(size=(3, 40))
    done = rng.random(40) < 0.2
    errors = torch.from_numpy(reward + 0.9 * next_value - value)
    actual = compute_gae(errors[None], torch.from_numpy(done)[None], 0.9 * 0.8)
    assert actual[0].numpy() == pytest.approx(
        _gae.py_func(value, next_value, reward, done, 0.9, 0.8)
    )
