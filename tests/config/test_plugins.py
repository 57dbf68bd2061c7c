"""Third-party plugin packages, discovered through real entry points."""

import json
import os
from pathlib import Path

import pytest

import modalbridge as mb
from tests.support.forking import check_forked_output
from tests.support.toys import BRIEF_FLAGS, run_cli

HOOK = """
import modalbridge as mb
from modalbridge_encoders.avae import AVAEConfig

@mb.hookimpl
def register_encoders(register):
    register("{name}", AVAEConfig, "{module}_encoder:Mine")
"""
ENCODER = """
from modalbridge_encoders.avae.encoder import AVAE

class Mine(AVAE):
    def latent(self, batch):
        from helper import GAIN
        return super().latent(batch) * GAIN
"""


@pytest.fixture
def package_installer(tmp_path, monkeypatch):
    site = tmp_path / "site"
    site.mkdir()
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    def install_package(package, source):
        info = site / f"{package}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[modalbridge]\nmine = {package}\n")
        (site / f"{package}.py").write_text(source)
        return site

    return install_package


def test_package_installed_after_the_first_discovery_is_found(package_installer):
    os.utime("site", (0, 0))  # Timestamps advance in ticks.
    assert not mb.Registry.installed().failures
    package_installer("late_package", "raise RuntimeError")
    [failure] = mb.Registry.installed().failures
    assert "late_package" in failure


def test_editing_plugin_or_its_imports_invalidates_dependent_stages(package_installer):
    site = package_installer("third_party", HOOK.format(name="mine", module="third_party"))
    (site / "third_party_encoder.py").write_text(ENCODER)
    (site / "helper.py").write_text("GAIN = 1")

    def run_and_list_rebuilt_stages():
        flags = "--set=encoder.type=mine", *BRIEF_FLAGS, "--out=out", "--overwrite"
        process = run_cli("run", "quick", *flags)
        assert process.returncode == 0, process.stderr
        stages = json.loads(Path("out/results.json").read_text())["stages"]
        return [stage["name"] for stage in stages if not stage["cached"]]

    assert run_and_list_rebuilt_stages() == ["data", "encoder", "agent", "evaluate"]
    assert run_and_list_rebuilt_stages() == []
    (site / "third_party_encoder.py").write_text(ENCODER.replace("* GAIN", "/ GAIN"))
    assert run_and_list_rebuilt_stages() == ["encoder", "agent", "evaluate"]
    (site / "helper.py").write_text("GAIN = 2")
    assert run_and_list_rebuilt_stages() == ["encoder", "agent", "evaluate"]


@pytest.mark.parametrize(
    ("package", "source", "cause"),
    [
        ("failing", "import not_there", "No module named 'not_there'"),
        ("misspelled", HOOK.replace("register_encoders", "register_encodres"), "register_encodres"),
        ("plain", HOOK.replace(", AVAEConfig,", ", dict,"), "must extend mb.EncoderConfig"),
    ],
)
def test_broken_package_is_reported_and_other_plugins_still_load(
    package_installer, package, source, cause
):
    package_installer(package, source)
    assert mb.Recipe.load("quick").encoder.plugin.name == "avae"
    with pytest.raises(mb.RecipeError, match=f"of {package} failed to load.*{cause}"):
        mb.Recipe.load("quick", {"encoder.type": "mine"})


def test_duplicate_plugin_name_error_lists_both_packages(package_installer):
    package_installer("duplicate", HOOK.format(name="avae", module="duplicate"))
    with pytest.raises(mb.RecipeError, match="both duplicate and modalbridge"):
        mb.Recipe.load("quick")


def test_plugin_import_error_is_raised_before_any_stage_runs(package_installer):
    package_installer("incomplete", HOOK.format(name="mine", module="incomplete"))
    with pytest.raises(mb.PluginError, match="from incomplete cannot load incomplete_encoder:Mine"):
        mb.run(mb.Recipe.load("quick", {"encoder.type": "mine"}))
    assert not list(Path("cache").iterdir())


PROTOCOL = """
import modalbridge as mb
from modalbridge_protocols.zero_shot import ZeroShotConfig

class Writer(mb.TransferProtocol):
    def run(self, trial):
        stored = trial.stage("note", {}, lambda path, _: (path / "note").write_text("first"))
        print((stored.value / "note").read_text())

@mb.hookimpl
def register_protocols(register):
    register("writer", ZeroShotConfig, Writer)
"""


def test_source_edit_after_import_does_not_cache_stale_output(package_installer):
    site = package_installer("writing", PROTOCOL)
    load_template = "import modalbridge as mb; recipe = mb.Recipe.from_dict({values})\n"
    values = mb.Recipe.load("quick").to_dict()
    values["protocol"]["type"] = "writer"
    load_code = load_template.format(values=values)
    edited = PROTOCOL.replace("first", "second")
    edit_code = f"open({str(site / 'writing.py')!r}, 'w').write({edited!r})\n"
    for code, expected in [("", "first"), (edit_code, "first"), ("", "second")]:
        Path("script.py").write_text(load_code + code + "mb.run(recipe)")
        assert check_forked_output("script.py").strip() == expected


def test_config_with_tuple_and_path_round_trips():
    class Config(mb.EncoderConfig):
        betas: tuple[float, float] = (0.9, 0.99)
        table: Path = Path("table.csv")

    registry = mb.Registry.installed()
    registry.add("encoder", "mine", Config, "mine:Mine")
    recipe = mb.Recipe.load("quick", {"encoder.type": "mine"}, registry=registry)
    assert mb.Recipe.from_dict(recipe.to_dict(), registry=registry) == recipe
