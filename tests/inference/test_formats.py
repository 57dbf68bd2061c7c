"""Saved files: any tensor layout loads, newer or corrupt files are rejected, and no code runs."""

import hashlib
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save, save_file

import modalbridge as mb
from modalbridge.artifacts.study_results import StudyResult
from modalbridge.inference import policy_files
from modalbridge.inference.checksum import compute_checksum
from modalbridge.recipes.builders import build_modalities
from tests.support.toys import ROOT, hash_weights

SAMPLES = ROOT / "tests/compatibility/stored/format-1"
RUN, POLICY = Path("study/only"), Path("study/only/seed-0/policy")
POLICY_FILE = POLICY / "policy.safetensors"
ENCODER_FILE = Path("encoder/seed-0/encoder/encoder.safetensors")
REGISTRY = mb.Registry.installed()
LOADERS = {
    RUN / "results.json": lambda: mb.evaluate_run(RUN),
    Path("study/study.json"): lambda: mb.write_report("study"),
    POLICY_FILE: lambda: mb.Policy.load(POLICY, registry=REGISTRY),
    ENCODER_FILE: lambda: mb.load_encoder("encoder", registry=REGISTRY),
}


@pytest.fixture(autouse=True)
def _sample_runs(_isolated_environment):
    for name in ("study", "encoder"):
        shutil.copytree(SAMPLES / name, name)


