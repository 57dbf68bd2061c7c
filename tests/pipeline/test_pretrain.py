import shutil
import tomllib
from pathlib import Path

import jsonschema
import numpy as np
import pytest

import modalbridge as mb
from modalbridge.cli.shared import print_result
from modalbridge.recipes.builders import build_modalities
from modalbridge.recipes.schema import build_recipe_schema
from tests.support.toys import (
    SignpostWorld,
    create_registry,
    hash_weights,
    make_signpost_recipe,
    run_python,
)

REGISTRY = create_registry()
SMALL = {"type": "vector", "hidden": [32], "decoder_hidden": [32], "stack": 1}
PRETRAIN = {
    "data": {"path": "log.npz"},
    "modalities": {"sign": SMALL, "voice": SMALL},
    "encoder": {"type": "avae", "latent_dim": 4, "steps": 5, "batch_size": 32},
    "protocol": {"type": "pretrain"},
}
REUSE = {
    "world": {"type": "signpost"},
    "encoder": {"from": "encoder"},
    "agent": {"type": "dqn", "hidden": [8], "steps": 160, "worlds": 32, "warm_up": 32},
    "protocol": {"type": "zero_shot", "train": ["sign"], "test": [["voice"]], "episodes": 30},
}


def write_logs(scale=1.0, **extra_arrays):
    labels = np.random.default_rng(0).integers(3, size=600)
    sign, voice = (SignpostWorld.CODES[name][labels] for name in ("sign", "voice"))
    np.savez("log", **{"sign": sign, "voice": voice * scale} | extra_arrays)


def make_recipe(tables, **changes):
    return mb.Recipe.from_dict(tables | changes, registry=REGISTRY)


def run_recipe(tables, out=None, **changes):
    return mb.run(make_recipe(tables, **changes), out, progress=False)


def list_rebuilt_stages(result):
    return [stage.name for stage in result.stages if not stage.cached]


def test_encoder_pretrained_on_logs_transfers_policy_across_sensors():
    write_logs()
    run_recipe(PRETRAIN, "encoder", encoder=PRETRAIN["encoder"] | {"steps": 200})
    result = run_recipe(REUSE, "policy", agent=make_signpost_recipe().agent.to_table())
    assert list_rebuilt_stages(result) == ["trial", "agent", "evaluate", "audit"]
    assert (result.rows[0]["test"], result.rows[0]["win_rate"], result.warnings) == (
        ["voice"],
        1,
        [],
    )
    trained, reused = mb.load_encoder("encoder"), mb.load_encoder("policy/seed-0")
    assert hash_weights(trained) == hash_weights(reused)
    assert (trained.ranges, str(trained.sensor_specs["voice"])) == (reused.ranges, "float64 [3]")

    resolved = tomllib.loads(Path("policy/recipe.toml").read_text())
    assert mb.Recipe.load("policy/recipe.toml", registry=REGISTRY).encoder.config.latent_dim == 4
    jsonschema.validate(resolved, build_recipe_schema(REGISTRY))
    shutil.rmtree("encoder")
    Path("log.npz").unlink()
    assert mb.evaluate_run("policy", registry=REGISTRY, progress=False).rows[0]["win_rate"] == 1
    assert run_recipe(REUSE, encoder={"from": "policy"}).latents[0].check == trained.check


def test_encoder_only_run_reports_log_counts_and_rejects_policy_use(capsys):
    write_logs(sign_present=np.arange(600) >= 7)
    run_recipe(PRETRAIN, "first")
    result = run_recipe(PRETRAIN, "again")
    assert (list_rebuilt_stages(result), mb.Result.load("again").logs.masked) == (
        [],
        {"sign": 7, "voice": 0},
    )
    print_result("again", result)
    assert "sign 7, voice 0" in capsys.readouterr().out
    titles = [table.title for table in mb.write_report("again")[1]]
    assert titles[:2] == ["Logs", "Latent check, on held-out episodes"]
    for load_policy in (
        lambda: mb.evaluate_run("again"),
        lambda: mb.Policy.load("again/seed-0/policy"),
    ):
        with pytest.raises(mb.InputError, match="trained no agent"):
            load_policy()


def test_sensor_absent_from_training_split_is_named_in_error():
    write_logs(voice_present=np.arange(600) >= 595)
    with pytest.raises(mb.InputError, match="'voice' is absent from the training pairs"):
        run_recipe(PRETRAIN, world=REUSE["world"])


@pytest.mark.parametrize(
    ("dtype", "silence", "amplitude"),
    [("int16", 0, 0.5), ("uint16", 2**15, 2**14), ("int64", 2**40, 2**14)],
)
def test_logged_sound_needs_no_range(dtype, silence, amplitude):
    tone = silence + 2**14 * np.cos(2 * np.pi * 8 * np.arange(64) / 64)
    write_logs(voice=np.tile(tone, (600, 1)).astype(dtype))
    voice = {"type": "sound", "sample_rate": 8000}
    recipe = make_recipe(PRETRAIN, modalities={"sign": SMALL, "voice": voice})
    pairs, _ = mb.read_logs(build_modalities(recipe, ["voice"]), recipe.data)
    assert np.exp(pairs.features["voice"][0, 0, 0, 8]) == pytest.approx(amplitude, rel=0.02)


def test_data_stage_is_keyed_by_log_content_and_shared_across_seeds():
    write_logs()
    recipe = make_recipe(PRETRAIN, seeds=[0, 1])
    assert list_rebuilt_stages(mb.run(recipe, progress=False)) == ["data", "encoder", "encoder"]
    Path("moved").mkdir()
    shutil.copy("log.npz", "moved")
    assert list_rebuilt_stages(run_recipe(PRETRAIN, data={"path": "moved"})) == []
    write_logs(scale=2)
    assert list_rebuilt_stages(mb.run(recipe, progress=False)) == ["data", "encoder", "encoder"]


