"""ONNX export: the model reproduces the policy's actions without torch or modalbridge."""

import gc
import json
import math
import runpy
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import modalbridge as mb
from modalbridge.cli import app
from modalbridge.export import convert
from modalbridge_agents.ddpg import DDPGConfig
from modalbridge_agents.ddpg.agent import DDPG
from modalbridge_agents.dqn.agent import QActor
from modalbridge_modalities.grid import GridConfig
from modalbridge_modalities.grid.modality import Grid
from modalbridge_modalities.text import TextConfig
from modalbridge_modalities.text.modality import Text
from tests.support.toys import (
    ROOT,
    IdentityEncoder,
    ScriptedAgent,
    make_policy,
    make_signpost_recipe,
    make_vector_spec,
)

STEP_COUNT = 120
EXAMPLE_SCRIPT = str(ROOT / "examples/onnx_player.py")


def record_rollout(world):
    """Record random actions in `world`, including a reset in the middle of an action repeat."""
    env, frames, terminated = mb.make_env(world), [], True
    env.action_space.seed(0)
    for frame in range(STEP_COUNT):
        if start := terminated or frame == 71:
            observations, terminated = env.reset(seed=frame)[0], False
        else:
            observations, _, terminated, _, _ = env.step(env.action_space.sample())
        frames.append({s: observations[s] for s in ("image", "sound")} | {"episode_starts": start})
    return {key: np.stack([frame[key] for frame in frames]) for key in frames[0]}


def inject_faults(recording, fps):
    """Add dropout, wrong images, and delayed, frozen and NaN sound timestamps."""
    rng, faulty = np.random.default_rng(0), {key: x.copy() for key, x in recording.items()}
    for sensor in ("image", "sound"):
        faulty[f"{sensor}_present"] = rng.random(STEP_COUNT) < 0.75
        faulty[f"{sensor}_time"] = 1.8e9 + np.arange(STEP_COUNT) / fps
    faulty["image"][20:35] = faulty["image"][20]
    faulty["sound_time"][40:55] -= 5 / fps
    faulty["sound_time"][80:95] = faulty["sound_time"][80]
    faulty["sound_time"][[85, 100, 101]] = math.nan
    faulty["image"][60:64], faulty["image"][66:70] = 0, 255
    faulty["image"][72:78] = rng.integers(256, size=faulty["image"][72:78].shape)
    faulty["sound"][104:] = faulty["sound"][104]
    faulty["image_present"][104:] = faulty["sound_present"][104:] = True
    if faulty["sound"].dtype.kind == "f":
        faulty["sound"][5:8], faulty["sound"][10:13] = math.nan, 1e20
    return faulty


def iter_policy_outputs(policy, recording):
    for frame in range(STEP_COUNT):
        record = {key: values[frame] for key, values in recording.items()}
        if record["episode_starts"]:
            policy.reset()
        present = [s for s in policy.sensors if s in record and record.get(f"{s}_present", True)]
        timestamps = {s: record[f"{s}_time"] for s in present if f"{s}_time" in record}
        try:
            action = np.asarray(policy.act({s: record[s] for s in present}, timestamps)).tolist()
        except mb.NoUsableSensorError:
            action = None
        yield {"action": action, "status": policy.status}


@pytest.fixture
def bare_python(tmp_path):
    """A function that runs Python with only numpy and onnxruntime importable."""
    site = tmp_path / "site"
    site.mkdir()
    for package in ("numpy", "onnxruntime"):
        directory = Path(find_spec(package).origin).parent
        (site / package).symlink_to(directory)

    def run_python(*arguments):
        command, env = [sys.executable, "-S", *arguments], {"PYTHONPATH": str(site)}
        return subprocess.run(command, env=env, capture_output=True, text=True, check=False)

    for package in ("torch", "modalbridge"):
        assert f"No module named {package!r}" in run_python("-c", f"import {package}").stderr
    return run_python


MODEL_STATUSES = ("bad timestamp", "blank", "saturated", "noise", "stuck")


