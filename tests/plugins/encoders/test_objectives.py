"""Each encoder's loss and latent, for fixed 1-D posteriors given as (mean, variance)."""

import math

import pytest
import torch
from torch import nn

import modalbridge as mb
from modalbridge_encoders.contrast import compute_info_nce, compute_nt_xent
from modalbridge_encoders.gaussian import Gaussian
from modalbridge_encoders.m2vae.encoder import compute_subset_weight
from modalbridge_encoders.mmvae.encoder import compute_mixture_log_density
from modalbridge_encoders.mvae.encoder import sample_subset
from tests.support.toys import FunctionModule, make_gaussian, make_random_batch, make_vector_encoder

POSTERIORS = {"a": (1, 1), "b": (3, 4), "c": (-1, 0.25)}
JOINT = 2, 0.5
PRIOR_A, PRIOR_B, PRIOR_JOINT = 0.5, 5.306853, 2.096574


def make_constant_head(*posterior):
    output = torch.cat(make_gaussian(*posterior))
    return FunctionModule(lambda x: output.expand(*x.shape[:-1], 2))


def make_fixed_encoder(kind, names="ab", **settings):
    """Make an encoder with constant posteriors, reconstruction weights 0 and other weights 1."""
    config = mb.Registry.installed().get("encoder", kind).config
    unit_weights = {key: 1 for key in ("alpha", "beta", "beta_top") if key in config.model_fields}
    defaults = {"latent_dim": 1, "weights": dict.fromkeys(names, 0), **unit_weights}
    encoder = make_vector_encoder(kind, names, **defaults | settings)
    heads = mb.Named({name: make_constant_head(*POSTERIORS[name]) for name in names})
    setattr(encoder, "top_heads" if kind == "muse" else "heads", heads)
    encoder.joint_head = make_constant_head(*JOINT)
    encoder.joint_heads = nn.ModuleList(make_constant_head(*JOINT) for _ in range(4))
    return encoder


def compute_total_loss(encoder, batch):
    return sum(encoder.losses(batch).values()).item()


def make_mixed_batch():
    """Make a batch of three samples: only a, only b, and both."""
    present = {"a": torch.tensor([[1], [0], [1]]) > 0, "b": torch.tensor([[0], [1], [1]]) > 0}
    return mb.Batch(make_random_batch("ab", 3).readings, present)


@pytest.fixture
def no_noise(monkeypatch):
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)


# Prior KLs: a 0.5, b 5.306853, c 0.818147. Symmetric KLs: ab 3.625, ac 11.125, bc 41.03125.
# KL(joint || a) = 0.596574 and KL(joint || b) = 0.727221. With the prior as an expert, a, b and
# ab have prior KLs of 0.221574, 0.191572 and 0.430156.
LOSSES = [
    ("avae", "ab", {}, PRIOR_A + PRIOR_B + 3.625),
    ("avae", "abc", {}, 62.40625),
    ("jmvae", "ab", {}, PRIOR_JOINT + 0.596574 + 0.727221),
    ("m2vae", "ab", {}, (PRIOR_A + PRIOR_B + 3.420368) / 2),
    ("m2vae", "ab", {"subset_weights": "equal"}, 9.227221),
    ("mvae", "ab", {}, 0.221574 + 0.191572 + 0.430156),
    ("mmvae", "ab", {}, 1.712488),
    ("mmvae", "ab", {"samples": 3}, 1.712488),
    ("mopoe", "ab", {}, (PRIOR_A + PRIOR_B + 0.430156) / 3),
    ("muse", "ab", {"beta": 0, "gamma": 0}, 0.430156 + (0.170910 + 0.233086) / 2),
]


@pytest.mark.parametrize(("kind", "names", "settings", "expected"), LOSSES)
@pytest.mark.parametrize("batch_size", [1, 5])
def test_loss_matches_hand_computed_value(kind, names, settings, expected, batch_size, no_noise):
    actual = compute_total_loss(
        make_fixed_encoder(kind, names, **settings), make_random_batch(names, batch_size)
    )
    assert actual == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("kind", "latents", "losses"),
    [
        ("avae", [1, 3, 1.4], [PRIOR_A, PRIOR_B, 9.431853]),
        ("jmvae", [1, 3, 2], [PRIOR_A, PRIOR_B, 3.420368]),
        ("m2vae", [1, 3, 2], [PRIOR_A, PRIOR_B, 4.613610]),
        ("mvae", [0.5, 0.6, 7 / 9], [0.221574, 0.191572, 0.843302]),
        # For a single expert at its mean, ln q - ln p = (mean^2 - ln variance) / 2.
        ("mmvae", [1, 3, 2], [0.5, (9 - math.log(4)) / 2, 1.712488]),
        ("mopoe", [1, 3, 7 / 9], [PRIOR_A, PRIOR_B, 2.079003]),
        ("muse", [0.5, 0.6, 7 / 9], [0.221574, 0.191572, 0.632155]),
    ],
)
def test_mixed_batch_uses_present_modalities_of_each_sample(kind, latents, losses, no_noise):
    encoder = make_fixed_encoder(kind, **({"beta": 0, "gamma": 0} if kind == "muse" else {}))
    assert encoder.latent(make_mixed_batch()).flatten().tolist() == pytest.approx(latents)
    assert sum(
        encoder.compute_terms(make_mixed_batch()).values()
    ).flatten().tolist() == pytest.approx(losses, abs=1e-5)


