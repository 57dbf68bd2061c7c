"""The `imitation` protocol clones logged actions, and scores them on held-out episodes only."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

import modalbridge as mb
from modalbridge.cli.shared import print_result
from modalbridge.export.flat_controller import FlatController
from modalbridge.pipeline.logged_data import split_episodes
from modalbridge.training.logged_actions import infer_action_space
from tests.support.toys import ROOT, create_registry, hash_weights

EPISODE_COUNT, LENGTH = 10, 40
VECTOR = {"type": "vector", "hidden": [32], "decoder_hidden": [16], "stack": 1}


def make_logs():
    """Return logs of a point on a circle. The action is its next position, in units of 100."""
    rng = np.random.default_rng(0)
    angles = (rng.uniform(0, 7, (EPISODE_COUNT, 1)) + 0.3 * np.arange(LENGTH)).ravel()

    def get_positions(angles):
        return np.stack([500 + 100 * np.cos(angles), 20 * np.sin(angles)], 1).astype(np.float32)

    return {
        "episode": np.arange(len(angles)) // LENGTH,
        "joints": get_positions(angles),
        "camera": np.cos(angles[:, None] + np.arange(3)).astype(np.float32),
        "actions": get_positions(angles + 0.3),
    }


def make_recipe(path, logs, **tables):
    np.savez(path, **logs)
    values = {
        "modalities": {"joints": VECTOR, "camera": VECTOR},
        "data": {"path": str(path)},
        "encoder": {"type": "avae", "latent_dim": 4, "steps": 150, "batch_size": 32},
        "agent": {
            "type": "bc",
            "hidden": [32],
            "steps": 150,
            "batch_size": 48,
            "learning_rate": 0.01,
        },
        "protocol": {
            "type": "imitation",
            "train": ["joints", "camera"],
            "test": "all",
            "controls": False,
        },
    }
    for name, table in tables.items():
        values[name] = values.get(name, {}) | table if isinstance(table, dict) else table
    return mb.Recipe.from_dict(values, registry=create_registry())


def run_imitation(directory, logs, report=False, **tables):
    directory = Path(directory).absolute()
    recipe = make_recipe(directory.with_suffix(".npz"), logs, **tables)
    result = mb.run(
        recipe, directory, cache=directory.parent / "cache", progress=False, report=report
    )
    return result, mb.Policy.load(directory / "seed-0/policy", registry=recipe.registry)


def get_score(result, method, test, offset=0):
    scores = (x for x in result.offline_scores if not x.fault)
    [score] = [x for x in scores if (x.method, x.test, x.offset) == (method, test, offset)]
    return score


@pytest.fixture(scope="module")
def cloned(tmp_path_factory):
    faults = [{"kind": "dead", "sensor": "joints", "onset": [0]}]
    directory = tmp_path_factory.mktemp("imitation") / "run"
    return run_imitation(directory, make_logs(), report=True, agent={"chunk": 3}, faults=faults)


def test_one_policy_predicts_actions_and_chunks_from_each_sensor(cloned):
    result, policy = cloned
    logs = make_logs()
    for sensor in ("joints", "camera"):
        assert get_score(result, "avae+bc", [sensor], offset=2).r2 > 0.95
        policy.reset()
        action = policy.act({sensor: logs[sensor][170]})
        np.testing.assert_allclose(policy.predict_chunk(), logs["actions"][170:173], atol=15)
        np.testing.assert_allclose(policy.predict_chunk()[0], action)
    flat = FlatController(policy)
    inputs = flat.create_initial_inputs(1) | {"present/camera": torch.tensor([True])}
    outputs = flat(inputs | {"reading/camera": torch.from_numpy(logs["camera"][170:171])})
    np.testing.assert_allclose(
        outputs["action_chunk"][0].detach(), policy.predict_chunk(), atol=1e-3
    )


def test_scores_equal_those_of_the_deployed_policy_and_the_controls(cloned):
    (result, policy), logs = cloned, make_logs()
    is_held_out = logs["episode"] % 5 == 4
    logged, policy = logs["actions"][is_held_out], policy.with_fallback(health_model=False)
    for method, test, predicted in [
        ("avae+bc", ["camera"], [policy.act({"camera": x}) for x in logs["camera"][is_held_out]]),
        ("mean action", [], logs["actions"][~is_held_out].mean(axis=0)),
        ("copy state", ["joints"], logs["joints"][is_held_out]),
    ]:
        score, errors = get_score(result, method, test), np.square(predicted - logged)
        assert score.r2 == pytest.approx(1 - errors.mean(0).sum() / logged.var(0).sum(), abs=1e-4)
        assert score.rmse == pytest.approx(errors.mean() ** 0.5, rel=1e-3)
    assert get_score(result, "copy state", ["joints"], offset=2).frames == 2 * (LENGTH - 2)


def test_dead_sensor_falls_back_to_the_other(cloned):
    result = cloned[0]
    scores = {score.fallback: score for score in result.offline_scores if score.fault}
    assert scores[True].r2 == pytest.approx(get_score(result, "avae+bc", ["camera"]).r2, abs=1e-4)
    assert scores[True].detected == 1
    assert scores[True].fault_free == pytest.approx(
        get_score(result, "avae+bc", ["camera", "joints"]).r2, abs=1e-4
    )


def test_results_say_that_they_are_offline(cloned, capsys):
    result = mb.Result.load(cloned[0].folder)
    print_result("run", result)
    for text in (capsys.readouterr().out, (result.folder / "report.html").read_text()):
        assert "These are offline measures" in text
        assert "copy state" in text
    assert result.offline_scores == cloned[0].offline_scores


def test_held_out_episodes_do_not_affect_the_policy(tmp_path):
    logs, hashes = make_logs(), set()
    tables = {"agent": {"steps": 3}, "encoder": {"steps": 3}, "protocol": {"train": ["joints"]}}
    for name in ("original", "changed"):
        policy = run_imitation(tmp_path / name, logs, **tables)[1]
        hashes.add((hash_weights(policy.controller), policy.spec.actions))
        for key in ("joints", "camera", "actions"):
            logs[key][logs["episode"] % 5 == 4] *= 3
    assert len(hashes) == 1


def test_zero_shot_transfer_keeps_the_encoder_frozen_and_has_a_direct_control(tmp_path):
    protocol = {
        "train": ["joints"],
        "test": "all",
        "controls": True,
        "refit_steps": 100,
        "refit_rate": 0.01,
    }
    result, policy = run_imitation(tmp_path / "a", make_logs(), protocol=protocol)
    assert get_score(result, "avae+bc", ["camera"]).r2 > 0.8
    assert get_score(result, "direct", ["camera"]).r2 > 0.95
    by_joints, by_both = (
        get_score(result, "avae+bc", x) for x in (["joints"], ["camera", "joints"])
    )
    assert by_both.rmse == by_joints.rmse
    other = run_imitation(
        tmp_path / "b", make_logs(), protocol=protocol | {"controls": False}, agent={"steps": 2}
    )[1]
    assert hash_weights(policy.controller.perception) == hash_weights(other.controller.perception)


def test_cloned_policy_is_continued(cloned, tmp_path):
    agent = {"from": str(cloned[0].folder), "steps": 1, "learning_rate": 1e-6}
    result, _ = run_imitation(tmp_path / "run", make_logs(), agent=agent)
    assert get_score(result, "avae+bc", ["camera"]).r2 > 0.95


def test_memory_recalls_a_cue_for_discrete_actions(tmp_path):
    cues = np.random.default_rng(0).integers(3, size=100).repeat(4)
    sign = np.eye(3, dtype=np.float32)[cues] * (np.arange(400) % 4 == 0)[:, None]
    logs = {"episode": np.arange(400) // 4, "joints": sign, "camera": sign, "actions": cues - 1}
    protocol = {"train": ["joints"], "test": [["joints"]]}
    memory = {"type": "gru", "size": 16, "length": 8}
    result, policy = run_imitation(tmp_path / "run", logs, protocol=protocol, memory=memory)
    assert get_score(result, "avae+gru+bc", ["joints"]).accuracy == 1
    assert policy.spec.actions == mb.DiscreteActions(count=3, start=-1)
    assert [policy.act({"joints": x}) for x in sign[:4]] == [cues[0] - 1] * 4


def test_world_adds_closed_loop_scores_and_ppo_continues_the_policy(tmp_path):
    answers = np.arange(150) % 3
    logs = {
        "episode": np.arange(150),
        "sign": np.eye(3, dtype=np.float32)[answers],
        "actions": answers,
    }
    values = make_recipe(tmp_path / "logs.npz", make_logs()).to_dict()
    np.savez(tmp_path / "logs.npz", **logs)
    values |= {"world": {"type": "signpost"}, "modalities": {"sign": VECTOR}}
    values["protocol"] |= {"train": ["sign"], "episodes": 12, "controls": True, "audit_episodes": 0}
    result = mb.run(mb.Recipe.from_dict(values, registry=create_registry()), progress=False)
    assert result.rows[0]["win_rate"] == get_score(result, "avae+bc", ["sign"]).accuracy == 1

    agent = {"from": str(result.folder), "type": "ppo", "steps": 256, "worlds": 8, "horizon": 4}
    protocol = {"type": "zero_shot", "train": ["sign"], "test": "all", "controls": False}
    values = {"world": values["world"], "agent": agent, "protocol": protocol | {"episodes": 12}}
    result = mb.run(mb.Recipe.from_dict(values, registry=create_registry()), "ppo", progress=False)
    assert (result.rows[0]["method"], result.rows[0]["win_rate"]) == ("avae+ppo", 1)


def test_timestamped_actions_label_the_frame_before_them(tmp_path):
    logs = make_logs()
    times = np.arange(len(logs["episode"])) / 10
    logs |= {"joints_time": times, "camera_time": times, "actions_time": times + 0.02}
    result, _ = run_imitation(
        tmp_path / "run", logs | {"actions": logs["joints"]}, agent={"steps": 1}
    )
    score = get_score(result, "copy state", ["joints"])
    assert (score.rmse, score.frames) == (0, 2 * LENGTH)


@pytest.mark.parametrize(
    ("count", "settings", "training", "held_out"),
    [
        (3, {}, [0, 1], [2]),
        (4, {"held_out_episodes": [0]}, [1, 2, 3], [0]),
        (8, {"held_out_every": 3, "validation": True}, [0, 1, 4, 6], [3, 7]),
    ],
)
def test_episode_split(count, settings, training, held_out):
    masks = split_episodes(np.arange(count), mb.ImitationConfig(train=["a"], **settings))
    assert [np.flatnonzero(mask).tolist() for mask in masks] == [training, held_out]


@pytest.mark.parametrize(
    ("changes", "tables", "message"),
    [
        ({"episode": None}, {}, "leave none to train on"),
        ({"actions": None}, {}, "imitation needs actions"),
        ({"actions": np.full(400, np.nan)}, {}, "contains NaN"),
        ({}, {"protocol": {"discrete": True}}, "actions have fractions"),
        ({}, {"protocol": {"held_out_episodes": [10]}}, "protocol.held_out_episodes"),
        ({}, {"fallback": {"safe_action": [0, 0]}}, "safe_action"),
    ],
)
def test_invalid_logs_or_settings_raise(tmp_path, changes, tables, message):
    logs = {key: value for key, value in (make_logs() | changes).items() if value is not None}
    with pytest.raises(mb.InputError, match=re.escape(message)):
        run_imitation(tmp_path / "run", logs, **tables)


def test_bundled_recipe_needs_a_path_and_accepts_lerobot_names(tmp_path):
    with pytest.raises(mb.RecipeError, match=r"data\.path: missing"):
        mb.Recipe.load("lerobot_imitation")
    logs = make_logs()
    images = np.zeros((len(logs["joints"]), 6, 8, 3), np.uint8)
    arrays = {"observation.images.cam_high": images, "observation.state": logs["joints"]}
    np.savez(tmp_path / "logs.npz", action=logs["actions"], **arrays)
    recipe = mb.Recipe.load("lerobot_imitation", {"data.path": str(tmp_path / "logs.npz")})
    assert recipe.policy_modalities == ["camera", "joints"]


def test_example_records_logs_for_its_recipe(tmp_path):
    runpy.run_path(ROOT / "examples/record_hyperhot.py")["record_logs"](tmp_path / "logs", 2)
    recipe = mb.Recipe.load(
        ROOT / "examples/hyperhot_imitation.toml", {"data.path": str(tmp_path / "logs")}
    )
    with np.load(tmp_path / "logs/0000000.npz") as logs:
        assert logs["image"].shape[1:] == recipe.sensors["image"].shape
        assert np.unique(logs["episode"]).tolist() == [0, 1]


def test_policy_learns_each_modality_that_it_may_fall_back_to(tmp_path):
    logs = make_logs()
    _, policy = run_imitation(tmp_path / "run", logs, protocol={"test": [["joints", "camera"]]})
    policy = policy.with_fallback(health_model=False)
    for sensor in ("joints", "camera"):
        actions = [policy.act({sensor: x}) for x in logs[sensor][160:200]]
        assert np.square(actions - logs["actions"][160:200]).mean() ** 0.5 < 5


def test_split_counts_episodes_without_frames_and_chunks_stop_at_gaps(tmp_path):
    # Episode 4 has 6 frames, with a gap after the third.
    for index, times in enumerate([[0, 1, 2]] * 4 + [[0, 1, 2, 9, 10, 11], [0, 1, 2]]):
        values = np.int16(times)[:, None]
        arrays = {"time": np.float32(times), "actions": np.float32(values), "joints": values}
        np.savez(tmp_path / f"{index}.npz", joints_present=np.full(len(times), index > 0), **arrays)
    tables = {
        "data": {"path": str(tmp_path)},
        "modalities": {"joints": VECTOR},
        "encoder": {"type": "avae", "latent_dim": 2},
        "agent": {"type": "bc", "steps": 1, "chunk": 2},
        "protocol": {"type": "imitation", "train": ["joints"], "test": "all"},
    }
    result = mb.run(mb.Recipe.from_dict(tables), progress=False)
    scores = [get_score(result, "copy state", ["joints"], offset) for offset in (0, 1)]
    assert [(score.frames, score.rmse) for score in scores] == [(6, 0), (4, 1)]


def test_fault_tests_convert_the_logged_color_order(tmp_path):
    logs = make_logs()
    pixels = np.uint8(127 + 100 * logs["camera"])[:, None, None]
    camera = {"type": "image", "layout": "HWC", "size": 8, "logged_bgr": True, "hidden": [16]}
    result, _ = run_imitation(
        tmp_path / "run",
        logs | {"camera": np.tile(pixels, (1, 8, 8, 1))},
        modalities={"camera": camera},
        agent={"steps": 10},
        fallback={"health_model": False},
        faults=[{"kind": "dead", "sensor": "joints", "onset": [0], "fallback_off": False}],
    )
    [score] = [x for x in result.offline_scores if x.fault]
    assert score.rmse == pytest.approx(get_score(result, "avae+bc", ["camera"]).rmse, rel=1e-4)


@pytest.mark.parametrize(
    ("high", "discrete", "kind"),
    [(1255, None, "discrete"), (1256, None, "box"), (2000, True, "discrete")],
)
def test_integer_action_of_a_wide_range_is_continuous(high, discrete, kind):
    assert infer_action_space(np.array([1000, high]), discrete).kind == kind