def read_file_contents(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def read_metadata(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def set_format(path, value):
    if path.suffix == ".json":
        path.write_text(json.dumps({"format": value, "unknown_key": []}))
    else:
        save_file(load_file(path), path, read_metadata(path) | {"format": json.dumps(value)})


def modify_header(path, modify):
    """Apply `modify` to the header of `path`, and recompute the checksum."""
    metadata, weights = read_metadata(path), load_file(path)
    modify(header := json.loads(metadata[path.stem]))
    text = json.dumps(header)
    checksum = compute_checksum(text, weights)
    save_file(weights, path, metadata | {path.stem: text, "sha256": checksum})


@pytest.mark.parametrize("directory", [RUN, Path("encoder"), SAMPLES / "faults", SAMPLES / "probe"])
def test_stored_run_round_trips_all_fields(directory):
    stored = json.loads((directory / "results.json").read_text())
    assert stored.items() <= json.loads(mb.Result.load(directory).to_json()).items()


def test_stored_study_report_includes_published_score():
    study = StudyResult.from_source("study")
    assert ([x.mean for x in study.published], len(study.runs["only"].rows)) == ([-2], 3)
    mb.write_report(["study", "encoder"], "report")
    page = Path("report/report.html").read_text()
    assert f"{study.runs['only'].rows[-1]['reward_per_step']:.3f}" in page
    assert "-2.000" in page


def test_stored_encoder_matches_policy_and_is_reusable():
    policy_encoder = mb.Policy.load(POLICY).controller.perception
    assert hash_weights(mb.load_encoder("encoder")) == hash_weights(policy_encoder)
    recipe = mb.Recipe.load(RUN / "recipe.toml", {"encoder.from": "encoder"})
    assert recipe.encoder.config.latent_dim == 1


def serialize_in_another_layout(weights, metadata=None):
    """Return valid safetensors bytes with reversed tensors, indented JSON and extra padding."""
    content = save(weights, metadata)
    data_start = 8 + int.from_bytes(content[:8], "little")
    index, data = json.loads(content[8:data_start]), b""
    for name in sorted(weights, key=lambda name: index[name]["data_offsets"], reverse=True):
        start, end = index[name]["data_offsets"]
        index[name]["data_offsets"] = [len(data), len(data) + end - start]
        data += content[data_start + start : data_start + end]
    header = json.dumps(dict(reversed(index.items())), indent=1).encode()
    header += b" " * (64 + -len(header) % 64)
    return len(header).to_bytes(8, "little") + header + data


def load_weights_hash(path):
    loaded = LOADERS[path]()
    return hash_weights(loaded.controller if path == POLICY_FILE else loaded)


@pytest.mark.parametrize("path", [POLICY_FILE, ENCODER_FILE], ids=lambda path: path.name)
def test_file_with_reordered_and_padded_tensors_loads(path):
    expected, original = load_weights_hash(path), path.read_bytes()
    path.write_bytes(serialize_in_another_layout(load_file(path), read_metadata(path)))
    assert path.read_bytes()[-1000:] != original[-1000:]
    assert load_weights_hash(path) == expected


def test_checksum_is_independent_of_safetensors_layout(monkeypatch):
    mb.Policy.load(POLICY).save("before")
    with monkeypatch.context() as patch:
        patch.setattr(policy_files, "save", serialize_in_another_layout)
        patch.setattr("safetensors.torch.save", serialize_in_another_layout)
        mb.load_encoder("encoder")
        mb.Policy.load(POLICY).save("after")
    before, after = (Path(name, POLICY_FILE.name) for name in ("before", "after"))
    assert before.stat().st_size != after.stat().st_size
    assert read_metadata(before)["sha256"] == read_metadata(after)["sha256"]
    mb.Policy.load("after")


def test_checksum_hashes_documented_bytes():
    weights = {
        "a": torch.tensor(True),
        "é": torch.tensor([[1, 2], [3, 4]], dtype=torch.uint8).T,
        "c": torch.tensor([1], dtype=torch.bfloat16),
        "b": torch.zeros(0, dtype=torch.bfloat16),
    }
    index = (
        '{"b":{"dtype":"BF16","shape":[0],"data_offsets":[0,0]},'
        '"c":{"dtype":"BF16","shape":[1],"data_offsets":[0,2]},'
        '"é":{"dtype":"U8","shape":[2,2],"data_offsets":[2,6]},'
        '"a":{"dtype":"BOOL","shape":[],"data_offsets":[6,7]}}'
    ).encode()
    index += b" " * (-len(index) % 8)
    data = bytes([0x80, 0x3F, 1, 3, 2, 4, 1])
    expected = hashlib.sha256(b"header" + len(index).to_bytes(8, "little") + index + data)
    assert compute_checksum("header", weights) == expected.hexdigest()


def test_checksum_rejects_unsupported_dtype():
    with pytest.raises(TypeError, match="complex128"):
        compute_checksum("", {"weight": torch.zeros(1, dtype=torch.complex128)})


@pytest.mark.parametrize("path", LOADERS, ids=lambda path: path.name)
@pytest.mark.parametrize("value", [9, 0, -1, "two", 1.5, True, None, [2]])
def test_only_higher_integer_version_is_reported_as_newer_format(path, value):
    set_format(path, value)
    with pytest.raises(mb.InputError, match=path.name) as exc_info:
        LOADERS[path]()
    assert (
        ("newer format 9" in str(exc_info.value))
        == ("newer" in str(exc_info.value))
        == (value == 9)
    )


def run_recipe_or_study(out, as_study, **options):
    if not as_study:
        return mb.run(SAMPLES / RUN / "recipe.toml", out, **options)
    Path("custom.toml").write_text(f"variations.only.recipe = '{SAMPLES / RUN / 'recipe.toml'}'")
    return mb.run_study("custom.toml", out, **options)


@pytest.mark.parametrize(
    ("path", "out", "as_study"),
    [
        (RUN / "results.json", RUN, False),
        (RUN / "results.json", RUN, True),
        (RUN / "results.json", "study", True),
        (Path("study/study.json"), "study", False),
        (Path("study/study.json"), "study", True),
    ],
)
def test_output_in_newer_format_is_not_overwritten(path, out, as_study):
    set_format(path, 2)
    before = read_file_contents("study")
    with pytest.raises(mb.InputError, match=f"{path.name} has the newer format 2"):
        run_recipe_or_study(out, as_study, overwrite=True)
    assert read_file_contents("study") == before


@pytest.mark.parametrize(
    ("out", "as_study", "message"),
    [
        ("study", False, "not a run"),
        (RUN, True, "not a study"),
        ("unrelated", True, r"corrupt or unrecognized study\.json"),
    ],
)
def test_unrelated_output_directory_is_not_overwritten(out, as_study, message):
    Path("unrelated").mkdir()
    Path("unrelated/study.json").write_text('{"patients": 12}')
    before = read_file_contents(out)
    with pytest.raises(mb.InputError, match=message):
        run_recipe_or_study(out, as_study, overwrite=True)
    with pytest.raises(mb.InputError, match="--out"):
        mb.evaluate_run(RUN, out=out)
    assert read_file_contents(out) == before


@pytest.mark.parametrize("path", [POLICY_FILE, ENCODER_FILE], ids=lambda path: path.name)
@settings(max_examples=60)
@given(st.integers(0, 10**6), st.integers(0, 255))
def test_corrupt_or_truncated_weights_error_names_file(path, offset, xor_mask):
    content = bytearray((SAMPLES / path).read_bytes())
    offset %= len(content)
    if content[offset] == ord(" "):
        xor_mask = ord(" ")  # The header's padding may be any whitespace character.
    content[offset] ^= xor_mask
    path.write_bytes(content if xor_mask else content[:offset])
    with pytest.raises(mb.InputError, match=rf"{path.name} (is corrupt|has the newer format)"):
        LOADERS[path]()


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda x: x["agent"].update(hidden=[16_384] * 32), "above the limit of 1,000,000,000"),
        (lambda x: x["sensors"]["state"].update(shape=[10**12]), "the maximum is 50,000,000"),
        (lambda x: x["sensors"].pop("state"), "no sensor 'state'"),
        (lambda x: x["world"].update(actions={"kind": "discrete", "count": 10**12}), "Use 1 to"),
        (lambda x: x.pop("world"), "is corrupt"),
        (lambda x: x.update(action_repeat=0), "is corrupt"),
    ],
)
def test_invalid_header_error_names_file(modify, message):
    modify_header(POLICY_FILE, modify)
    with pytest.raises(mb.InputError, match=rf"policy\.safetensors .*{message}"):
        mb.Policy.load(POLICY)