@pytest.mark.parametrize(
    ("recipe", "safe_action", "reasons"),
    [
        ("hyperhot_avae_dqn", None, set()),
        ("pendulum_avae_ddpg", [0.25], {"not finite", "out of range"}),
    ],
)
def test_onnx_model_matches_policy_without_torch(bare_python, recipe, safe_action, reasons):
    policy = make_policy(recipe).with_fallback(repetition=["image"], safe_action=safe_action)
    mb.export_onnx(policy, "policy.onnx")
    assert str(ROOT).encode() not in Path("policy.onnx").read_bytes()
    fault_free = record_rollout(recipe.split("_")[0])
    recordings = {
        "sound": {key: fault_free[key] for key in ("sound", "episode_starts")},
        "image": {key: fault_free[key] for key in ("image", "episode_starts")},
        "both": fault_free,
        "faults": inject_faults(fault_free, policy.spec.frames_per_second),
    }
    for name, recording in recordings.items():
        np.savez(name, **recording)
    files = [f"{name}.npz" for name in recordings]
    process = bare_python(EXAMPLE_SCRIPT, "policy.onnx", *files)
    assert process.returncode == 0, process.stderr

    lines = map(json.loads, process.stdout.splitlines())
    for recording in recordings.values():
        expected = list(iter_policy_outputs(policy, recording))
        assert len({str(np.round(step["action"] or 0, 2)) for step in expected}) >= 3
        for frame in expected:
            assert next(lines) == frame | {"action": pytest.approx(frame["action"], abs=1e-5)}
    statuses = {status for frame in expected for status in frame["status"].values()}
    assert statuses == {"used", "absent", "stale", "repeated", *MODEL_STATUSES} | reasons
    assert safe_action in [frame["action"] for frame in expected]


def test_onnx_model_matches_policy_on_text_and_grid_modalities():
    sensors = {
        "text": mb.SensorSpec(shape=(32,), dtype="uint8", text=True),
        "grid": mb.SensorSpec(shape=(), dtype="int64", low=-1, high=1),
    }
    modalities = {
        "text": Text(TextConfig(), sensors["text"]),
        "grid": Grid(GridConfig(), sensors["grid"]),
    }
    texts = ["go to the red ball", "Go to the BLUE ball", "pick up the clé", "zzzzzzzzzzzz"]
    raw = torch.from_numpy(np.stack([mb.encode_text("text", sensors["text"], x) for x in texts]))
    modalities["text"].fit(modalities["text"].features(raw))
    pipeline, actions = mb.RawSenses(modalities), mb.ContinuousActions(low=(0,), high=(5,))
    agent = DDPG(DDPGConfig(), pipeline.inputs, actions)
    policy = mb.Policy(pipeline, agent, mb.WorldSpec(sensors=sensors, actions=actions))
    onnx_policy = runpy.run_path(EXAMPLE_SCRIPT)["OnnxPlayer"](
        mb.export_onnx(policy, "policy.onnx")
    )
    frames = [{"text": text, "grid": code} for code in (-1, 1) for text in [*texts, "new", ""]]
    expected = [policy.act(frame).item() for frame in frames]
    assert len(set(np.round(expected, 4))) == len(frames)
    assert [onnx_policy.act(frame).item() for frame in frames] == pytest.approx(expected, abs=1e-5)
    assert onnx_policy.act({"grid": 0}) is None  # Without a shared latent, both are required.
    with pytest.raises(ValueError, match=r"Set world\.frames_per_second"):
        onnx_policy.act(frames[0], {"grid": 0.5})
    assert onnx_policy.act(frames[0], {"grid": 1, "text": 9}) is None
    assert onnx_policy.status == {"text": "used", "grid": "stale"}
    for code, status in ((float("nan"), "not finite"), (5, "out of range")):
        for runner in (onnx_policy, policy):
            with suppress(mb.NoUsableSensorError):
                runner.act({"text": np.full(32, 256), "grid": code})
            assert runner.status == {"text": "out of range", "grid": status}


