"""Whole runs on sensors with unusual units, sentinels and holes."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import modalbridge as mb
from modalbridge.export.flat_controller import FlatController
from modalbridge.inference.checksum import compute_checksum
from modalbridge.training import encoder as encoder_training
from modalbridge_modalities.grid import GridConfig
from modalbridge_modalities.grid.modality import Grid
from modalbridge_modalities.image import ImageConfig
from modalbridge_modalities.image.modality import Image
from modalbridge_modalities.sound import SoundConfig
from modalbridge_modalities.sound.modality import Sound
from modalbridge_modalities.vector import VectorConfig
from modalbridge_modalities.vector.modality import Vector
from tests.support.toys import CounterWorld, make_pairs, make_small_dqn, make_vector_spec
from tests.support.units_env import SENSORS, read_depth

NETWORKS = {"stack": 1, "hidden": [16], "decoder_hidden": [16]}
FAST = {"learning_rate": 0.02, "batch_size": 32, "precision": "float32"}


def build_tables(sensor, data=None, **settings):
    kind = "image" if len(SENSORS[sensor][0].shape) == 2 else "vector"
    world = {"type": "gymnasium", "id": "tests.support.units_env:Side", "workers": 0, "envs": 8}
    agent = {"steps": 480, "worlds": 8, "hidden": [16], "warm_up": 64, "update_every": 8}
    tables = {
        "seeds": [0],
        "world": world | {"kwargs": {"sensor": sensor}},
        "modalities": {
            "a": {"type": "vector", **NETWORKS},
            "b": {"type": kind, **NETWORKS, **settings},
        },
        "data": data or {"pairs": 400},
        "encoder": {"type": "avae", "steps": 120, "latent_dim": 3, **FAST},
        "agent": {"type": "dqn", "discount": 0.1, **agent, **FAST},
        "protocol": {"type": "zero_shot", "train": ["a"], "test": [["b"]], "episodes": 8},
    }
    tables["protocol"]["controls"] = False
    return tables


def run_side(directory, sensor, data=None, **settings):
    recipe = mb.Recipe.from_dict(build_tables(sensor, data, **settings))
    return mb.run(recipe, directory / "run", progress=False)


def get_accuracy(result):
    (row,) = result.rows
    return row["reward_per_step"]


def load_policy(directory):
    return mb.Policy.load(directory / "run/seed-0/policy")


@pytest.mark.parametrize("sensor", ["plain", "offset", "depth", "signed", "silhouette"])
def test_policy_transfers_to_sensor_with_default_settings(tmp_path, sensor):
    assert get_accuracy(run_side(tmp_path, sensor)) >= 0.9


def test_nearly_constant_channel_can_move_after_training(tmp_path):
    run_side(tmp_path, "jitter")
    policy = load_policy(tmp_path)
    for level in (2.9, 3.1):
        assert [policy.act({"b": np.float32([x, level])}) for x in (-0.8, 0.8)] == [0, 1]


def test_direct_policy_ignores_a_channel_that_first_moves_after_training(tmp_path):
    tables = build_tables("jitter") | {
        "protocol": {"type": "direct", "train": ["b"], "episodes": 1}
    }
    del tables["encoder"]
    for name in ("trained", "cached"):
        mb.run(mb.Recipe.from_dict(tables), tmp_path / name / "run", progress=False, report=False)
        policy = load_policy(tmp_path / name)
        for level in (2.9, 3.1):
            assert [policy.act({"b": np.float32([x, level])}) for x in (-0.8, 0.8)] == [0, 1]


def test_direct_policy_reads_a_channel_that_first_moves_in_agent_training():
    modality = Vector(VectorConfig(sensor="count", stack=1), make_vector_spec(1))
    modality.fit(torch.zeros(10, 1))
    pipeline, world = mb.RawSenses({"a": modality}), CounterWorld(count=2)
    agent = make_small_dqn(pipeline.inputs.size, world.spec.actions, steps=160)
    policy = mb.train_agent(agent, world, pipeline, ["a"])
    assert policy.modalities["a"].scale(torch.ones(1)) == 1


@pytest.mark.parametrize(
    ("sensor", "observation"),
    [
        ("range", [np.inf]),
        ("float_depth", read_depth(0.8, np.random.default_rng(0), [np.nan, np.inf, 0])),
    ],
)
def test_non_finite_values_work_in_training_and_policy(tmp_path, sensor, observation):
    assert get_accuracy(run_side(tmp_path, sensor)) >= 0.9
    policy = load_policy(tmp_path)
    assert (policy.act({"b": observation}), policy.status["b"]) == (1, "used")


def test_onnx_model_handles_offsets_sentinels_and_holes_like_the_policy(tmp_path):
    rng = np.random.default_rng(0)
    arrays = {
        "range": rng.uniform(1, 2, (20, 3)).astype(np.float32),
        "offset": 5.4e9 + rng.random((20, 1)),
        "clock": 2**60 + rng.integers(9, size=(20, 1)),
        "depth": np.float32(
            [read_depth(x, rng, [np.nan, np.inf, 0, -9999, 8000]) for x in range(20)]
        ),
        "sound": rng.normal(size=(20, 16)) * 1e-6,
    }
    arrays["range"][0], arrays["sound"][0, 0] = (np.inf, -9999, 1e9), -9999
    specs = {k: mb.SensorSpec(shape=x.shape[1:], dtype=x.dtype.name) for k, x in arrays.items()}
    specs["depth"] = specs["depth"].model_copy(update={"low": 0, "high": 8000})
    modalities = {name: Vector(VectorConfig(stack=1), specs[name]) for name in list(arrays)[:3]}
    modalities["depth"] = Image(ImageConfig(stack=1, size=3), specs["depth"])
    modalities["sound"] = Sound(SoundConfig(stack=1, sample_rate=8000), specs["sound"])
    for name, modality in modalities.items():
        modality.fit(modality.features(torch.from_numpy(arrays[name])))
    pipeline, actions = mb.RawSenses(modalities), mb.DiscreteActions(count=2)
    agent = make_small_dqn(pipeline.inputs.size, actions)
    policy = mb.Policy(pipeline, agent, mb.WorldSpec(sensors=specs, actions=actions))
    mb.export_onnx(policy, tmp_path / "policy.onnx")
    flat = FlatController(policy)
    inputs = flat.create_initial_inputs(20)
    for name, values in arrays.items():
        inputs[f"reading/{name}"] = torch.from_numpy(values)
        inputs[f"present/{name}"][:] = True
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    feed = {name: tensor.numpy() for name, tensor in inputs.items()}
    usable, latent = session.run(["usable", "next_state/latent"], feed)
    assert usable.all()
    np.testing.assert_allclose(latent, flat(inputs)["next_state/latent"], atol=1e-3)


def test_env_nan_in_vector_is_an_error(tmp_path):
    with pytest.raises(mb.PluginError, match=r"NaN or infinity for the sensor 'b'"):
        run_side(tmp_path, "nan")


def test_env_sentinels_are_masked_and_reported(tmp_path, caplog):
    result = run_side(tmp_path, "sentinel")
    assert get_accuracy(result) >= 0.9
    (warning,) = [x.text for x in result.warnings if "sentinel value(s) of 'b'" in x.text]
    assert warning in caplog.text


def test_logged_sentinels_are_masked_and_counted(tmp_path):
    x = np.random.default_rng(0).uniform(-1, 1, (600, 1)).astype(np.float32)
    b = np.hstack([x, -x])
    b[::20], b[7, 0] = -9999, 3.4e38
    np.savez(tmp_path / "log.npz", a=x, b=b)
    result = run_side(tmp_path, "plain", {"path": str(tmp_path / "log.npz")})
    assert get_accuracy(result) >= 0.9
    assert (result.logs.sentinels, result.logs.masked) == ({"b": 61}, {"a": 0, "b": 30})
    modality = load_policy(tmp_path).modalities["b"]
    assert not modality.scale(torch.full((2,), -9999.0)).any()
    assert not [x for x in result.warnings if "Check their units" in x.text]


def test_outlier_outside_the_fitted_sample_is_bounded(monkeypatch):
    monkeypatch.setattr(encoder_training, "STATISTICS_SAMPLE_SIZE", 50)
    values = np.random.default_rng(0).normal(size=(2000, 2)).astype(np.float32)
    values[1000] = -9999, 1e12
    modality = Vector(VectorConfig(stack=1), make_vector_spec(2))
    mb.fit_scaling({"a": modality}, make_pairs(a=values))
    sentinel, outlier = modality.scale(torch.from_numpy(values[1000]))
    assert sentinel == 0
    assert 5 < outlier < 50


def read_log(directory, modalities, **arrays):
    np.savez(directory / "log.npz", **arrays)
    return mb.read_logs(modalities, mb.DataConfig(path=str(directory / "log.npz")))


def test_logs_without_world_keep_float64_offsets(tmp_path):
    np.savez(tmp_path / "log.npz", a=5.4e9 + np.arange(200)[:, None] / 100, b=np.ones((200, 1)))
    tables = {
        "seeds": [0],
        "modalities": {name: {"type": "vector", **NETWORKS} for name in "ab"},
        "data": {"path": str(tmp_path / "log.npz")},
        "encoder": {"type": "avae", "steps": 1},
        "protocol": {"type": "pretrain"},
    }
    mb.run(mb.Recipe.from_dict(tables), tmp_path / "run", progress=False)
    modality = mb.load_encoder(tmp_path / "run").modalities["a"]
    scaled = modality.scale(modality.features(torch.tensor([[0], [0.55]]).double() + 5.4e9))
    assert (scaled[1] - scaled[0]).item() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(("bgr", "logged_bgr"), [(False, True), (True, False), (True, None)])
def test_logs_and_env_can_differ_in_color_order(tmp_path, bgr, logged_bgr):
    rgb = np.random.default_rng(0).integers(256, size=(5, 4, 4, 3), dtype=np.uint8)
    config = ImageConfig(layout="HWC", bgr=bgr, logged_bgr=logged_bgr)
    modality = Image(config, mb.SensorSpec(shape=(4, 4, 3), dtype="uint8"))
    logged = rgb if logged_bgr is False else rgb[..., ::-1]
    pairs, _ = read_log(tmp_path, {"camera": modality}, camera=logged)
    live = modality.features(torch.from_numpy(rgb[..., ::-1].copy() if bgr else rgb))
    for features in (pairs.features["camera"], live):
        np.testing.assert_array_equal(features, rgb.transpose(0, 3, 1, 2))


def test_logged_grid_and_image_sentinels_are_counted(tmp_path):
    codes, depth = np.ones((10, 2), np.int32), np.full((10, 4, 4), 700, np.uint16)
    codes[3, 0], depth[2, :2, 0] = -9999, 65535
    modalities = {
        "codes": Grid(GridConfig(categories=3), mb.SensorSpec(shape=(2,), dtype="int32")),
        "depth": Image(ImageConfig(), mb.SensorSpec(shape=(4, 4), dtype="int32", low=0)),
    }
    _, summary = read_log(tmp_path, modalities, codes=codes, depth=depth)
    assert summary.sentinels == {"codes": 1, "depth": 2}
    assert summary.masked == {"codes": 1, "depth": 0}


def test_format_1_float_image_policy_stays_quantized(tmp_path):
    run_side(tmp_path, "silhouette", quantize=True)
    path, observation = tmp_path / "run/seed-0/policy/policy.safetensors", np.eye(6, dtype="f")
    expected = load_policy(tmp_path).act({"b": observation})
    with safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["policy"])
    del header["modalities"]["b"]["quantize"]
    weights = {
        name: tensor
        for name, tensor in load_file(path).items()
        if ".modalities." not in name or name.endswith(("shift", "spread"))
    }
    text = json.dumps(header)
    checksum = compute_checksum(text, weights)
    save_file(weights, path, {"format": "1", "policy": text, "sha256": checksum})
    policy = load_policy(tmp_path)
    assert policy.modalities["b"].blank_feature().dtype == torch.uint8
    assert policy.act({"b": observation}) == expected