@pytest.mark.parametrize("key", ["seed", "method", "test", "fault", "return", "win_rate"])
@pytest.mark.parametrize("modify", [dict.pop, lambda row, key: row.update({key: [1]})])
def test_invalid_result_row_error_names_file(key, modify):
    fields = json.loads((RUN / "results.json").read_text())
    modify(fields["rows"][0], key)
    (RUN / "results.json").write_text(json.dumps(fields))
    with pytest.raises(mb.InputError, match=r"Cannot load .*results\.json: missing or corrupt"):
        mb.write_report(RUN)


@pytest.fixture
def sentinel_module(monkeypatch):
    """Create an importable module, and fail the test if it is imported."""
    for directory in (Path(), RUN, POLICY):
        (directory / "sentinel.py").write_text("open('imported', 'w').close()")
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    assert not Path("imported").exists()


class ImportOnUnpickle:
    def __reduce__(self):
        return __import__, ("sentinel",)


@pytest.mark.usefixtures("sentinel_module")
@pytest.mark.parametrize(
    "world",
    [
        'type = "sentinel.py:World"',
        'type = "sentinel:World"',
        'type = "gymnasium"\nid = "sentinel:make"',
        'type = "gymnasium"\nid = "sentinel.py:make"',
        'type = "gymnasium"\nid = "sentinel:CartPole-v1"',
    ],
)
@pytest.mark.parametrize("table", ["world", "tasks.one"])
def test_saved_recipe_does_not_import_referenced_code(table, world):
    (RUN / "recipe.toml").rename(RUN / "base.toml")
    (RUN / "recipe.toml").write_text(f'extends = "base.toml"\n[{table}]\n{world}')
    with pytest.raises(mb.InputError, match=r"never imports|no world plugin called"):
        mb.evaluate_run(RUN)
    mb.write_report(RUN, html=False)


