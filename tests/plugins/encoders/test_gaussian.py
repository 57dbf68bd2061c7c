import math

import pytest
import torch

from modalbridge_encoders.gaussian import (
    Gaussian,
    compute_kl,
    compute_log_density,
    compute_prior_kl,
    compute_symmetric_kl,
    multiply_experts,
)
from modalbridge_encoders.subsets import build_subset_masks, multiply_subsets
from tests.support.toys import make_gaussian


def test_kl_divergences_match_closed_forms():
    a, b = make_gaussian(1, 1), make_gaussian(3, 4)
    assert compute_prior_kl(a) == pytest.approx(0.5)
    assert compute_prior_kl(b) == pytest.approx((4 + 9 - 1 - math.log(4)) / 2)
    assert compute_kl(a, b) == pytest.approx((math.log(4) + 5 / 4 - 1) / 2)
    assert compute_kl(b, a) == pytest.approx((8 - 1 - math.log(4)) / 2)
    assert compute_symmetric_kl(a, b) == pytest.approx(3.625)
    assert compute_kl(make_gaussian(0, 1), a) == compute_kl(a, make_gaussian(0, 1)) == 0.5


def test_log_density_matches_torch_normal():
    q, z = Gaussian(*torch.randn(2, 5, 3)), torch.randn(5, 3)
    normal = torch.distributions.Normal(q.mean, (q.log_variance / 2).exp())
    torch.testing.assert_close(compute_log_density(q, z), normal.log_prob(z).sum(dim=1))


@pytest.mark.parametrize(
    ("experts", "prior", "mean", "variance"),
    [
        ([(1, 1), (3, 4)], 0, 1.4, 0.8),
        ([(0, 1), (2, 1)], 0, 1, 1 / 2),
        ([(0, 1), (2, 1)], 1, 2 / 3, 1 / 3),
        ([(1, 1)], 1, 0.5, 0.5),
        ([(3, 4)], 1, 0.6, 0.8),
        ([(1, 1), (3, 4)], 1, 7 / 9, 4 / 9),
    ],
)
def test_product_of_experts_adds_precisions(experts, prior, mean, variance):
    stacked = Gaussian.stack(make_gaussian(*expert) for expert in experts)
    product = multiply_experts(stacked, torch.ones(len(experts), dtype=torch.bool), prior)
    actual = product.mean.item(), product.log_variance.exp().item()
    assert actual == pytest.approx((mean, variance))


def test_subset_products_match_individual_products_under_autocast():
    experts = Gaussian(*torch.randn(2, 3, 4, 1, 5))
    members, _ = build_subset_masks(torch.ones(3, 4, 1, dtype=torch.bool))
    assert len(members.unique(dim=0)) == 7
    with torch.autocast("cpu", torch.bfloat16):
        actual = multiply_subsets(experts, members, prior=1)
    expected = [multiply_experts(experts, subset[:, None, None], prior=1) for subset in members]
    torch.testing.assert_close(actual, Gaussian.stack(expected))


def test_subset_mask_selects_subsets_of_present_modalities():
    members, available = build_subset_masks(torch.tensor([True, False, True])[:, None, None])
    assert members[available[:, 0, 0]].int().tolist() == [[1, 0, 0], [0, 0, 1], [1, 0, 1]]


def test_extreme_log_variances_give_finite_losses_and_gradients():
    output = torch.tensor([[1.0, 100], [-1, -100]], requires_grad=True)
    wide, narrow = Gaussian.from_output(output[0]), Gaussian.from_output(output[1])
    fused = multiply_experts(Gaussian.stack([wide, narrow]), torch.tensor([True, True]))
    loss = compute_symmetric_kl(wide, narrow) + compute_prior_kl(wide) + compute_prior_kl(fused)
    loss.backward()
    assert loss.isfinite()
    assert output.grad.isfinite().all()
