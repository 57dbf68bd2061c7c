"""ONNX export of an encoder with no policy."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from typer.testing import CliRunner

import modalbridge as mb
from modalbridge.cli import app
from modalbridge.export import convert
from tests.support.toys import ROOT


def run_export(*arguments):
    return CliRunner().invoke(app, ["export", *arguments], catch_exceptions=False).stdout.strip()


def test_encoder_only_run_exports_a_model_that_matches_python():
    rng = np.random.default_rng(0)
    arrays = {name: rng.normal(size=(200, 3)).astype(np.float32) for name in ("imu", "joints")}
    np.savez("log", **arrays)
    vector = {"type": "vector", "hidden": [8], "decoder_hidden": [8], "stack": 3}
    tables = {
        "data": {"path": "log.npz"},
        "modalities": {"imu": vector, "arm": vector | {"sensor": "joints", "slice": "1:"}},
        "encoder": {"type": "avae", "latent_dim": 4, "steps": 2, "batch_size": 8},
        "protocol": {"type": "pretrain"},
    }
    mb.run(mb.Recipe.from_dict(tables), "run", progress=False)
    path = Path(run_export("run"))
    assert path == Path("run/seed-0/encoder/encoder.onnx")

    arrays = {name: array[:60].reshape(3, 20, 3) for name, array in arrays.items()}
    arrays["imu"][0, 5:7] = np.nan
    present = {name: rng.random((3, 20)) < 0.7 for name in arrays}
    expected = mb.encode_observations("run", arrays, axes="batch,time", present=present)
    assert 0 < np.isnan(expected).mean() < 0.3
    session = onnxruntime.InferenceSession(path)
    state = {
        x.name: np.zeros((3, *x.shape[1:]), bool if "bool" in x.type else np.float32)
        for x in session.get_inputs()
        if x.name.startswith("state/")
    }
    for step in range(20):
        inputs = {f"reading/{name}": array[:, step] for name, array in arrays.items()}
        inputs |= {f"present/{name}": mask[:, step] for name, mask in present.items()}
        names = [x.name for x in session.get_outputs()]
        outputs = dict(zip(names, session.run(None, inputs | state), strict=True))
        state = {name: outputs[f"next_{name}"] for name in state}
        np.testing.assert_allclose(outputs["latent"], expected[:, step], atol=1e-4)
        assert (outputs["usable"] == np.isfinite(expected[:, step, 0])).all()
        assert (outputs["used/arm"] == present["joints"][:, step]).all()
    metadata = json.loads(session.get_modelmeta().custom_metadata_map["modalbridge"])
    assert (metadata["kind"], metadata["latent_dim"]) == ("encoder", 4)
    assert metadata["modalities"] == {"arm": "joints", "imu": "imu"}

    tables["encoder"]["steps"] = 1
    mb.run(mb.Recipe.from_dict(tables), "run", progress=False, overwrite=True)
    assert not path.exists()


def test_encoder_flag_exports_the_encoder_of_a_policy(monkeypatch):
    monkeypatch.setattr(convert, "to_onnx", lambda module: module.kind.encode())
    monkeypatch.setattr("modalbridge.export.verify.verify_model", lambda *_: None)
    run_export(str(ROOT / "modalbridge/demo"), "--encoder", "--out=model.onnx")
    assert Path("model.onnx").read_text() == "encoder"


def test_other_objects_are_rejected():
    with pytest.raises(mb.InputError, match=r"Cannot export a str.*load_encoder"):
        mb.export_onnx("run", "model.onnx")