def make_counter_policy(function):
    sensors = dict.fromkeys(["count", "unread"], make_vector_spec(1))
    spec = mb.WorldSpec(sensors=sensors, actions=mb.DiscreteActions(count=500), frames_per_second=1)
    agent = ScriptedAgent(spec.actions, function)
    return mb.Policy(mb.Perception(IdentityEncoder()), agent, spec, action_repeat=2)


def test_batch_elements_are_independent_and_reset_by_zero_state():
    mb.export_onnx(make_counter_policy(lambda z: z.sum(dim=1).long()), "policy.onnx")
    session = onnxruntime.InferenceSession("policy.onnx")
    names = [output.name for output in session.get_outputs()]
    dtypes = {"bool": bool, "float": np.float32, "double": np.float64, "int64": np.int64}
    feed = {x.name: np.zeros((3, *x.shape[1:]), dtypes[x.type[7:-1]]) for x in session.get_inputs()}
    feed["timestamp/count"][:], actions = math.nan, []
    for frame in range(1, 6):
        feed["reading/count"][:] = frame
        feed["present/count"][:] = True, True, frame != 2
        outputs = dict(zip(names, session.run(None, feed), strict=True))
        actions.append(np.where(outputs["usable"], outputs["action"], -1))
        for name, value in outputs.items():
            if name.startswith("next_state/"):
                if frame == 3:
                    value[1] = 0
                feed[name.removeprefix("next_")] = value
    # The action is the sum of two stacked frames, and is repeated for 2 env steps.
    assert np.transpose(actions).tolist() == [[2, 2, 5, 5, 9], [2, 2, 5, 8, 8], [2, -1, 6, 6, 9]]


@pytest.mark.parametrize(
    ("actor", "message"),
    [
        (
            lambda z: z[:, 0].long() if z.sum() > 0 else z[:, 1].long(),
            "no data-dependent control flow",
        ),
        (lambda z: torch.zeros(len(z), dtype=torch.int64), r"x.shape\[0\] instead of len"),
        (lambda z: torch.rand_like(z).argmax(dim=1), "disagree on action"),
    ],
)
def test_unexportable_plugin_raises_and_writes_no_file(actor, message):
    with pytest.raises(mb.PluginError, match=message):
        mb.export_onnx(make_counter_policy(actor), "policy.onnx")
    assert not Path("policy.onnx").exists()
    assert gc.isenabled()


