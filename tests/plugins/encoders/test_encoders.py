"""Invariants of every built-in encoder."""

import math

import numpy as np
import pytest
import torch

import modalbridge as mb
from tests.support.toys import (
    ENCODERS,
    TINY,
    hash_weights,
    make_pairs,
    make_random_batch,
    make_signpost_recipe,
    make_vector_encoder,
)

parametrize_encoders = pytest.mark.parametrize("kind", ENCODERS)


@parametrize_encoders
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("absent", [[1, 4], [0, 1, 2, 3, 4], [0, 1, 2, 3, 4, 5]])
def test_absent_values_do_not_affect_latents_losses_or_gradients(kind, training, absent):
    batch, results = make_random_batch("abc"), []
    batch.present["b"][absent] = False
    for fill_value in (0, 1e6, math.nan):
        torch.manual_seed(0)
        encoder = make_vector_encoder(kind, "abc", modality={"norm": "batch"}).train(training)
        batch.readings["b"][absent] = fill_value
        loss = sum(encoder.losses(batch).values())
        loss.backward()
        gradients = [p.grad.flatten() for p in encoder.parameters() if p.grad is not None]
        results.append(torch.cat([loss[None], encoder.latent(batch).flatten(), *gradients]))
    assert results[0].equal(results[1])
    assert results[0].equal(results[2])


def test_batch_rejects_sample_with_no_modality():
    with pytest.raises(mb.InputError, match="no modality present"):
        mb.Batch({"a": torch.zeros(2, 1, 2, 3)}, {"a": torch.tensor([[True], [False]])})


@pytest.fixture(params=ENCODERS)
def trained(request):
    """An encoder with batch norm, trained on data with missing modalities."""
    values = np.random.default_rng(0).normal(size=(129, 3))
    pairs = make_pairs(a=values, b=-values, c=2 * values)
    pairs.present["a"][::3] = pairs.present["b"][::4] = False
    encoder = make_vector_encoder(request.param, "abc", modality={"norm": "batch"}, steps=5)
    return mb.train_encoder(encoder, pairs)


def test_latent_is_deterministic_and_independent_of_batch(trained):
    encoder, batch, before = trained.encoder, make_random_batch("abc", 7), hash_weights(trained)
    for bit, name in enumerate("abc"):
        batch.present[name][:, 0] = torch.arange(1, 8) >> bit & 1
    batched = encoder.latent(batch)
    assert batched.equal(encoder.latent(batch))
    for i in range(7):
        observations = {m: x[i : i + 1] for m, x in batch.readings.items() if batch.present[m][i]}
        single = encoder.latent(mb.Batch.complete(observations))
        assert single.shape == (1, 1, 4)
        torch.testing.assert_close(single[0], batched[i], atol=1e-5, rtol=0)
    assert hash_weights(trained) == before


def test_generate_keeps_shape_and_ignores_absent_modalities(trained):
    batch = make_random_batch("abc")
    batch.present["b"][:] = False
    before = trained.generate(batch, "b")
    assert before.shape == batch.readings["b"].shape
    batch.readings["b"].add_(5)
    assert trained.generate(batch, "b").equal(before)
    batch.readings["a"].add_(5)
    assert not trained.generate(batch, "b").allclose(before)


@pytest.mark.parametrize("kind", [kind for kind in ENCODERS if kind != "mvae"])
def test_encoder_transfers_with_default_settings(kind):
    """MVAE is excluded, because no term of its loss aligns the experts."""
    recipe = make_signpost_recipe(
        encoder={"type": kind, "steps": 300}, protocol={"controls": False}
    )
    result = mb.run(recipe, progress=False)
    assert [(row["method"], row["win_rate"]) for row in result.rows] == [(f"{kind}+dqn", 1)]
    assert result.latents[0].check.warning is None
    assert mb.Policy.load(result.folder / "seed-0/policy").act({"voice": [450, 0.3, 1]}) == 2


@parametrize_encoders
def test_perception_exports_as_single_graph(kind):
    perception = mb.Perception(make_vector_encoder(kind))
    state = perception.create_initial_state(3, ["a", "b"])
    state["frames/a"].normal_()
    state["present/a"][:] = state["present/b"][:] = True
    graph = torch.export.export(perception, (state,)).module()
    state["present/a"][0] = state["present/b"][1] = False
    torch.testing.assert_close(graph(state), perception(state))


@pytest.mark.parametrize("kind", ["gmc", "contrastive"])
def test_contrastive_weights_do_not_change_on_unpaired_data(kind):
    values = np.random.default_rng(0).normal(size=(200, 3))
    encoder = make_vector_encoder(kind, steps=3)
    before = [p.clone() for p in encoder.parameters()]
    mb.train_encoder(encoder, make_pairs(a=values, b=values), paired=False)
    assert all(a.equal(b) for a, b in zip(before, encoder.parameters(), strict=True))


@pytest.mark.parametrize(("kind", "limit"), [("m2vae", 5), ("mopoe", 10), ("muse", 10)])
def test_subset_encoders_reject_too_many_modalities(kind, limit):
    def load_recipe(count, kind):
        copies = {
            f"modalities.m{i}": {"type": "image", "sensor": "image"} for i in range(count - 2)
        }
        return mb.Recipe.load("quick", TINY | copies | {"encoder.type": kind})

    assert len(load_recipe(limit, kind).modalities) == limit
    with pytest.raises(
        mb.RecipeError, match=rf'encoder\.type: .*at most {limit} .*"mvae" or "gmc"'
    ):
        load_recipe(limit + 1, kind)
    assert [len(load_recipe(64, other).modalities) for other in ("mvae", "gmc")] == [64, 64]
