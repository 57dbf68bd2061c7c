"""Tests of which source files and which inputs a stage's cache key covers."""

import dataclasses
import inspect
import shutil
import tomllib
from pathlib import Path

import pytest

import modalbridge as mb
from modalbridge.artifacts.stage_cache import StageCache, compute_digest
from modalbridge.execution.seed_runner import create_result
from modalbridge.pipeline import fingerprint
from modalbridge.pipeline.stage_inputs import Stage
from modalbridge.pipeline.stage_runner import StageRunner
from tests.support.toys import ROOT, make_signpost_recipe

SHORT_TABLES = {"encoder": {"steps": 5}, "agent": {"steps": 200}, "protocol": {"episodes": 6}}


def test_unhashed_packages_are_the_layers_above_pipeline():
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    [layers] = [contract["layers"] for contract in config["contracts"] if "containers" in contract]
    upper = {name for layer in layers[: layers.index("pipeline")] for name in layer.split(" | ")}
    # Plugins call these two in stages, through `mb.make_env` and `mb.LatentObservation`.
    assert upper - {"envs", "integrations"} == fingerprint.UPPER_LAYERS


@pytest.fixture
def edit_source(monkeypatch):
    """Point the fingerprint at a copy of the package, and return a function that edits a file."""
    copy = Path("copy").absolute()
    shutil.copytree(ROOT / "modalbridge", copy, ignore=shutil.ignore_patterns("demo", "*.pyc"))
    monkeypatch.setattr(fingerprint, "_CORE_DIRECTORY", copy)
    monkeypatch.setattr(fingerprint, "_IMPORTED_AT", float("inf"))

    def append_comment(name):
        (copy / name).parent.mkdir(exist_ok=True)
        with (copy / name).open("a") as file:
            file.write("# edited\n")
        fingerprint.compute_core_fingerprint.cache_clear()

    fingerprint.compute_core_fingerprint.cache_clear()
    yield append_comment
    fingerprint.compute_core_fingerprint.cache_clear()


def test_only_edits_at_or_below_pipeline_invalidate_cached_stages(edit_source):
    def list_cache_hits():
        result = mb.run(make_signpost_recipe(**SHORT_TABLES), progress=False)
        return [stage.cached for stage in result.stages]

    list_cache_hits()
    for layer in fingerprint.UPPER_LAYERS:
        is_package = (ROOT / "modalbridge" / layer).is_dir()
        edit_source(f"{layer}/__init__.py" if is_package else f"{layer}.py")
    assert list_cache_hits() == [True] * 4
    edit_source("training/agent.py")
    assert list_cache_hits() == [False] * 4


def test_new_package_is_hashed_by_default(edit_source):
    before = fingerprint.compute_core_fingerprint()
    edit_source("new_package/__init__.py")
    assert fingerprint.compute_core_fingerprint() != before


@pytest.mark.parametrize(
    ("layer", "changes"), [("reporting", True), ("viewer", True), ("cli", False)]
)
def test_identity_that_keys_report_media_covers_the_media_code(edit_source, layer, changes):
    recipe = make_signpost_recipe()
    before = create_result(recipe).identity
    edit_source(f"{layer}/__init__.py")
    assert (create_result(recipe).identity != before) == changes


def test_plugin_fingerprint_covers_an_upper_layer_that_it_imports():
    plugin, compute = make_signpost_recipe().agent.plugin, fingerprint.compute_plugin_fingerprint
    assert compute(plugin, ["modalbridge.training.agent"]) == compute(plugin)
    assert compute(plugin, ["modalbridge.testing"]) != compute(plugin)


def test_changing_any_field_of_a_stage_changes_its_key(monkeypatch):
    stages, run_stage = [], StageRunner.run_stage

    def record_stage(runner, name, stage, **options):
        stages.append(stage)
        return run_stage(runner, name, stage, **options)

    monkeypatch.setattr(StageRunner, "run_stage", record_stage)
    tables = SHORT_TABLES | {"protocol": {"episodes": 6, "refit_steps": 2}}
    mb.run(make_signpost_recipe(**tables, memory={"type": "pbl", "steps": 2}), progress=False)
    assert len(set(map(type, stages))) == 6
    for stage in stages:
        names = [field.name for field in dataclasses.fields(stage)]
        assert set(vars(stage)) == set(names)
        assert list(inspect.signature(stage.build).parameters) == ["directory", "monitor"]
        variants = [stage, *(dataclasses.replace(stage, **{name: "other"}) for name in names)]
        assert len({compute_digest(x.describe_inputs()) for x in variants}) == len(variants)


def test_stage_input_that_cannot_be_hashed_is_an_error():
    @dataclasses.dataclass(frozen=True)
    class CallableStage(Stage):
        function: object

        def build(self, directory, monitor):
            raise NotImplementedError

    with pytest.raises(TypeError, match="not JSON serializable"):
        StageCache().get_directory("stage", CallableStage(0, print).describe_inputs())