def test_onnx_player_replays_valid_logs_and_rejects_invalid_ones():
    script = runpy.run_path(EXAMPLE_SCRIPT)
    policy = make_counter_policy(lambda z: z.sum(dim=1).long())
    onnx_policy, indices = script["OnnxPlayer"](mb.export_onnx(policy, "policy.onnx")), np.arange(6)

    def replay_actions(**arrays):
        np.savez("log", **{"count": indices[:, None] + 1.0, "actions": [{}]} | arrays)
        with np.load("log.npz") as recording:
            return [line["action"] for line in script["replay"](onnx_policy, recording)]

    # The sum of two stacked frames, repeated for 2 env steps.
    assert replay_actions() == replay_actions(time=indices.astype("M8[ms]")) == [2, 2, 5, 5, 9, 9]
    for boundaries in (
        {"episode": indices // 3},
        {"episode_starts": indices == 3},
        {"done": indices == 2},
    ):
        assert replay_actions(**boundaries) == [2, 2, 5, 8, 8, 11]
    assert replay_actions(count_present=indices != 5)[5] is None
    assert replay_actions(time=indices / 100, count_time=indices / 100 - 60) == [None] * 6
    for arrays, message in [
        ({"time": indices}, "unit of 'time'"),
        ({"time": indices % 3 / 10}, "decreases"),
        ({"episode": indices % 2}, "interleaved"),
        ({"count_time": indices[:3] / 10}, "differ in length"),
    ]:
        with pytest.raises(ValueError, match=message):
            replay_actions(**arrays)
    assert onnx_policy.act({"count": [1.0], "unread": [0.0]}) is not None
    for arguments in [({"cuont": [1.0]},), ({"count": [1.0]}, {"cuont": 0.0})]:
        with pytest.raises(ValueError, match=r"Unknown sensor 'cuont'.*\['count'\]"):
            onnx_policy.act(*arguments)


def test_policy_above_the_protobuf_limit_is_rejected(monkeypatch):
    monkeypatch.setattr(convert, "MAX_WEIGHT_BYTES", 1000)
    actor = nn.Linear(2, 500)
    policy = make_counter_policy(lambda z: actor(z).argmax(dim=1))
    policy.controller.actor.layer = actor
    with pytest.raises(mb.InputError, match=r"holds 2 GB. The largest is .*layer.weight"):
        mb.export_onnx(policy, "policy.onnx")
    assert not Path("policy.onnx").exists()


def test_export_is_removed_when_its_policy_changes():
    def run_recipe(steps=200):
        tables = {"agent": {"steps": steps}, "encoder": {"steps": 5}, "protocol": {"episodes": 3}}
        mb.run(make_signpost_recipe(**tables), "run", progress=False, overwrite=True)

    export = Path("run/seed-0/policy/policy.onnx")
    run_recipe()
    export.touch()
    run_recipe()
    assert export.exists()
    mb.Policy.load(export.parent).with_fallback(safe_action=0).save("other")
    Path("other/policy.safetensors").replace(export.with_suffix(".safetensors"))
    run_recipe()
    assert not export.exists()
    export.touch()
    run_recipe(steps=300)
    assert not export.exists()


def test_missing_onnx_extra_error_includes_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(mb.InputError, match=r"onnxscript.*onnx extra with: .*pip install"):
        mb.export_onnx(make_counter_policy(None), "policy.onnx")


def test_export_command_accepts_run_seed_or_policy_directory(monkeypatch):
    def run_export(*arguments):
        return CliRunner().invoke(app, ["export", *arguments], catch_exceptions=False).stdout

    def serialize_actor_weights(module):
        actor = next(child for child in module.modules() if isinstance(child, QActor))
        return actor.network[0].weight.detach().numpy().tobytes()

    tables = {"agent": {"steps": 200}, "encoder": {"steps": 5}, "protocol": {"episodes": 3}}
    mb.run(make_signpost_recipe(seeds=[3, 4], **tables), "run", progress=False)
    seed_3_weights, seed_4_weights = (
        serialize_actor_weights(mb.Policy.load(f"run/seed-{n}/policy").controller) for n in (3, 4)
    )
    assert run_export("run").strip() == str(Path("run/seed-3/policy/policy.onnx"))
    assert seed_3_weights in Path("run/seed-3/policy/policy.onnx").read_bytes()

    monkeypatch.setattr(
        convert, "to_onnx", serialize_actor_weights
    )  # Converting is slow, and is tested above.
    monkeypatch.setattr("modalbridge.export.verify.verify_model", lambda *_: None)
    for arguments in (["run", "--seed=4"], ["run/seed-4"], ["run/seed-4/policy"]):
        run_export(*arguments)
        assert Path("run/seed-4/policy/policy.onnx").read_bytes() == seed_4_weights
        Path("run/seed-4/policy/policy.onnx").unlink()
    Path("existing.onnx").write_text("user content")
    for arguments, message in [
        (["run", "--out=existing.onnx"], "already exists. Pass --overwrite"),
        (["run", "--out=run"], "is a directory"),
        (["run", "--out=existing.onnx/policy.onnx"], "Cannot write"),
        (["run", "--seed=5"], r"Choose from \[3, 4\]"),
        (["run/seed-3", "--seed=4"], "omit --seed"),
        (["nowhere"], "No policy or encoder in nowhere"),
    ]:
        with pytest.raises(mb.InputError, match=message):
            run_export(*arguments)
    assert Path("existing.onnx").read_text() == "user content"
    run_export("run", "--out=existing.onnx", "--overwrite")
    assert Path("existing.onnx").read_bytes() == seed_3_weights
