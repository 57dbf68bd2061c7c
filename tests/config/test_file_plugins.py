"""Plugins defined in a standalone Python file next to the recipe."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import modalbridge as mb
from tests.support.toys import run_cli

PLUGIN_SOURCE = """
import modalbridge as mb
from modalbridge.testing.stubs import StubEncoder, StubAgent
from sibling import GAIN


class MineConfig(mb.EncoderConfig):
    offset: float = 0


class Mine(StubEncoder):
    config: MineConfig

    def latent(self, batch):
        return super().latent(batch) * GAIN + self.config.offset


class Learner(StubAgent):
    pass
"""
WORLD_SOURCE = """
from modalbridge.testing.stubs import StubWorld, StubWorldConfig


class CustomWorld(StubWorld):
    config: StubWorldConfig
"""
RECIPE = """
world = { type = "custom_world.py:CustomWorld" }
modalities = { a = { type = "vector", hidden = [8] }, b = { type = "vector", hidden = [8] } }
data = { pairs = 1000 }
encoder = { type = "mine.py:Mine", offset = 0.5, latent_dim = 4, steps = 5 }
agent = { type = "mine.py:Learner", steps = 64, worlds = 16 }
protocol = { type = "zero_shot", train = ["a"], test = [["b"]], episodes = 4, audit_episodes = 0 }
"""
STUDY = """
[variations.plain]
recipe = "../project/recipe.toml"

