import json

import numpy as np
import pytest
import torch

import modalbridge as mb
from modalbridge.training.latent_check import (
    compute_probe_r2,
    compute_relative_distance,
    compute_retrieval_accuracy,
    count_active_dimensions,
)
from tests.support.toys import SignpostWorld, make_pairs, make_signpost_recipe, make_vector_encoder

SAMPLES = np.random.default_rng(0).normal(size=(20_000, 3))


def train_and_check(b, kind="avae"):
    pairs = make_pairs(a=SAMPLES, b=b)
    pairs.state = SAMPLES.astype(np.float32)
    encoder = make_vector_encoder(kind, modality={"stack": 1}, steps=400, learning_rate=0.01)
    return mb.train_encoder(encoder, pairs).check


@pytest.mark.parametrize("kind", ["avae", "contrastive"])
def test_aligned_pairs_pass_the_check(kind):
    check = train_and_check(100 - 3 * SAMPLES, kind)
    assert (check.held_out, check.warning) == (1000, None)
    assert min(link.retrieval for link in check.links) > 0.8
    assert max(link.distance for link in check.links) < 0.05
    assert max(link.generation_error for link in check.links) < 0.25
    assert min(source.probe_r2 for source in check.sources) > 0.7


def test_shuffled_pairs_score_at_chance_and_warn():
    check = train_and_check(np.random.default_rng(1).permutation(SAMPLES))
    for link in (link for link in check.links if link.source != link.target):
        assert link.chance == pytest.approx(0.01)
        assert link.retrieval < 0.025
        assert link.distance == pytest.approx(1, abs=0.15)
        assert link.generation_error > 0.95
    assert check.sources[1].probe_r2 < 0.02
    assert "not aligned between a and b" in str(check.warning)


def test_retrieval_accepts_equal_observations_and_splits_ties():
    labels, constant = torch.arange(200) % 4, torch.zeros(200, 2)
    codes = torch.eye(4)[labels]
    assert compute_retrieval_accuracy(codes, codes, labels) == (1, 0.25)
    assert compute_retrieval_accuracy(codes, codes.roll(1, dims=1), labels) == (0, 0.25)
    assert compute_retrieval_accuracy(constant, constant, torch.arange(200)) == pytest.approx(
        (0.01, 0.01)
    )


def test_distance_is_0_for_equal_1_for_collapsed_and_2_for_opposite_latents():
    z = torch.tensor([[1.0], [-1]])
    assert [
        compute_relative_distance(z, z),
        compute_relative_distance(0 * z, 0 * z),
        compute_relative_distance(z, -z),
    ] == [0, 1, 2]


def test_active_dimensions_are_invariant_to_scale_and_rotation():
    z = torch.randn(500, 3) @ torch.linalg.qr(torch.randn(8, 3))[0].T + 1e-3 * torch.randn(500, 8)
    assert [count_active_dimensions(scale * z) for scale in (0, 0.01, 100)] == [0, 3, 3]


def test_probe_r2_averages_over_varying_features():
    z, independent = torch.randn(2, 4000, 1)
    state = torch.cat([1000 * z, independent, torch.ones_like(z)], dim=1)
    assert compute_probe_r2(z[::2], state[::2], z[1::2], state[1::2]) == pytest.approx(
        0.5, abs=0.01
    )


def test_too_few_held_out_pairs_produce_a_warning():
    perception = mb.train_encoder(
        make_vector_encoder("avae", steps=1), make_pairs(a=SAMPLES[:99], b=SAMPLES[:99])
    )
    assert "not checked" in perception.check.warning


def test_alignment_warning_precedes_agent_training_and_is_saved(monkeypatch, capsys):
    read, rng = SignpostWorld.read, np.random.default_rng(0)

    def read_noisy_voice(self, sensor, rows):
        observations = read(self, sensor, rows)
        return rng.random(observations.shape, np.float32) if sensor == "voice" else observations

    monkeypatch.setattr(SignpostWorld, "read", read_noisy_voice)
    recipe = make_signpost_recipe(data={"pairs": 8000})
    result = mb.run(recipe, "run")
    stderr = capsys.readouterr().err
    assert stderr.index("not aligned between sign and voice") < stderr.index("seed 0 agent")

    mb.write_report(mb.run(recipe, "again", progress=False))
    for name in ("run", "again"):
        results = json.loads((result.folder.parent / name / "results.json").read_text())
        [stored] = results["latents"]
        assert "not aligned" in stored["check"]["warning"]
    report = (result.folder.parent / "again/report.md").read_text()
    assert "## Latent check" in report
    assert "not aligned between sign and voice" in report


def test_misspelled_probe_is_rejected():
    with pytest.raises(mb.RecipeError, match=r"data\.probe: .*Did you mean 'state'"):
        mb.Recipe.load("quick", {"data.probe": "stat"})
