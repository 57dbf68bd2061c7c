"""`modalbridge new`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import modalbridge as mb
from modalbridge.config.registry import KINDS
from modalbridge.scaffold import MAX_NAME_LENGTH, write_package
from tests.support.forking import check_forked_output, run_forked
from tests.support.packaging import run_pip
from tests.support.toys import BRIEF, ROOT, run_python

INSTALLED = mb.Registry.installed()


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    """The parent directory of one package per kind, and an environment with all installed."""
    root = tmp_path_factory.mktemp("packages")
    directories = [write_package(kind, f"My-{kind}", root / kind, INSTALLED) for kind in KINDS]
    run_pip("install", "--target", root / "site", *directories)
    return root, os.environ | {"PYTHONPATH": str(root / "site")}


def test_generated_packages_install_and_pass_their_tests(packages):
    root, env = packages
    process = run_forked("-m", "pytest", *KINDS, cwd=root, env=env)
    assert f"{len(KINDS)} passed" in process.stdout, process.stdout


def test_generated_recipes_validate_without_torch_and_run(packages):
    root, env = packages
    overrides = BRIEF | {"protocol.controls": False, "protocol.episodes": 1}
    overrides["agent.steps"] = 1024  # One PPO rollout.
    load_code = f"""
import sys
import modalbridge as mb

recipes = []
for kind in {list(KINDS)}:
    path = f"{root}/{{kind}}/recipe.toml"
    tables = mb.Recipe.load(path).to_dict()
    keys = [f"{{name}}.{{key}}" for name in tables for key in tables[name]]
    tiny = {{key: value for key, value in {overrides}.items() if key in keys}}
    recipes.append(mb.Recipe.load(path, tiny))
    assert f"my_{{kind}}" in [x.plugin.name for x in recipes[-1].list_configured_plugins()]
"""
    run_code = """
results = [mb.run(recipe, progress=False) for recipe in recipes]
print(sum(bool(result.rows or result.logs) for result in results))
"""
    assert run_python(load_code + "print('torch' in sys.modules)", env=env) == "False"
    Path("run_all.py").write_text(load_code + run_code)
    assert check_forked_output("run_all.py", env=env).strip() == str(len(KINDS))


@pytest.mark.parametrize("name", ["x", "x" * MAX_NAME_LENGTH])
def test_generated_code_passes_lint(name):
    for kind in KINDS:
        write_package(kind, name, kind, INSTALLED)
    rules = ["--config", ROOT / "pyproject.toml", "--ignore", "I", "--no-cache"]
    command = [sys.executable, "-m", "ruff", "check", *rules, *Path().glob("**/*.py")]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stdout


def test_command_prints_next_steps_without_importing_torch():
    command = [sys.executable, "-Ximporttime", "-m", "modalbridge", "new", "Encoder", "my-method"]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "modalbridge check my_method" in process.stdout
    assert "modalbridge.scaffold" in process.stderr
    assert "torch" not in process.stderr
    assert "class MyMethodEncoder(" in Path("my-method/src/my_method/encoder.py").read_text()


@pytest.mark.parametrize(
    ("kind", "name", "message"),
    [
        ("encodr", "mine", "Did you mean 'encoder'"),
        ("encoder", "class", "is a Python keyword"),
        ("encoder", "json", "conflicts with an existing Python module"),
        ("encoder", "Torch", "conflicts with an existing Python module"),
        ("encoder", "modalbridge-worlds", "conflicts with an existing Python module"),
        ("encoder", "AVAE", "is registered by modalbridge"),
        *(
            ("world", name, "is not a valid package name")
            for name in ("", "3d", "a b", "a.b", "../a", "a-", "a--b", "é", "a\n", "x" * 31)
        ),
    ],
)
def test_invalid_kind_or_name_is_rejected_before_writing(kind, name, message):
    with pytest.raises(mb.InputError, match=message):
        write_package(kind, name, None, INSTALLED)
    assert list(Path().iterdir()) == []


def test_write_package_accepts_empty_directory_and_never_overwrites():
    Path("empty").mkdir()
    readme = write_package("agent", "mine", "empty", INSTALLED) / "README.md"
    readme.write_text("edited")
    conflict = "not an empty directory"
    for out, message in [("empty", conflict), (readme, conflict), (readme / "x", "Cannot write")]:
        with pytest.raises(mb.InputError, match=message):
            write_package("agent", "mine", out, INSTALLED)
    assert readme.read_text() == "edited"