[variations.other]
recipe = "../project/recipe.toml"
encoder = { type = "other.py:Other", latent_dim = 4, steps = 5 }
"""
OTHER_SOURCE = "from modalbridge.testing.stubs import StubEncoder\nclass Other(StubEncoder): pass\n"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    directory = tmp_path / "project"
    directory.mkdir()
    files = {
        "mine.py": PLUGIN_SOURCE,
        "custom_world.py": WORLD_SOURCE,
        "sibling.py": "GAIN = 1",
        "recipe.toml": RECIPE,
    }
    for name, text in files.items():
        (directory / name).write_text(text)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    return directory


def load_recipe(**overrides):
    return mb.Recipe.load("project/recipe.toml", overrides)


def test_config_annotation_selects_config_class_with_base_config_as_default():
    recipe = load_recipe()
    assert type(recipe.encoder.config).__name__ == "MineConfig"
    assert recipe.encoder.config.offset == 0.5
    assert type(recipe.agent.config) is mb.AgentConfig


def test_string_annotations_and_class_aliases_are_supported(project):
    (project / "mine.py").write_text(
        f"from __future__ import annotations\n{PLUGIN_SOURCE}\nAlias = Mine"
    )
    assert load_recipe().encoder.config.offset == 0.5


def test_plugin_path_is_relative_to_defining_file_or_working_directory(project):
    Path("child.toml").write_text('extends = "project/recipe.toml"')
    assert mb.Recipe.load("child.toml").encoder.plugin.file == project / "mine.py"
    Path("other.py").write_text(OTHER_SOURCE)
    assert (
        load_recipe(**{"encoder.type": "other.py:Other"}).encoder.plugin.file
        == Path.cwd() / "other.py"
    )


def test_source_edit_invalidates_dependent_stages_and_saved_recipe_hits_cache(project):
    def run_and_list_rebuilt_stages(recipe="project/recipe.toml", out="runs/deep/first"):
        process = run_cli("run", recipe, "--out", out, "--overwrite")
        assert process.returncode == 0, process.stderr
        stages = json.loads(Path(out, "results.json").read_text())["stages"]
        return [stage["name"] for stage in stages if not stage["cached"]]

    assert run_and_list_rebuilt_stages() == ["data", "encoder", "agent", "evaluate"]
    assert run_and_list_rebuilt_stages("runs/deep/first/recipe.toml", "again") == []
    (project / "sibling.py").write_text("GAIN = 2")
    assert run_and_list_rebuilt_stages() == ["encoder", "agent", "evaluate"]


def test_study_workers_import_plugins_from_two_directories():
    Path("studies").mkdir()
    Path("studies/study.toml").write_text(STUDY)
    Path("studies/other.py").write_text(OTHER_SOURCE)
    process = run_cli("run", "studies/study.toml", "--out=out", "--jobs=2")
    assert process.returncode == 0, process.stderr
    methods = [mb.Result.load(f"out/{name}").rows[0]["method"] for name in ("plain", "other")]
    assert methods == ["mine.py:Mine+mine.py:Learner", "other.py:Other+mine.py:Learner"]


def test_saved_run_imports_plugin_files_only_when_allowed(project):
    mb.run(load_recipe(), "out", progress=False)
    with pytest.raises(mb.InputError, match=r"class in mine\.py.*registry\.add_file"):
        mb.Policy.load("out/seed-0/policy")
    registry = mb.Registry.installed()
    registry.add_file(project / "mine.py")
    assert mb.Policy.load("out/seed-0/policy", registry=registry).act({"b": [0.0] * 4}) in range(3)

    shutil.copytree(project, "moved")
    (project / "mine.py").write_text("open('was run', 'w')")
    rejected = run_cli("generate", "out", "--from=a")
    assert (rejected.returncode, "pass --plugin" in rejected.stderr) == (2, True)
    process = run_cli(
        "generate", "out", "--from=a", "--plugin=moved/mine.py", "--plugin=moved/custom_world.py"
    )
    assert process.returncode == 0, process.stderr
    assert not Path("was run").exists()


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("absent.py:Other", None, r"absent\.py is not a file"),
        ("other.py:Othre", OTHER_SOURCE, "Did you mean 'Other'"),
        ("other.py:Other", "class Other: pass", "no 'Other' that extends mb.MultimodalEncoder"),
        ("other.py:Other", "x = 1\n1 / 0", "line 2, failed to import: ZeroDivisionError"),
        ("other.py:Other", "def (", r"SyntaxError: .*line 1"),
        (
            "other.py:Other",
            OTHER_SOURCE.replace("pass", "config: dict"),
            "must extend mb.EncoderConfig",
        ),
        (
            "other.py:Other",
            OTHER_SOURCE.replace("pass", "config: 'Gone'"),
            "annotates its config as Gone",
        ),
        ("json.py:Other", OTHER_SOURCE, "'json' resolves to another module"),
        ("mine.py:Other", OTHER_SOURCE, "'mine' resolves to another module"),
        ("v1.2.py:Other", OTHER_SOURCE, "Rename"),
    ],
)
def test_plugin_file_error_names_key_and_cause(name, source, message):
    if source is not None:
        Path("external").mkdir()
        Path("external", name.partition(":")[0]).write_text(source)
    with pytest.raises(mb.RecipeError, match=rf"encoder\.type: .*{message}"):
        load_recipe(**{"encoder.type": f"external/{name}"})


def test_misspelled_key_of_file_config_is_rejected():
    with pytest.raises(mb.RecipeError, match="Did you mean 'offset'"):
        load_recipe(**{"encoder.ofset": 1})


def test_world_config_without_spec_is_rejected(project):
    (project / "custom_world.py").write_text(
        WORLD_SOURCE.replace("config: StubWorldConfig", "pass")
    )
    with pytest.raises(mb.RecipeError, match=r"world\.type: .*lacks spec\(\).*config: MyConfig"):
        load_recipe()


def test_rejected_file_leaves_sys_path_and_registry_unchanged(project):
    registry, original_sys_path = mb.Registry(), sys.path.copy()
    (project / "json.py").write_text(OTHER_SOURCE)
    with pytest.raises(mb.InputError, match="another module"):
        registry.add_file(project / "json.py")
    assert sys.path == original_sys_path
    (project / "mine.py").write_text(PLUGIN_SOURCE.replace("    pass", "    config: dict"))
    with pytest.raises(mb.PluginError, match=r"must extend mb\.AgentConfig"):
        registry.add_file(project / "mine.py")
    assert list(registry) == []


@pytest.mark.parametrize(("annotation", "is_valid"), [("DeferredConfig", True), ("Missing", False)])
def test_unquoted_annotations_may_name_type_checking_imports(annotation, is_valid):
    Path("deferred.py").write_text(
        "import modalbridge as mb\n"
        "class Deferred(mb.TransferProtocol):\n"
        f"    config: {annotation}\n"
        "    helper: Missing\n"
        "class DeferredConfig(mb.ProtocolConfig): ...\n"
    )
    registry = mb.Registry()
    if is_valid:
        (plugin,) = registry.add_file("deferred.py")
        assert plugin.config.__name__ == "DeferredConfig"
    else:
        with pytest.raises(mb.PluginError, match="TYPE_CHECKING"):
            registry.add_file("deferred.py")