@pytest.mark.usefixtures("sentinel_module")
@pytest.mark.parametrize("name", ["sentinel.py:Part", "sentinel:Part"])
def test_header_does_not_import_referenced_code(name):
    modify_header(POLICY_FILE, lambda header: header["agent"].update(type=name))
    modify_header(ENCODER_FILE, lambda header: header["encoder"].update(type=name))
    for load in [
        LOADERS[POLICY_FILE],
        LOADERS[ENCODER_FILE],
        lambda: mb.Recipe.load(RUN / "recipe.toml", {"encoder.from": "encoder"}),
    ]:
        with pytest.raises(mb.InputError, match=r"never imports|plugin called"):
            load()


def read_logs(path):
    tables = {
        "data": {"path": path},
        "modalities": {"observation": {"type": "vector"}},
        "encoder": {"type": "avae"},
        "protocol": {"type": "pretrain"},
    }
    recipe = mb.Recipe.from_dict(tables)
    return mb.read_logs(build_modalities(recipe, recipe.modalities), recipe.data)[0]


@pytest.mark.usefixtures("sentinel_module")
def test_pickled_data_is_never_loaded():
    Path("logs").mkdir()
    np.save("logs/observation", np.array([ImportOnUnpickle()]))
    np.savez("objects", observation=np.array([ImportOnUnpickle()]))
    np.savez("fields", observation=np.array([(ImportOnUnpickle(),)], [("inside", object)]))
    Path("pickle.npz").write_bytes(pickle.dumps(ImportOnUnpickle()))
    for path in ("logs", "objects.npz", "fields.npz", "pickle.npz"):
        with pytest.raises(mb.InputError, match=r"pickled|cannot be read"):
            read_logs(path)
    torch.save(ImportOnUnpickle(), POLICY_FILE)
    with pytest.raises(mb.InputError, match="is corrupt"):
        mb.Policy.load(POLICY)


def write_minari(observations, space, **metadata):
    h5py = pytest.importorskip("h5py")
    Path("set").mkdir(exist_ok=True)
    with h5py.File("set/main_data.hdf5", "w") as file:
        file["episode_0/observations"] = observations
    defaults = {"data_format": "hdf5", "total_episodes": 1, "observation_space": json.dumps(space)}
    Path("set/metadata.json").write_text(json.dumps(defaults | metadata))


@pytest.mark.usefixtures("sentinel_module")
def test_minari_dataset_is_read_without_constructing_env():
    spec = json.dumps(
        {"id": "sentinel:Env-v0", "entry_point": "sentinel:Env", "additional_wrappers": []}
    )
    write_minari(np.eye(2), {"type": "Box"}, env_spec=spec, eval_env_spec=spec)
    assert read_logs("set").features["observation"].tolist() == [[1, 0], [0, 1]]
    write_minari(np.eye(2), {"type": "Box"}, env_spec=spec, observation_space=None)
    assert read_logs("set").features["observation"].tolist() == [[1, 0], [0, 1]]


def test_minari_dataset_with_missing_episodes_or_non_jpeg_image_is_rejected():
    write_minari(np.eye(2), {"type": "Box"}, total_episodes=10**15)
    with pytest.raises(mb.InputError, match="episode_1"):
        read_logs("set")
    script = np.frombuffer(b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 32 32\n", np.uint8)
    images = np.empty(1, pytest.importorskip("h5py").vlen_dtype(np.uint8))
    images[0] = script
    write_minari(images, {"type": "Box", "dtype": "uint8", "shape": [32, 32]})
    with pytest.raises(mb.InputError, match="not a valid JPEG"):
        read_logs("set")
