"""The protocols that are not zero-shot."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import modalbridge as mb
from modalbridge.reporting.score_table import build_score_table
from modalbridge.training.collectors import DropoutCollector
from tests.support.toys import (
    ENCODERS,
    SignpostWorld,
    hash_weights,
    make_pairs,
    make_random_batch,
    make_signpost_recipe,
    make_small_dqn,
    make_vector_encoder,
)

BOTH_SENSORS = ["sign", "voice"]


def test_sensor_dropout_learns_each_modality_of_unaligned_latent():
    unaligned = {"alpha": 0, "whiten": False}
    agent = {"latent_noise": 0, "steps": 6000}
    protocol = {"type": "sensor_dropout", "train": BOTH_SENSORS, "test": "all", "controls": False}
    result = mb.run(
        make_signpost_recipe(encoder=unaligned, agent=agent, protocol=protocol), progress=False
    )
    assert [(row["protocol"], row["win_rate"]) for row in result.rows] == [
        ("sensor_dropout", 1)
    ] * 3


@pytest.mark.parametrize(("chance", "both_fraction"), [(0.2, 0.64), (0.5, 0.25), (1, 0)])
def test_dropout_matches_probability_and_duration_and_keeps_one_modality(chance, both_fraction):
    world, env_indices = mb.make_world("pendulum", 2000), np.arange(2000)
    perception, rng = mb.Perception(make_vector_encoder("avae")), np.random.default_rng(0)
    agent = make_small_dqn(4, mb.DiscreteActions(count=2))
    dropout = mb.Dropout(chance=chance, frames=10)
    collector = DropoutCollector(agent, perception, ["a", "b"], world, rng, dropout)
    masks = []
    for first in (True, False):
        collector.observe(env_indices, {name: torch.zeros(2000, 3) for name in "ab"}, first)
        state = collector._states.get(env_indices)
        masks.append(torch.stack([state[f"present/{x}"] for x in perception.modalities]))
    assert masks[0].any(dim=0).all()
    assert masks[0].all(dim=0).float().mean() == pytest.approx(both_fraction, abs=0.03)
    assert 0.02 < (masks[0] != masks[1]).any(dim=0).float().mean() < 0.1


def test_frame_stack_restarts_after_dropout():
    world, env_indices = mb.make_world("pendulum", 200), np.arange(200)
    perception, rng = mb.Perception(make_vector_encoder("avae")), np.random.default_rng(0)
    agent = make_small_dqn(4, mb.DiscreteActions(count=2))
    collector = DropoutCollector(agent, perception, ["a", "b"], world, rng, mb.Dropout(frames=1))
    states = []
    for value in (1.0, 2.0):
        collector.observe(
            env_indices, {name: torch.full((200, 3), value) for name in "ab"}, value == 1
        )
        states.append(collector._states.get(env_indices))
    before, after = (state["present/a"] for state in states)
    stacks = states[1]["frames/a"][..., 0]
    assert stacks[after & before].unique(dim=0).tolist() == [[1, 2]]
    assert stacks[after & ~before].unique(dim=0).tolist() == [[2, 2]]


@pytest.mark.parametrize("kind", ENCODERS)
def test_refit_aligns_other_modalities_and_preserves_anchor_latent(kind):
    features = np.random.default_rng(0).normal(size=(2000, 3))
    pairs = make_pairs(a=features, b=-features)
    encoder = make_vector_encoder(kind, modality={"norm": "batch"}, steps=1, whiten=False)
    before = mb.train_encoder(encoder, pairs)
    original_hash, batch = hash_weights(before), make_random_batch("a")
    after = mb.refit(before, pairs, ["a"], 150, 0.01)
    assert after.encoder.latent(batch).equal(before.encoder.latent(batch))
    assert hash_weights(before) == original_hash
    assert after.check.links[1].distance < before.check.links[1].distance / 2


def make_calibration_recipe(**protocol):
    protocol = {"type": "calibrate", "pairs": 600, "steps": 200, "learning_rate": 0.01, **protocol}
    unaligned = {"alpha": 0, "whiten": False}
    return make_signpost_recipe(encoder=unaligned, agent={"latent_noise": 0}, protocol=protocol)


def test_calibration_aligns_sensor_and_labels_all_tables():
    result = mb.run(make_calibration_recipe(test=[["sign"], ["voice"]]), progress=False)
    win_rates = {(row["method"], *row["test"]): row["win_rate"] for row in result.rows}
    assert (
        win_rates["avae+dqn", "voice"]
        == win_rates["avae+dqn", "sign"]
        == win_rates["uncalibrated", "sign"]
        == 1
    )
    assert win_rates["uncalibrated", "voice"] < 0.7
    warnings = [(report.stage, bool(report.check.warning)) for report in result.latents]
    assert warnings == [("encoder", True), ("refit", False)]
    assert {row[0] for row in build_score_table(result.rows).rows} == {"calibrate"}
    for table in mb.write_report(result)[1]:
        assert all("calibrate" in row for row in table.rows), table.title


def test_insufficient_disk_space_is_reported_before_any_stage(monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(mb.RecipeError, match=r"protocol\.pairs: the pairs need about 28\.0 GB"):
        mb.run(make_calibration_recipe(pairs=10**9))
    assert not list(Path("cache").iterdir())


def test_on_policy_pairs_have_expected_random_action_fraction():
    result = mb.run(make_signpost_recipe(), progress=False)
    policy = mb.Policy.load(result.folder / "seed-0/policy")
    world = SignpostWorld(make_signpost_recipe().world.config, 4)
    driver = mb.Driver(policy, ["sign"], random_share=0.3)
    voice = {"voice": policy.modalities["voice"]}
    pairs = mb.collect_pairs(world, voice, mb.DataConfig(pairs=4000), driver=driver)
    is_correct = (pairs.previous_actions == pairs.state[:, 0])[~pairs.starts]
    assert is_correct.mean() == pytest.approx(0.7 + 0.3 / 3, abs=0.03)


@pytest.mark.parametrize(
    ("protocol", "message"),
    [
        ({"type": "sensor_dropout"}, "at least two"),
        ({"type": "calibrate", "train": BOTH_SENSORS}, "Omit one"),
    ],
)
def test_ineffective_protocol_config_is_rejected(protocol, message):
    with pytest.raises(mb.RecipeError, match=rf"protocol\.train: .*{message}"):
        make_signpost_recipe(protocol=protocol)