@pytest.mark.parametrize(("scale", "finding"), [(1, None), (0.5, "outside"), (57.3, "outside")])
@pytest.mark.parametrize("reused", [False, True])
def test_range_mismatch_warning_is_saved_and_repeated_on_cache_hit(scale, finding, reused, capsys):
    write_logs(scale)
    tables = PRETRAIN | {"world": REUSE["world"]}
    if reused:
        run_recipe(PRETRAIN, "encoder")
        tables = REUSE
    for out in ("first", "cached"):
        run_recipe(tables, out)
        texts = [warning.text for warning in mb.Result.load(out).warnings]
        assert [f"'voice' observations fall {finding}" in x for x in texts] == [True] * bool(
            finding
        )
        assert ("Warning: seed 0: The world's" in capsys.readouterr().err) == bool(finding)


def test_much_narrower_env_range_emits_warning():
    write_logs(sign=np.eye(3)[np.arange(600) % 3] * 1000)
    [warning] = run_recipe(PRETRAIN, world=REUSE["world"]).warnings
    assert "'sign' observations cover under 5%" in warning.text


@pytest.mark.parametrize(("world", "sound"), [("hyperhot", "sound"), ("pendulum", "vector")])
def test_logs_recorded_from_same_env_emit_no_warning(world, sound):
    env, frames, starts = mb.make_env(world), [], []
    env.action_space.seed(0)
    for seed in range(25):
        starts.append(len(frames))
        frames.append(env.reset(seed=seed)[0])
        for _ in range(80):
            observation, _, terminated, truncated, _ = env.step(env.action_space.sample())
            frames.append(observation)
            if terminated or truncated:
                break
    arrays = {name: np.stack([frame[name] for frame in frames]) for name in ("image", "sound")}
    np.savez("log", **arrays, episode_starts=np.isin(range(len(frames)), starts))
    modalities = {"image": SMALL | {"type": "image"}, "sound": SMALL | {"type": sound}}
    assert run_recipe(PRETRAIN, world={"type": world}, modalities=modalities).warnings == []


def test_seeds_reuse_matching_encoder_or_share_a_single_one():
    run_recipe(PRETRAIN, "encoder", world=REUSE["world"], data={"pairs": 600}, seeds=[0, 1])
    expected = [hash_weights(mb.load_encoder(f"encoder/seed-{seed}")) for seed in (0, 1)]
    run_recipe(REUSE, "matched", seeds=[1])
    run_recipe(REUSE, "shared", seeds=[5], encoder={"from": "encoder/seed-0"})
    assert [hash_weights(mb.load_encoder(out)) for out in ("shared", "matched")] == expected
    assert expected[0] != expected[1]
    with pytest.raises(mb.RecipeError, match=r"encoder\.from: .* but no seed-2"):
        make_recipe(REUSE, seeds=[2])
    with pytest.raises(mb.InputError, match="several seeds"):
        mb.load_encoder("encoder")


def test_recipe_incompatible_with_pretrained_encoder_is_rejected():
    write_logs(wide=np.zeros((600, 5)), state=np.ones((600, 2)))
    run_recipe(PRETRAIN, "encoder")
    for name in ("wide", "state"):
        run_recipe(PRETRAIN, name, modalities={"sign": SMALL, name: SMALL})
    assert make_recipe(REUSE, modalities={"sign": SMALL}).modalities.keys() == {"sign", "voice"}
    for changes, message in [
        ({"encoder": {"from": "encoder", "latent_dim": 9}}, r"encoder\.latent_dim: .* with 4"),
        ({"encoder": {"from": "encoder", "type": "gmc"}}, r'encoder\.type: .* with "avae"'),
        ({"modalities": {"sign": {"stack": 3}}}, r"modalities\.sign\.stack: .* with 1"),
        ({"modalities": {"state": SMALL}}, r"modalities\.state: .* trained without it"),
        ({"encoder": {"from": "wide"}}, "reads the sensor 'wide', but the world has only"),
        ({"encoder": {"from": "state"}}, r"float64 \[2\], but the world provides float32 \[1\]"),
        ({"encoder": {"from": "nowhere"}}, "No trained encoder"),
        ({"protocol": {"type": "pretrain"}}, "nothing left to train"),
    ]:
        with pytest.raises(mb.RecipeError, match=message):
            make_recipe(REUSE, **changes)
    with pytest.raises(mb.InputError, match=r"contains encoder\.from="):
        mb.run(make_recipe(REUSE), "encoder", overwrite=True)
    file = Path("encoder/seed-0/encoder/encoder.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    with pytest.raises(mb.InputError, match="is corrupt"):
        mb.load_encoder("encoder")


def test_paths_are_relative_to_recipe_and_validation_does_not_import_torch():
    write_logs()
    run_recipe(PRETRAIN, "encoder")
    Path("recipes").mkdir()
    Path("recipes/base.toml").write_text(make_signpost_recipe().to_toml())
    Path("recipes/reuse.toml").write_text('extends = "base.toml"\nencoder.from = "../encoder"')
    assert mb.Recipe.load("recipes/reuse.toml", registry=REGISTRY).encoder.config.steps == 5
    text = make_recipe(PRETRAIN).to_toml().replace(str(Path.cwd()), "..")
    Path("recipes/logs.toml").write_text(text)
    code = "import sys, modalbridge as mb; mb.Recipe.load('recipes/logs.toml')"
    assert run_python(f"{code}; print('torch' in sys.modules)") == "False"