@pytest.mark.parametrize("kind", ["jmvae", "mopoe"])
def test_proper_subset_is_fused_without_prior(kind):
    assert make_fixed_encoder(kind, "abc").latent(
        make_random_batch("ab", 1)
    ).item() == pytest.approx(1.4)


@pytest.mark.parametrize(
    ("kind", "decodings"),
    [("avae", 1), ("jmvae", 1), ("m2vae", 1), ("mvae", 2), ("mopoe", 1), ("muse", 1)],
)
def test_reconstruction_is_summed_over_features_and_weighted(kind, decodings):
    encoder = make_vector_encoder(kind, "abc", weights={"a": 5})
    encoder.decoders = mb.Named(
        {m: FunctionModule(lambda z: torch.zeros(len(z), 6)) for m in "abc"}
    )
    losses = encoder.losses(mb.Batch.complete({m: torch.full((4, 1, 2, 3), 2.0) for m in "abc"}))
    assert losses["reconstruction/a"].item() == pytest.approx(decodings * 5 * 6 * 2**2)


def test_weights_scale_their_terms_and_kl_is_annealed():
    encoder = make_fixed_encoder("avae", alpha=2, beta=3, ramp=0.5)
    for encoder.progress, kl_scale in [(0.25, 0.5), (0.9, 1)]:
        losses = encoder.losses(make_random_batch("ab"))
        assert losses["association/a/b"].item() == pytest.approx(2 * 3.625)
        assert losses["prior/a"].item() == pytest.approx(kl_scale * 3 * 0.5)


def find_modules_with_gradients(encoder, loss):
    """Return the top-level submodules of `encoder` that get a non-zero gradient from `loss`."""
    encoder.zero_grad()
    loss.backward(retain_graph=True)
    names = [n for n, p in encoder.named_parameters() if p.grad is not None and p.grad.any()]
    return {".".join(name.split(".")[: 2 if "[" in name else 1]) for name in names}


def test_avae_reconstruction_trains_only_its_modality():
    encoder = make_vector_encoder("avae")
    loss = encoder.losses(make_random_batch("ab"))["reconstruction/a"]
    assert find_modules_with_gradients(encoder, loss) == {"trunks.[a]", "heads.[a]", "decoders.[a]"}


def test_jmvae_unimodal_encoders_get_gradients_only_from_kl():
    encoder = make_vector_encoder("jmvae")
    losses = encoder.losses(make_random_batch("ab"))
    joint = {"joint_trunks.[a]", "joint_trunks.[b]"}
    assert find_modules_with_gradients(encoder, losses["reconstruction/a"]) == joint | {
        "joint_head",
        "decoders.[a]",
    }
    assert find_modules_with_gradients(encoder, losses["imitation/a"]) == joint | {
        "joint_head",
        "trunks.[a]",
        "heads.[a]",
    }


@pytest.mark.parametrize(("kind", "term"), [("mopoe", "reconstruction/a"), ("mmvae", "bound")])
def test_mixture_reconstruction_trains_other_modalities(kind, term):
    encoder = make_vector_encoder(kind, beta=0, weights={"b": 0})
    assert "trunks.[b]" in find_modules_with_gradients(
        encoder, encoder.losses(make_random_batch("ab", 30))[term]
    )


def test_muse_top_terms_do_not_train_bottom_level():
    encoder = make_vector_encoder("muse")
    top = sum(v for name, v in encoder.losses(make_random_batch("ab")).items() if "top/" in name)
    assert find_modules_with_gradients(encoder, top) == {
        f"top_{x}.[{m}]" for x in ("heads", "decoders") for m in "ab"
    }


