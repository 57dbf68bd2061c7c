"""Fixtures of the compatibility tests, which use none from the rest of the suite."""

import importlib
import runpy
import shutil
import sys
import tomllib
from pathlib import Path

import pytest
import torch

collect_ignore = ["frozen", "stored"]


@pytest.fixture(scope="session")
def shared_stage_cache(tmp_path_factory):
    """One cache for all tests, because many examples and recipes have stages in common."""
    return tmp_path_factory.mktemp("stage_cache")


@pytest.fixture(autouse=True)
def isolate_compatibility_test(tmp_path, monkeypatch, shared_stage_cache):
    """Run in `tmp_path` with no display, and unload the modules imported from there afterwards."""
    monkeypatch.setenv("MODALBRIDGE_CACHE", str(shared_stage_cache))
    monkeypatch.setenv("MODALBRIDGE_REPORT", "0")
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    torch.manual_seed(0)
    yield
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def run_main(monkeypatch, capsys):
    """A function that runs a script's path or a module's name in-process and returns stdout."""

    def run_as_main(target, *arguments):
        monkeypatch.setattr(sys, "argv", [str(target), *map(str, arguments)])
        execute = runpy.run_path if isinstance(target, Path) else runpy.run_module
        capsys.readouterr()
        try:
            execute(str(target), run_name="__main__")
        except SystemExit as error:
            assert not error.code, capsys.readouterr()
        return capsys.readouterr().out

    return run_as_main


@pytest.fixture
def install_package(tmp_path, monkeypatch):
    """A function that makes a package and its entry points importable, as pip would."""

    def install_from_source(source_directory):
        project = tomllib.loads((source_directory / "pyproject.toml").read_text())["project"]
        name, version = project["name"].replace("-", "_"), project["version"]
        site = shutil.copytree(source_directory / "src", tmp_path / "site")
        metadata = site / f"{name}-{version}.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {version}\n"
        )
        entries = [f"{k} = {v}\n" for k, v in project["entry-points"]["modalbridge"].items()]
        (metadata / "entry_points.txt").write_text("[modalbridge]\n" + "".join(entries))
        # Another test may have imported the current version of the same package.
        for module in [module for module in sys.modules if module.split(".")[0] == name]:
            monkeypatch.delitem(sys.modules, module)
        sys.path.insert(0, str(site))
        importlib.invalidate_caches()

    return install_from_source
