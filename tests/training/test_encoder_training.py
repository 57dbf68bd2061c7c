import math

import numpy as np
import pytest
import torch

import modalbridge as mb
from modalbridge.nn.affine import Whitening
from tests.support.toys import make_pairs, make_vector_avae

SAMPLES = np.random.default_rng(0).normal(size=(2000, 3))


def test_training_aligns_modalities_regardless_of_scale():
    encoder = make_vector_avae(modality={"stack": 1}, steps=600, batch_size=64, latent_dim=3)
    other = 440 + 1e3 * SAMPLES[:, ::-1]
    mb.train_encoder(encoder, make_pairs(a=SAMPLES, b=other))
    a, b = (
        encoder.latent(mb.Batch.complete({name: torch.tensor(samples[-100:, None, None]).float()}))
        for name, samples in [("a", SAMPLES), ("b", other)]
    )
    nearest = torch.cdist(a[:, 0], b[:, 0]).argmin(dim=1)
    assert (nearest == torch.arange(100)).float().mean() > 0.8  # Chance is 0.01.


def test_held_out_pairs_do_not_affect_statistics_or_weights():
    states = []
    for outlier in (0, 1e4):
        torch.manual_seed(0)
        pairs, encoder = make_pairs(a=SAMPLES, b=SAMPLES), make_vector_avae(steps=5)
        assert len(pairs.held_out) == 100
        pairs.features["a"][pairs.held_out] = outlier
        states.append(mb.train_encoder(encoder, pairs).state_dict())
    torch.testing.assert_close(*states, atol=0, rtol=0)


def test_nan_loss_raises_and_names_its_term():
    # Without whitening or enough pairs for a latent check, no later step would raise on a NaN.
    encoder = make_vector_avae(steps=5, whiten=False)
    encoder.decoders["b"][-1].bias.data[0] = math.nan
    with pytest.raises(mb.TrainingError, match="'reconstruction/b' became nan at step 1"):
        mb.train_encoder(encoder, make_pairs(a=SAMPLES[:99], b=SAMPLES[:99]))


def test_pairs_missing_a_modality_are_rejected():
    with pytest.raises(mb.InputError, match=r"lacks modalities \['b'\]"):
        mb.train_encoder(make_vector_avae(), make_pairs(a=SAMPLES))


def test_whitening_scales_each_direction_by_its_correlation():
    # The correlation is 1/2 for equal signal and noise, 1 without noise, and 0 without signal.
    shared = torch.randn(100_000, 3) * torch.tensor([3.0, 1, 0])
    latents = 7 + shared + torch.randn(2, 100_000, 3) * torch.tensor([0, 1, 2.0])
    whitening = Whitening(3)
    whitening.fit(latents @ (mixing := torch.linalg.qr(torch.randn(3, 3)).Q))
    std, mean = torch.std_mean(whitening(latents[0] @ mixing), dim=0)
    assert std.tolist() == pytest.approx([1, 0.5, 0], abs=0.02)
    assert mean.tolist() == pytest.approx([0, 0, 0], abs=0.02)


@pytest.mark.parametrize("whiten", [True, False])
def test_whitening_is_fitted_only_when_enabled(whiten):
    encoder = make_vector_avae("a", steps=5, whiten=whiten)
    latents = mb.train_encoder(encoder, make_pairs(a=SAMPLES)).examples[0]
    assert latents.T.cov().allclose(torch.eye(4), atol=0.1) == whiten