@pytest.mark.parametrize(
    "expected", [[1 / 2, 1 / 2], [1 / 3, 1 / 6, 1 / 3], [1 / 4, 1 / 12, 1 / 12, 1 / 4]]
)
def test_m2vae_reconstruction_weights_sum_to_one(expected):
    count = len(expected)
    weights = [compute_subset_weight(size + 1, count) for size in range(count)]
    assert weights == pytest.approx(expected)
    assert sum(w * math.comb(count - 1, k) for k, w in enumerate(weights)) == pytest.approx(1)


def test_m2vae_kl_terms_use_only_next_smaller_subsets():
    # All joint heads are equal, so only the six pair-to-unimodal KL terms are non-zero.
    kl_to_c = (math.log(0.25 / 0.5) + (0.5 + 9) / 0.25 - 1) / 2
    singles = (PRIOR_A + PRIOR_B + 0.818147) / 3
    pairs = (3 * PRIOR_JOINT + 2 * (0.596574 + 0.727221 + kl_to_c)) / 6
    actual = compute_total_loss(make_fixed_encoder("m2vae", "abc"), make_random_batch("abc"))
    assert actual == pytest.approx(singles + pairs + PRIOR_JOINT / 3)


def test_mvae_samples_intermediate_subsets_of_present_modalities():
    mask = torch.arange(5)[:, None] < torch.arange(1, 6).repeat(100)
    sampled = sample_subset(mask)
    assert not (sampled & ~mask).any()
    sizes = {(int(present), int(n)) for present, n in zip(mask.sum(0), sampled.sum(0), strict=True)}
    assert sizes == {(1, 0), (2, 0), (3, 2), (4, 2), (4, 3), (5, 2), (5, 3), (5, 4)}


def test_mmvae_mixture_density_matches_hand_computed_value():
    experts = Gaussian(
        *(x[:, None, None] for x in Gaussian.stack([make_gaussian(1, 1), make_gaussian(3, 4)]))
    )
    actual = compute_mixture_log_density(
        experts, torch.ones(2, 1, 1, dtype=torch.bool), experts.mean
    )
    assert actual.flatten().tolist() == pytest.approx([-1.347213, -2.065688], abs=1e-5)


def compute_gmc_loss(latents, temperature):
    encoder = make_vector_encoder("gmc", latent_dim=2, temperature=temperature)
    encoder.head = FunctionModule(lambda _: 3 * latents[:, None])
    return compute_total_loss(encoder, make_random_batch("ab", len(latents)))


@pytest.mark.parametrize(("temperature", "expected"), [(1, 1.102889), (0.3, 0.137835)])
def test_gmc_loss_of_orthogonal_latents_matches_closed_form(temperature, expected):
    assert expected == pytest.approx(2 * math.log(1 + 2 * math.exp(-1 / temperature)), abs=1e-6)
    assert compute_gmc_loss(torch.eye(2), temperature) == pytest.approx(expected, abs=1e-5)


def test_gmc_loss_of_equal_latents_counts_all_negatives():
    assert compute_gmc_loss(torch.ones(128, 2), 0.3) == pytest.approx(2 * math.log(255), abs=1e-5)


def test_gmc_uses_joint_encoder_only_for_complete_samples_and_does_not_renormalize():
    encoder, batch = make_vector_encoder("gmc", "abc").eval(), make_random_batch("abc")
    a, b = (encoder.latent(batch.only(name)) for name in "ab")
    torch.testing.assert_close(a.norm(dim=-1), torch.ones(6, 1))
    torch.testing.assert_close(encoder.latent(batch.only("a", "b")), (a + b) / 2)
    torch.testing.assert_close(encoder.latent(batch), encoder.encode_joint(batch))


@pytest.mark.parametrize("kind", ["gmc", "contrastive"])
def test_contrastive_losses_exclude_incomplete_samples(kind):
    encoder, batch = make_vector_encoder(kind), make_random_batch("ab")
    batch.present["a"][4] = batch.present["b"][5] = False
    complete = mb.Batch.complete({name: x[:4] for name, x in batch.readings.items()})
    assert compute_total_loss(encoder, batch) == pytest.approx(
        compute_total_loss(encoder, complete)
    )


@pytest.mark.parametrize(("batch_size", "temperature"), [(0, 1), (1, 1), (4, 0.5), (32, 0.1)])
def test_contrastive_losses_of_orthogonal_pairs_match_closed_forms(batch_size, temperature):
    z, others = torch.eye(batch_size), max(batch_size - 1, 0) * math.exp(-1 / temperature)
    assert compute_info_nce(z, z, temperature) == pytest.approx(math.log1p(others), abs=1e-5)
    assert compute_nt_xent(z, z, temperature) == pytest.approx(math.log1p(2 * others), abs=1e-5)
